"""Show that a function returns a norm of the gradients: twice the gradients, twice the result."""

from __future__ import annotations

import ast
from typing import TypeAlias

from codemods.program.calls import Calls
from codemods.program.syntax import flatten, is_constant, last_name, receiver

#: The power of the gradients that a value goes with: "0", "1", or the text of an exponent.
#: Zero, which goes with any, is None.
_Degree: TypeAlias = str | None

_LINEAR = frozenset({"abs", "cpu", "detach", "float", "item", "max", "norm", "stack", "sum", "to"})


class _NotProportionalError(Exception):
    pass


def returns_multiple_of_gradients(call: ast.Call, calls: Calls) -> bool:
    targets = calls.targets(call)
    if len(targets) != 1 or calls.is_guess(call):
        return False
    degrees: dict[str, _Degree] = {}
    returned = set()
    try:
        for statement in flatten(targets[0].body):
            if isinstance(statement, ast.Return) and statement.value:
                returned.add(_degree(statement.value, degrees))
            else:
                _run(statement, degrees)
    except _NotProportionalError:
        return False
    return returned - {None} == {"1"}


def _run(statement: ast.stmt, degrees: dict[str, _Degree]) -> None:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)], value=value):
            degrees[name] = _degree(value, degrees)
        case ast.AugAssign(target=ast.Name(id=name) as total, op=ast.Add(), value=value):
            degrees[name] = _common(_degree(total, degrees), _degree(value, degrees))
        case ast.If(test=test) | ast.For(iter=test):
            _common("0", _degree(test, degrees))
        case ast.Expr(value=ast.Constant()) | ast.Continue():
            pass
        case _:
            raise _NotProportionalError


def _degree(node: ast.expr, degrees: dict[str, _Degree]) -> _Degree:
    match node:
        case ast.Name(id=name):
            return degrees.get(name, "0")
        case ast.Attribute(attr="grad"):
            return "1"
        case ast.Attribute(attr="data", value=value):
            return _degree(value, degrees)
        case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
            return "0"
        case (
            ast.ListComp(elt=item, generators=loops) | ast.GeneratorExp(elt=item, generators=loops)
        ):
            for test in (part for loop in loops for part in (loop.iter, *loop.ifs)):
                _common("0", _degree(test, degrees))
            return _degree(item, degrees)
        case ast.BinOp(left=base, op=ast.Pow(), right=exponent):
            return _power(_degree(base, degrees), exponent)
        case ast.Call(args=args) if last_name(node) in _LINEAR:
            operands = [*filter(None, [receiver(node)]), *args[:1]]
            return next((d for part in operands if (d := _degree(part, degrees)) != "0"), "0")
    if is_constant(node, 0, 0.0):
        return None
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.expr):
            _common("0", _degree(child, degrees))
    return "0"


def _power(base: _Degree, exponent: ast.expr) -> _Degree:
    if base in (None, "0"):
        return base
    if base == "1":
        return ast.unparse(exponent)
    is_root = isinstance(exponent, ast.BinOp) and ast.unparse(exponent) in (
        f"1 / {base}",
        f"1.0 / {base}",
    )
    if is_root or (base == "2" and is_constant(exponent, 0.5)):
        return "1"
    raise _NotProportionalError


def _common(left: _Degree, right: _Degree) -> _Degree:
    if None not in (left, right) and left != right:
        raise _NotProportionalError
    return left or right
