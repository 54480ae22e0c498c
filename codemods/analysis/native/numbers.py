"""The value of a numeric constant, and a test of the text for a fill with a large one."""

from __future__ import annotations

import ast
import re

from codemods.analysis.module import Module
from codemods.analysis.names import definitions
from codemods.analysis.native.flow import assigned, last_name, stores

# One literal in front keeps the search fast.
_FILL = r"ll(?:(?<=_fill)_?|(?<=\.fill)_|(?<=full)_like|(?<=new_full))\s*\("
_LITERAL = r"(?<![\w.])\.?\d[\d_.]*(?:[eE][+-]?\d+)?"
_POWER_OR_CONSTANT = r"\*\*(?![A-Za-z_])|\b[A-Z_][A-Z_\d]+\b(?![.(])"
HALF_MAX = 65504


def may_fill_with_large_number(text: str) -> bool:
    """Whether the arguments of a fill hold what `number` could find too large for float16."""
    for match in re.finditer(_FILL, text):
        arguments = _up_to_closing(text, match.end())
        names = set(re.findall(r"([A-Za-z_]\w*)[\s)]*(?:[,+-]|$)", arguments))
        lines = (line for name in names for line in re.findall(rf"{name}\b(?::.*?)? *=(.*)", text))
        if _may_be_large(arguments) or any(map(_may_be_large, lines)):
            return True
    return False


def _up_to_closing(text: str, start: int) -> str:
    depth = 1
    for bracket in re.compile(r"[()]").finditer(text, start):
        depth += 1 if bracket[0] == "(" else -1
        if depth == 0:
            return text[start : bracket.start()]
    return ""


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
