"""A sketch, once looked into, is the tree of the whole file, or else it raises."""

import ast
import operator
import random
from pathlib import Path

import pytest

from codemods.analysis import sketch
from codemods.model import FileError
from codemods.source import Source

FRAGMENTS = [
    "def plain(a, b=1):\n    return a\n",
    "def one_line(): return 1\n",
    "@decorated\ndef wide(\n    a,\n) -> int:\n# dedented\n\n    return a\n",
    "class A:\n    x = 1\n\n    def m(self):\n        pass\n    y = 2\n",
    "class Tabs:\n\tdef m(self):\n\t\tpass\n",
    "if x:\n    def a(): pass\nelse:\n    def a():\n        return 2\n",
    "try:\n    pass\nexcept E:\n    def a():\n        return 3\n",
    "match x:\n    case 1:\n        def a():\n            return 4\n",
    "def outer():\n    def inner():\n        pass\n    return inner\n",
    "async def waits():\n    def inner():\n        return 5\n    await x\n",
    "async def last():\n  match x:\n    case 1:\n      def a():\n        pass\n",
    "def spaced ():\n    def inner():\n        return 6\n",
    'def text():\n    return """\nat the margin\n"""\n',
    '"""\ndef example():\n    pass\n"""\n',
    "x = '''\ndef example():\n    '''\n",
    "def brackets():\n    x = [\n1,\n]\n    return x\n",
    "def continued():\n    return 1 + \\\n2\n",
    "def page():\n    a = 1\n\f\n    return 'é'\n",
    "y = 1\n",
]
FAULT = "import torch\n\n\ndef f(x):\n    a, b = x.chunk(2)\n    a += 1\n    return a + b\n"


def shape(node):
    if isinstance(node, list):
        return [shape(child) for child in node]
    if isinstance(node, ast.FunctionDef):
        return node.name, node.lineno, shape([node.decorator_list, node.args, node.body])
    if isinstance(node, ast.AST):
        place = getattr(node, "lineno", 0), getattr(node, "col_offset", 0)
        return type(node), place, shape([value for _, value in ast.iter_fields(node)])
    return node


def ends(node):
    """The last line of each statement, at any depth."""
    for name in ("body", "handlers", "cases", "orelse"):
        for child in getattr(node, name, []):
            if isinstance(child, ast.stmt):
                yield child.end_lineno
            yield from ends(child)


def sketched(text):
    return sketch.parse(Source(Path("a.py"), text))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_any_mix_of_awkward_code(line_end):
    rng, same = random.Random(0), 0
    for _ in range(300):
        text = "".join(rng.choices(FRAGMENTS, k=3)).replace("\n", line_end)
        text = text.removesuffix(line_end * rng.randrange(2))
        try:
            found = shape(sketched(text))
        except FileError:
            assert "continued" in text
        else:
            whole = ast.parse(text)
            assert found == shape(whole), text
            assert all(map(operator.ge, ends(sketched(text)), ends(whole))), text
            same += 1
    assert same > 250


def test_a_function_is_parsed_when_it_is_looked_into():
    _, good, bad = sketched("x = 1\ndef good():\n    return 1\ndef bad():\n    return 1 +\n").body
    assert isinstance(good.body[0], ast.Return)
    with pytest.raises(FileError, match=":5: does not parse"):
        assert bad.body


@pytest.mark.parametrize("line", ['print "x"', "x.cuda(async=True)", "x +"])
def test_a_broken_function_beside_a_fault_is_reported(folder, line):
    folder.write({"a.py": f"{FAULT}\ndef g(x):\n    {line}\n"})
    result = folder.run("check")
    assert (result.exit_code, result.stderr[:16]) == (2, "a.py:10: error: ")


@pytest.mark.parametrize(
    "line", ['print "x"', "x.cuda(async=True)", "try: pass\n    except E, e: pass", "pass\n======="]
)
def test_old_syntax_and_conflicts_are_reported_beside_a_harmless_lead(folder, line):
    folder.write({"a.py": FAULT.replace("a += 1", "pass") + f"\ndef g(x):\n    {line}\n"})
    assert folder.run("check").exit_code == 2
