"""The values of names that no running function binds: imports, globals and class members."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from codemods.program.scopes import Function
from codemods.views.interpreter.run import Run
from codemods.views.values import Closure, Frame, Library, Values, data_in, union, unknown


def resolve(run: Run, frame: Frame, node: ast.Name | ast.Attribute) -> Values:
    """Empty for a local, and for an attribute of anything but a module."""
    start: ast.expr = node
    while isinstance(start, ast.Attribute):
        start = start.value
    if not isinstance(start, ast.Name) or run.variable(frame, start.id):
        return ()
    if name := run.program.qualified(node):
        return (Library(name),)
    found = run.program.definitions(node)
    if node is not start:
        found = [d for d in found if not run.program.module(d).scope(d).is_class]
    values = union(*(_value(run, definition) for definition in found))
    run.keep(data_in(values))
    return values


def member(run: Run, classes: Iterable[ast.ClassDef], name: str) -> Values:
    """The method or the attribute of the first class that has one of this name."""
    for cls in classes:
        if found := run.program.module(cls).index.opened[cls].bindings.get(name):
            last_method = [node for node in found if isinstance(node, Function)][-1:]
            return union(*(_value(run, definition) for definition in last_method or found))
    return ()


def _value(run: Run, definition: ast.AST) -> Values:
    if isinstance(definition, Function):
        return (Closure(definition),)
    if isinstance(definition, ast.ClassDef):
        return (definition,)
    known = run.context.constants
    if definition not in known:
        known[definition] = unknown()  # Also for an assignment that leads back to itself.
        value = run.program.assigned(definition)
        if value and isinstance(run.program.routine(definition), ast.Module):
            known[definition] = run.aside().evaluate(Frame(value), value)
    return known[definition]
