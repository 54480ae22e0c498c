"""Attributes, of modules, classes and the project's own objects."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING

from codemods.program.scopes import Function
from codemods.views import functions, tensors
from codemods.views.hints import last_name
from codemods.views.outline import outline
from codemods.views.state import Frame
from codemods.views.symbols import extended
from codemods.views.values import (
    NONE,
    Apply,
    Class,
    Closure,
    Data,
    Deferred,
    Imported,
    Instance,
    Items,
    Layer,
    Library,
    Storage,
    Value,
    Values,
    union,
    unknown,
)

if TYPE_CHECKING:
    from codemods.views.run import Run


def attribute(run: Run, frame: Frame, node: ast.expr, owners: Values, name: str) -> Values:
    if len(owners) == 1 and type(owners[0]) is Library:  # As in `torch.nn.Linear`.
        return (extended(owners[0], name),)
    found = [_attribute(run, frame, node, owner, name) for owner in owners if owner != NONE]
    return union(*found) or unknown()


def store(run: Run, owners: Values, name: str, values: Values) -> None:
    run.memory.keep(values)
    for owner in owners:
        if isinstance(owner, Instance):
            run.state.variables[owner, name] = values


def member(run: Run, instance: Instance, name: str) -> Values:
    """An attribute or a method of an object. Empty if we cannot find it."""
    if (instance, name) in run.state.variables:
        return run.state.variables[instance, name]
    if not run.constructs and instance.arguments is None:
        is_own = name in run.symbols.members(instance.cls)
        return bind(run.symbols.member(instance.cls, name), instance) if is_own else ()
    values = _attributes(run, instance).get(name, ())
    if _is_reassigned(run, instance.cls, name):
        values = union(values, unknown())
    if not values:
        return bind(run.symbols.member(instance.cls, name), instance)
    store(run, (instance,), name, values)
    return values


def bind(members: Values, owner: Instance | Class) -> Values:
    """Give methods their first argument."""

    def bound(value: Value) -> Value:
        if not isinstance(value, Closure) or isinstance(value.node, ast.Lambda):
            return value
        decorators = set(map(last_name, value.node.decorator_list))
        if "classmethod" in decorators:
            return value._replace(bound=(owner.cls if isinstance(owner, Instance) else owner,))
        if decorators & {"property", "cached_property", "setter"}:
            return unknown()[0]
        is_static = "staticmethod" in decorators or isinstance(owner, Class)
        return value if is_static else value._replace(bound=(owner,))

    return tuple(map(bound, members))


def _attribute(run: Run, frame: Frame, node: ast.expr, owner: Value, name: str) -> Values:
    match owner:
        case Library() | Imported():
            return (extended(owner, name),)
        case Data():
            return tensors.attribute(run, frame, owner, node, name)
        case Deferred():
            return attribute(run, frame, node, run.symbols.made(owner), name)
        case Instance():
            values = member(run, owner, name)
            if not values:
                values = _unset(name)
                store(run, (owner,), name, values)
            return values
        case Class():
            if name == "apply" and functions.is_autograd_function(run, owner):
                return (Apply(owner),)
            values = bind(run.symbols.member(owner, name), owner)
            run.memory.keep(values)
            return values or unknown()
        case Items(head=(best, indices)) if name in ("values", "indices"):
            return best if name == "values" else indices
        case Layer() if tensors.is_parameter_name(name):
            return tensors.parameter()
    return unknown()


def _unset(name: str) -> Values:
    """An attribute of which we found no assignment."""
    if name in tensors.PARAMETERS:
        return tensors.parameter()
    return (Data(Storage(shared=True), leaf=tensors.is_parameter_name(name)),)


def _attributes(run: Run, instance: Instance) -> dict[str, Values]:
    if instance.attributes is None:
        instance.attributes = {}
        aside = run.aside()
        for method in bind(run.symbols.member(instance.cls, "__init__"), instance):
            if isinstance(method, Closure):
                functions.enter(aside, method, instance.arguments)
        variables = aside.state.variables.items()
        instance.attributes = {name: v for (owner, name), v in variables if owner is instance}
    return instance.attributes


def _is_reassigned(run: Run, cls: Class, name: str) -> bool:
    """Whether an attribute may no longer be what ``__init__`` made it."""
    known = run.context.reassigned
    if (cls, name) not in known:
        methods = (m for m in cls.node.body if isinstance(m, Function) and m.name != "__init__")
        known[cls, name] = outline(cls.module).any_assigns(methods, name)
    return known[cls, name]
