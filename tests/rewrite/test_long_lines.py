"""Lines that a rewrite makes too long are folded, and mean the same."""

import ast
import random
from pathlib import Path

import pytest

from codemods.files.source import Source
from codemods.rewrite.long_lines import fold


def folded(new, old="pass\n", limit=24):
    return fold(Source(Path("a.py"), old), Source(Path("a.py"), new), limit, "    ")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("scaler = Scaler('cuda', on=a)\n", "scaler = Scaler(\n    'cuda', on=a\n)\n"),
        (
            "with cast('cuda', dtype=half, on=flag):\r\n  x\r\n",
            "with cast(\r\n    'cuda',\r\n    dtype=half,\r\n    on=flag,\r\n):\r\n  x\r\n",
        ),
        ("f(x,\n  first, second, s=S(1, 2))\n", "f(x,\n  first, second,\n  s=S(1, 2))\n"),
        ("value = f(a) if a else other\n", "value = (\n    f(a) if a else other\n)\n"),
        ("s.scale(first + second).back()\n", "s.scale(\n    first + second\n).back()\n"),
        ("f(x,\n  inner(first, second, a))\n", "f(x,\n  inner(\n      first, second, a\n  ))\n"),
    ],
)
def test_a_long_line_is_folded_at_its_widest_brackets(line, expected):
    assert folded(line) == expected


@pytest.mark.parametrize(
    "line",
    ["f(a)  # noqa: E501, and why\n", "x = f'{first(a, b)} and {second}'\n", "x = " + "y" * 30],
)
def test_a_line_with_a_comment_or_without_brackets_stays(line):
    assert folded(line) == line


def test_a_line_that_was_too_long_before_stays():
    old, new = "result = old(first, second)\n", "result = new(first, second)\n"
    assert folded(new, old) == new


def test_folding_keeps_the_meaning_of_any_expression():
    rng = random.Random(0)
    forms = ["f({}, k={})", "[{}, {},]", "x[{}:{}]", "({} + {})", "(lambda a, b: {})({})"]
    forms += ["{{{}: {}}}", "g({} for a, b in {})", "x[{}, {}]", "({},).y({})"]

    def expression(depth):
        return rng.choice(forms).format(*map(expression, [depth - 1] * 2)) if depth else "name"

    lines = [f"x = {expression(3)}\n" for _ in range(100)]
    results = list(map(folded, lines))
    assert [ast.dump(ast.parse(r)) for r in results] == [ast.dump(ast.parse(s)) for s in lines]
    assert all(result.count("\n") > 1 for result in results)
