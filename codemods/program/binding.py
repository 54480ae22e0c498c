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
    if earlier := partial_behind(program, call):
        values, keywords = [*earlier.args[1:], *call.args], [*earlier.keywords, *call.keywords]
    else:
        values, keywords = call.args[program.qualified(call.func) == PARTIAL :], call.keywords
    bound = {}
    positional = _positional(program, call, function)
    for parameter, value in zip(positional, values, strict=False):
        if isinstance(value, ast.Starred):
            break
        bound[parameter] = value
    by_name = {p.arg: p for p in (*function.args.args, *function.args.kwonlyargs)}
    return bound | {by_name[k.arg]: k.value for k in keywords if k.arg in by_name}


def partial_behind(program: Program, call: ast.Call) -> ast.Call | None:
    """The ``functools.partial`` that is the only value of the variable which a call calls."""
    stores = program.definitions(call.func) if isinstance(call.func, ast.Name) else []
    value = program.assigned(stores[0]) if len(stores) == 1 else None
    is_partial = isinstance(value, ast.Call) and program.qualified(value.func) == PARTIAL
    return value if is_partial and isinstance(value, ast.Call) else None


def passed(program: Program, parameter: ast.arg, call: ast.Call) -> ast.expr | None:
    """What one call gives a parameter, be it the default. None if it cannot be seen there."""
    function = program.routine(parameter)
    assert isinstance(function, Function)
    if value := bind(program, call, function).get(parameter):
        return value
    is_partial = program.qualified(call.func) == PARTIAL
    is_open = is_partial or any(map(has_splat, filter(None, [call, partial_behind(program, call)])))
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
