"""Work on gradients in code that is handed away, and so may run at any time."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.program.binding import PARTIAL
from codemods.program.call_sites import is_wrapped
from codemods.program.calls import Calls
from codemods.program.liveness import live_functions
from codemods.program.scopes import Function
from codemods.program.syntax import is_load, last_name
from codemods.program.values import Flow
from codemods.torch_api import libraries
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
        is_value = not isinstance(use, ast.Call) and last_name(use) != "grad"
        above = [] if routine in training else calls.above([use])
        callers = (f for f in above if isinstance(f, Function) and f in live and f not in training)
        if (
            _is_in_lambda(use, calls)
            or (is_value and _leaves_sight([use], calls))
            or any(_is_callback(function, live, calls) for function in callers)
        ):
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


def _is_in_lambda(node: ast.expr, calls: Calls) -> bool:
    return any(isinstance(outer, ast.Lambda) for outer in calls.program.ancestors(node))


def _is_callback(function: Function, live: set[Function], calls: Calls) -> bool:
    program, sites = calls.program, calls.sites
    if is_wrapped(function) or (sites.uncalled(function) and calls.escapes(function)):
        return True
    if any(_is_in_lambda(call, calls) for call in calls.callers(function)):
        return True
    if cls := program.class_of(function):
        return not calls.callers(function) and _may_be_called(function, cls, live, calls)
    # It is live, so with no mention its name is looked up in its file.
    return isinstance(program.parent(function), ast.Module) and not sites.mentions(function)


def _may_be_called(method: Function, cls: ast.ClassDef, live: set[Function], calls: Calls) -> bool:
    """For a method that no call is seen to reach. torch's passes and steps are followed apart."""
    program = calls.program
    bases = program.library_bases(cls)
    is_torch = any(base.startswith("torch.") for base in bases)
    is_pass = is_torch and method.name in ("backward", "forward")
    if is_pass or method.name == "__init__" or any(map(libraries.is_optimizer, bases)):
        return False
    kin = (cls, *program.descendants(cls))
    mentions = (program.call_of(node) for own in kin for node in program.references(own))
    made: list[ast.expr] = [
        call
        for call in filter(None, mentions)
        if isinstance(routine := program.routine(call), ast.Module) or routine in live
    ]
    is_named = bool(calls.sites.calls(method)) or not all(map(libraries.is_known, bases))
    return bool(made) and (is_named or _leaves_sight(made, calls))


def _leaves_sight(values: list[ast.expr], calls: Calls) -> bool:
    """Whether one is handed to unknown code, or put into a container."""

    def partial_of(node: ast.expr) -> ast.expr | None:
        call = calls.program.call_around(node)
        return call if call and calls.program.qualified(call.func) == PARTIAL else None

    flow = Flow(calls, partial_of)
    for value in values:
        flow.add(value)
    return bool(flow.exits or flow.containers)
