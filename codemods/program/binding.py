"""Which argument of a call goes to which parameter."""

from __future__ import annotations

import ast

from codemods.program.program import Program
from codemods.program.scopes import Function
from codemods.program.syntax import last_name, receiver

PARTIAL = "functools.partial"


def bind(program: Program, call: ast.Call, function: Function) -> dict[ast.arg, ast.expr]:
    """The argument of each parameter, leaving out defaults and whatever follows a ``*``.

    A call of ``functools.partial`` counts as one of the function that it is given.
    """
    is_partial = program.qualified(call.func) == PARTIAL
    bound = {}
    positional = _positional(program, call, function)
    for parameter, value in zip(positional, call.args[is_partial:], strict=False):
        if isinstance(value, ast.Starred):
            break
        bound[parameter] = value
    by_name = {p.arg: p for p in (*function.args.args, *function.args.kwonlyargs)}
    return bound | {by_name[k.arg]: k.value for k in call.keywords if k.arg in by_name}


def passed(program: Program, parameter: ast.arg, call: ast.Call) -> ast.expr | None:
    """What one call gives a parameter, be it the default. None if it cannot be seen there."""
    function = program.routine(parameter)
    assert isinstance(function, Function)
    if value := bind(program, call, function).get(parameter):
        return value
    is_open = has_splat(call) or program.qualified(call.func) == PARTIAL
    return None if is_open else defaults(function).get(parameter)


def defaults(function: Function) -> dict[ast.arg, ast.expr]:
    spec = function.args
    pairs = [
        *zip(reversed([*spec.posonlyargs, *spec.args]), reversed(spec.defaults), strict=False),
        *zip(spec.kwonlyargs, spec.kw_defaults, strict=True),
    ]
    return {parameter: default for parameter, default in pairs if default}


def accepts(program: Program, call: ast.Call, function: Function) -> bool:
    """Whether the call fits the function's signature, or a decorator may change that."""
    if has_splat(call) or function.decorator_list:
        return True
    spec, positional = function.args, _positional(program, call, function)
    bound = bind(program, call, function)
    required = {*positional, *spec.kwonlyargs} - defaults(function).keys()
    names = {parameter.arg for parameter in bound}
    return (
        required <= bound.keys()
        and (spec.vararg is not None or len(call.args) <= len(positional))
        and (spec.kwarg is not None or all(keyword.arg in names for keyword in call.keywords))
    )


def has_splat(call: ast.Call) -> bool:
    is_starred = any(isinstance(value, ast.Starred) for value in call.args)
    return is_starred or not all(keyword.arg for keyword in call.keywords)


def _positional(program: Program, call: ast.Call, function: Function) -> list[ast.arg]:
    parameters = [*function.args.posonlyargs, *function.args.args]
    owner = receiver(call)
    on_class = owner and any(isinstance(n, ast.ClassDef) for n in program.definitions(owner))
    is_class_method = "classmethod" in map(last_name, function.decorator_list)
    is_bound = program.class_of(function) and (is_class_method or not on_class)
    return parameters[1:] if is_bound else parameters
