"""Bind values to the target of an assignment or a loop."""

from __future__ import annotations

import ast

from codemods.views import hints
from codemods.views.data import Step
from codemods.views.interpreter import objects
from codemods.views.interpreter.run import Run
from codemods.views.operations import containers, tensors, writes
from codemods.views.state import Variable
from codemods.views.values import Frame, Items, Values


def assign(run: Run, frame: Frame, target: ast.expr, values: Values, source: ast.expr) -> None:
    """Bind ``values``, which the expression ``source`` gave, to any kind of target."""
    match target:
        case ast.Name():
            variable: Variable = frame, target.id
            if target.id in frame.foreign:
                variable = run.variable(frame, target.id) or variable
                run.keep(values)
            run.state.variables[variable] = run.bounded(values)
        case ast.Tuple(elements) | ast.List(elements):
            parts = containers.unpack(run, values, source, elements)
            sources = source.elts if isinstance(source, ast.Tuple) else []
            for index, (element, part) in enumerate(zip(elements, parts, strict=True)):
                inner = sources[index] if len(sources) == len(elements) else element
                assign(run, frame, element, part, inner)
        case ast.Starred(inner):
            assign(run, frame, inner, values, source)
        case ast.Attribute(owner, "requires_grad"):
            tensors.set_requires_grad(run, frame, owner, run.evaluate(frame, owner), values)
        case ast.Attribute(owner, name):
            objects.store(run, run.evaluate(frame, owner), name, values)
        case ast.Subscript(owner, index):
            owners = run.evaluate(frame, owner)
            run.use(run.evaluate(frame, index), tracked=False)
            _store_item(run, frame, target, owners, values)


def _store_item(run: Run, frame: Frame, target: ast.Subscript, owners: Values, new: Values) -> None:
    for owner in owners:
        if isinstance(owner, Items):
            containers.store(run, owner, target, new)
        elif not tensors.is_array(owner):
            run.keep(new)
    if not hints.is_text(target.slice):
        writes.perform(run, frame, owners, Step(target, target.value, "setitem"), new)
