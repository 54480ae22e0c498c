"""The rarer kinds of block hide no function and no read."""

import sys
import textwrap

import pytest
import torch

from tests import harness
from tests.views import execution

needs_groups = pytest.mark.skipif(sys.version_info < (3, 11), reason="needs `except*`")

FAULTY = """\
def f(x):
    a, b = (x * 2).chunk(2)
    a *= 2  # VIEW001
    return a + b
"""


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("async with source:", ""),
        ("async for _ in source:", ""),
        pytest.param("try:", "except* ValueError: pass", marks=needs_groups),
    ],
)
def test_a_function_inside_a_block_is_checked(opening, closing, tmp_path):
    inner = textwrap.indent(FAULTY, " " * 8)
    text = f"import torch\nasync def serve(source):\n    {opening}\n{inner}    {closing}\n"
    files = {"a.py": text}
    harness.assert_marked(tmp_path, harness.check(tmp_path, files, "VIEW"), files)


@needs_groups
@pytest.mark.parametrize("ending", ["pass", "raise KeyError"])
def test_a_later_handler_of_a_group_sees_what_an_earlier_one_wrote(ending, tmp_path):
    source = execution.IMPORTS + textwrap.dedent(f"""\
        def f(x):
            y, total = x * 2, x.sum()
            try:
                try:
                    raise ExceptionGroup("both", [ValueError(), TypeError()])
                except* ValueError:
                    a, b = y.chunk(2)
                    a *= 2
                    {ending}
                except* TypeError:
                    total = y.sum()
            except Exception:
                pass
            return total
        """)
    fixed, left, *_ = harness.fix(tmp_path, {"a.py": source}, "VIEW")
    assert left == []
    torch.testing.assert_close(
        execution.observe(execution.load(fixed["a.py"])), execution.intended(source)
    )
