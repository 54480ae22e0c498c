"""The value of a numeric constant, and a test of the text for a fill with a large one."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from codemods.program.module import Module
from codemods.program.names import definitions
from codemods.training.flow import assigned, last_name, stores

# One literal in front keeps the search fast.
_FILL = r"ll(?:(?<=_fill)_?|(?<=new_full)|(?P<value_first>(?<=\.fill)_|(?<=full)_like))\s*\("
#: A bracket or a comma, or else a comment or a string, in which those do not count.
_MARK = r"""(?s)[][(){},]|#[^\r\n]*|('{3}|"{3}|'|")(?:\\.|[^\\])*?\1"""
_NESTING = dict.fromkeys("([{", 1) | dict.fromkeys(")]}", -1)
_CONDITIONAL = r"[^([{]*\sif\s"
_LAST_NAME = r"([A-Za-z_]\w*)[\s\\)]*(?:[,+-]|$)"
_ASSIGNED = r"\b(?::.*?)? *=(?:[\s\\(]|#.*)*(.*)"
_LITERAL = r"(?<![\w.])\.?\d[\d_.]*(?:[eE][+-]?\d+)?"
_POWER_OR_CONSTANT = r"\*\*(?![A-Za-z_])|\b(?:0[bBoOxX]|[A-Z_][A-Z_\d]+\b(?![.(]))"
HALF_MAX = 65504


def may_fill_with_large_number(text: str) -> bool:
    """Whether the arguments of a fill hold what `number` could find too large for float16."""
    names: set[str] = set()
    for fill in re.finditer(_FILL, text):
        for position, argument in enumerate(_arguments(text, fill.end())):
            may_be_value = position or fill["value_first"] or "=" in argument
            if may_be_value and not re.match(_CONDITIONAL, argument):
                if _may_be_large(argument):
                    return True
                names.update(re.findall(_LAST_NAME, argument))
    return any(_may_be_large(code) for name in names for code in _assigned_to(name, text))


def _assigned_to(name: str, text: str) -> Iterator[str]:
    """A pattern for each name would cost more to compile than the search does."""
    end, assignment = 0, re.compile(_ASSIGNED)
    while (start := text.find(name, end)) >= 0:
        if match := assignment.match(text, start + len(name)):
            yield match[1]
        end = match.end() if match else start + 1


def _arguments(text: str, start: int) -> Iterator[str]:
    """The arguments of the call whose bracket opens before ``start``, less comments and strings."""
    depth, argument = 1, ""
    for mark in re.compile(_MARK).finditer(text, start):
        argument += text[start : mark.start()]
        start = mark.end()
        depth += _NESTING.get(mark[0], 0)
        if depth == 0 or (depth == 1 and mark[0] == ","):
            yield argument
            argument = ""
        elif mark[0] in _NESTING or mark[0] == ",":
            argument += mark[0]
        if depth == 0:
            return


def _may_be_large(code: str) -> bool:
    literals = (text.replace("_", "") for text in re.findall(_LITERAL, code) if text.count(".") < 2)
    return bool(re.search(_POWER_OR_CONSTANT, code)) or any(float(n) >= HALF_MAX for n in literals)


def number(module: Module, node: ast.expr, depth: int = 0) -> float | None:
    """The value of a literal, of ``-2 ** 32 + 1``, or of a name that is bound once to one."""
    if depth > 8:
        return None
    match node:
        case ast.Constant(int() | float() as value) if abs(value) < 1e300:
            return float(value)
        case ast.UnaryOp(ast.USub(), operand):
            inner = number(module, operand, depth + 1)
            return None if inner is None else -inner
        case ast.Call(ast.Name("float"), [argument]):
            return number(module, argument, depth + 1)
        case ast.BinOp(ast.Constant(int(base)), ast.Pow(), ast.Constant(int(power))):
            return float(base) ** power if base in (2, 10) and power < 300 else None
        case ast.BinOp(left, ast.Add() | ast.Sub() as op, ast.Constant(1)):
            inner = number(module, left, depth + 1)
            return None if inner is None else inner + (1 if isinstance(op, ast.Add) else -1)
        case ast.Name() | ast.Attribute():
            return _named_number(module, node, depth)
    return None


def _named_number(module: Module, node: ast.expr, depth: int) -> float | None:
    """A constant by its spelling is followed anywhere, another name one step and in this file."""
    is_constant = last_name(node).isupper() and len(last_name(node)) > 1
    bound = [(module, store) for store in stores(module, node)]
    if is_constant:
        bound = [(found.module, found.node) for found in definitions(module, node)] or bound
    value = assigned(*bound[0]) if len(bound) == 1 else None
    if value is None or not (is_constant or _is_spelled_out(value)):
        return None
    return number(bound[0][0], value, depth + 1)


def _is_spelled_out(value: ast.expr) -> bool:
    return value.lineno == value.end_lineno and _may_be_large(ast.unparse(value))
