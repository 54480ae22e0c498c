"""What a constructor gave an attribute holds only if no other method assigns it."""

import textwrap

import pytest

from tests import harness
from tests.views import execution

PROGRAM = """
    class Memory:
        def __init__(self):
            self.rows = torch.ones(6, 6)

        def update(self, x):
            {statement}

        def read(self):
            a, b = self.rows.chunk(2)
            a *= 2
            return a + b


    def f(x):
        memory = globals()["memory".title()]()  # The analysis cannot follow this caller.
        memory.update(x)
        return memory.read()
"""


@pytest.mark.parametrize(
    "statement",
    [
        "self.rows = x * 2",
        "self.rows: torch.Tensor = x * 2",
        "self.rows += x",
        "self.rows, self.other = x * 2, None",
        "for self.rows in [x * 2]: pass",
        "self.rows.sum(); self.rows = x * 2",
        "self.rows.sum()",
        "self.other = self.rows",
        "self.old_rows = self.rows_too = x * 2",
    ],
)
def test_a_write_is_reported_exactly_if_torch_raises(statement, tmp_path):
    source = execution.IMPORTS + textwrap.dedent(PROGRAM).format(statement=statement)
    findings = harness.check(tmp_path, {"a.py": source}, "VIEW")
    assert bool(findings) == execution.raises_view_error(execution.load(source))
