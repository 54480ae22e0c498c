"""Attributes, of modules, classes and the project's own objects."""

from __future__ import annotations

import ast

from codemods.program.program import Program
from codemods.program.syntax import is_store, last_name
from codemods.torch_api import results
from codemods.views import grad_mode, guesses
from codemods.views.data import Data, Storage
from codemods.views.interpreter import functions, names
from codemods.views.interpreter.run import Run
from codemods.views.operations import layers, tensors
from codemods.views.values import (
    NONE,
    Apply,
    Closure,
    Instance,
    Items,
    Layer,
    Library,
    Value,
    Values,
    may_be_true,
    union,
    unknown,
)


def attribute(run: Run, node: ast.expr, owners: Values, name: str) -> Values:
    found = [_attribute(run, node, owner, name) for owner in owners if owner != NONE]
    return union(*found) or unknown()


def store(run: Run, owners: Values, name: str, values: Values) -> None:
    run.keep(values)
    for owner in owners:
        if isinstance(owner, Instance):
            run.state.variables[owner, name] = values
        elif isinstance(owner, Layer) and name == "inplace":
            owner.inplace = may_be_true(values)


def member(run: Run, instance: Instance, name: str) -> Values:
    """An attribute or a method of an object. Empty if we cannot find it."""
    if (instance, name) in run.state.variables:
        return run.state.variables[instance, name]
    values = _attributes(run, instance).get(name, ())
    if name in run.program.cached(_reassigned, instance.cls):
        values = union(values, unknown())
    if not values:
        return bind(names.member(run, run.program.lineage(instance.cls), name), instance)
    store(run, (instance,), name, values)
    return values


def bind(members: Values, owner: Instance | ast.ClassDef) -> Values:
    """Give methods their first argument."""

    def bound(value: Value) -> Value:
        if not isinstance(value, Closure) or isinstance(value.node, ast.Lambda):
            return value
        decorators = set(map(last_name, value.node.decorator_list))
        if "classmethod" in decorators:
            return value._replace(bound=(owner.cls if isinstance(owner, Instance) else owner,))
        if decorators & {"property", "cached_property", "setter"}:
            return unknown()[0]
        is_static = "staticmethod" in decorators or isinstance(owner, ast.ClassDef)
        return value if is_static else value._replace(bound=(owner,))

    return tuple(map(bound, members))


def _attribute(run: Run, node: ast.expr, owner: Value, name: str) -> Values:
    match owner:
        case Library(dotted):
            return (Library(f"{dotted}.{name}"),)
        case Data():
            return tensors.attribute(run, owner, node, name)
        case Instance():
            values = member(run, owner, name)
            if not values:
                values = _unset(name)
                store(run, (owner,), name, values)
            return values
        case ast.ClassDef():
            if name == "apply" and grad_mode.is_autograd_function(run.program, owner):
                return (Apply(owner),)
            values = bind(names.member(run, run.program.lineage(owner), name), owner)
            run.keep(values)
            return values or unknown()
        case Items(head=(best, indices)) if name in ("values", "indices"):
            return best if name == "values" else indices
        case Layer():
            return layers.attribute(owner, name)
    return unknown()


def _unset(name: str) -> Values:
    """An attribute of which we found no assignment."""
    if name in results.PARAMETERS:
        return tensors.parameter()
    return (Data(Storage(shared=True), leaf=guesses.leaf(name)),)


def _attributes(run: Run, instance: Instance) -> dict[str, Values]:
    if instance.attributes is None:
        instance.attributes = {}
        aside = run.aside()
        constructors = names.member(run, run.program.lineage(instance.cls), "__init__")
        for method in bind(constructors, instance):
            if isinstance(method, Closure):
                functions.enter(aside, method, instance.arguments)
        for cut in aside.parameter_cuts:
            cut.stepped = True  # The methods of a model run again after each step.
        variables = aside.state.variables.items()
        instance.attributes = {name: v for (owner, name), v in variables if owner is instance}
    return instance.attributes


def _reassigned(program: Program, cls: ast.ClassDef) -> set[str]:
    """The attributes that may no longer be what ``__init__`` made them."""
    module = program.module(cls)
    stores = (node for node in ast.walk(cls) if isinstance(node, ast.Attribute) and is_store(node))
    return {n.attr for n in stores if getattr(module.function(n), "name", "") != "__init__"}
