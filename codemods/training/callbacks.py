"""Work on gradients in code that is handed away, and so may run at any time."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.program.binding import PARTIAL
from codemods.program.calls import Calls
from codemods.program.liveness import live_functions
from codemods.program.scopes import Function
from codemods.program.syntax import is_load, last_name
from codemods.program.values import Flow
from codemods.training.effects import Effects
from codemods.training.gradient_state import Conflict
from codemods.training.loop import Optimizer

_CLIPS = ("clip_grad_norm", "clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_")


def gradient_work(optimizer: Optimizer, effects: Effects) -> Iterator[tuple[Conflict, ast.expr]]:
    """Like the clip in ``events.on("backward", lambda: clip_grad_norm_(params, 1))``."""
    program, calls = effects.program, effects.calls
    training = calls.above([*optimizer.steps, *(b.call for b in optimizer.backwards)])
    live = set(live_functions(program, training))
    for conflict, use in _all_work(effects):
        routine = program.routine(use)
        if isinstance(routine, Function) and routine not in live:
            continue
        values: list[ast.expr] = [n for n in program.ancestors(use) if isinstance(n, ast.Lambda)]
        values += [] if isinstance(use, ast.Call) or last_name(use) == "grad" else [use]
        functions = [
            function
            for function in ([] if routine in training else calls.above([use]))
            if isinstance(function, Function) and function in live and function not in training
        ]
        if _leave_sight(values, calls) or any(_is_callback(f, calls) for f in functions):
            yield conflict, use


def _all_work(effects: Effects) -> Iterator[tuple[Conflict, ast.expr]]:
    program = effects.program

    def mentions(*names: str) -> Iterator[ast.expr]:
        nodes = (node for name in names for node in program.named(name) if is_load(node))
        return (program.call_of(node) or node for node in nodes)

    for node in filter(effects.uses_gradients, (*program.attributes("grad"), *mentions(*_CLIPS))):
        yield Conflict.READ, node
    yield from ((Conflict.DISCARDED, node) for node in mentions("zero_grad"))
    scaled = {backward.call for other in effects.optimizers for backward in other.backwards}
    passes = (node for node in mentions("backward") if isinstance(node, ast.Call))
    yield from ((Conflict.MIXED, node) for node in passes if node not in scaled)


def _is_callback(function: Function, calls: Calls) -> bool:
    program, sites = calls.program, calls.sites
    cls = program.class_of(function)
    if cls and function.name == "__call__":
        made = (program.call_of(node) for node in program.references(cls))
        return _leave_sight(list(filter(None, made)), calls)
    if function.decorator_list and sites.is_called_implicitly(function):
        return not calls.callers(function)
    if not sites.mentions(function):  # It is live, so its name is looked up in its file.
        return isinstance(program.parent(function), ast.Module)
    return calls.escapes(function) and _leave_sight(sites.uncalled(function), calls)


def _leave_sight(values: list[ast.expr], calls: Calls) -> bool:
    def partial_of(node: ast.expr) -> ast.expr | None:
        call = calls.program.call_around(node)
        return call if call and calls.program.qualified(call.func) == PARTIAL else None

    flow = Flow(calls, partial_of)
    for value in values:
        flow.add(value)
    return bool(flow.exits)
