"""The values that the code spells out: numbers, and the options of its command line."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable

from codemods.program.calls import Calls
from codemods.program.origins import Origin
from codemods.program.program import Program
from codemods.program.syntax import is_constant, is_literal

_OPERATORS: dict[type[ast.operator], Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
}
_MAX_DEPTH = 8


def number(program: Program, node: ast.AST, depth: int = 0) -> float | None:
    """The finite value of a literal, of ``-2 ** 32 + 1``, or of a name with one such value."""

    def inner(part: ast.AST) -> float | None:
        return number(program, part, depth + 1) if depth < _MAX_DEPTH else None

    match node:
        case ast.Constant(int() | float() as value) if abs(value) < 1e300:
            return float(value)
        case ast.UnaryOp(ast.USub(), operand):
            return None if (size := inner(operand)) is None else -size
        case ast.Call(ast.Name("float"), [operand]):
            return inner(operand)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            first, second = inner(left), inner(right)
            if first is None or second is None:
                return None
            is_huge = isinstance(op, ast.Pow) and not (0 < first <= 10 and abs(second) < 300)
            return None if is_huge else _OPERATORS[type(op)](first, second)
        case ast.Name() | ast.Attribute():
            sources = program.cached(Calls).sources(node)
            return inner(sources[0]) if len(sources) == 1 and sources != [node] else None
    return None


def numbers(program: Program, node: ast.expr) -> list[float]:
    """Those that it is seen to be, such as a default that another file may replace."""
    found = (number(program, source) for source in program.cached(Calls).sources(node))
    return [value for value in found if value is not None]


def possible_values(program: Program, node: ast.expr) -> list[Origin]:
    """All that an option may be, also where a caller or an assignment is out of sight."""
    calls = program.cached(Calls)
    seen: list[Origin] = [*calls.sources(node)]
    is_spelled_out = all(isinstance(end, ast.expr) and is_literal(end) for end in seen)
    return [*seen, *calls.origins.of(node)] if is_spelled_out else seen


def declared_options(program: Program, name: str) -> list[ast.Call]:
    """The calls of ``add_argument`` that give the parsed arguments an attribute of this name."""
    spellings = (f"--{name}", f"--{name.replace('_', '-')}")
    modules = dict.fromkeys(module for word in spellings for module in program.mentioning(word))
    calls = (program.call_of(node) for module in modules for node in module.named("add_argument"))
    return [call for call in calls if call and any(is_constant(a, *spellings) for a in call.args)]
