"""Code that has lost its flag for apex does what it did where apex was installed."""

import random
from types import SimpleNamespace

import pytest

from tests import harness

GUARDS = [
    "try:\n    from apex import amp\n    HAS_APEX = True\nexcept:\n    HAS_APEX = False\n",
    "HAS_APEX = False\ntry:\n    from apex import amp\n    HAS_APEX = True\nexcept:\n    pass\n",
    "HAS_APEX = True\ntry:\n    from apex import amp\nexcept ImportError:\n    HAS_APEX = False\n",
]
OPERANDS = ["HAS_APEX", "HAS_APEX", "found()", "a", "b", "a == b", "shout(a)"]
OPERANDS += ["HAS_APEX is False", "found() != False"]
PROGRAM = """\
import itertools
{guard}
def found():
    return HAS_APEX

def shout(value):
    print("shout", value)
    return value

def work(a, b):
{body}
    return "end"

for a, b in itertools.product([0, 1, 2], repeat=2):
    print(work(a, b))
"""


def expression(generator, depth=2):
    kind = generator.choice(["operand", "not", "and", "or"] if depth else ["operand"])
    if kind == "operand":
        return generator.choice(OPERANDS)
    operands = [expression(generator, depth - 1) for _ in range(generator.randint(2, 3))]
    return f"(not {operands[0]})" if kind == "not" else f"({f' {kind} '.join(operands)})"


def block(generator, indent):
    lines = []
    for _ in range(generator.randint(1, 2)):
        test, kind = expression(generator), generator.randrange(5 if len(indent) < 12 else 3)
        if kind == 0:
            lines.append(f"{indent}print({test} or None)")
        elif kind == 1:
            lines.append(f"{indent}print(({test} if {expression(generator)} else 7) or None)")
        elif kind == 2:
            lines.append(f"{indent}if {test}: return {generator.randrange(99)}")
        else:
            for header in [f"if {test}", f"elif {expression(generator)}", "else"][: kind * 2 - 5]:
                lines += [f"{indent}{header}:", *block(generator, indent + "    ")]
    return lines


@pytest.mark.parametrize("seed", range(40))
def test_the_same_output(tmp_path, seed):
    generator = random.Random(seed)
    body = "\n".join(block(generator, "    "))
    before = {"train.py": PROGRAM.format(guard=generator.choice(GUARDS), body=body)}
    after = harness.fix(tmp_path, before, "APEX").files
    assert "HAS_APEX" not in after["train.py"]
    assert "found" not in after["train.py"]
    assert "True is" not in after["train.py"]
    installed = {"apex": SimpleNamespace(amp=None)}
    assert harness.run(tmp_path, after)[1] == harness.run(tmp_path, before, modules=installed)[1]
