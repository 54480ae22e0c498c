"""Refuse a program that depends on the master weights of O2.

At O2 the optimizer worked on float32 copies of the weights. What a script did to the model's own
gradients or weights never reached a step, and natively it would.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.program.conditions import branches
from codemods.program.origins import INDEX, Item
from codemods.program.program import closure
from codemods.program.syntax import arguments, expressions, flatten, last_name, receiver, same
from codemods.training.analysis import Training
from codemods.training.gradient_state import Conflict, Grads
from codemods.training.hidden_conflicts import implicit_reads
from codemods.training.obstacle import Obstacle
from codemods.training.unscaling import Unscaling

_OWN_GRADIENTS = "the model's own gradients, which apex left scaled and never gave to the optimizer"
_AFTER_STEP = "cleared the optimizer's and left the model's scaled"


def check_master_weights(training: Training) -> None:
    for plan in training.unscalings:
        levels = frozenset().union(*(setup.levels for setup in plan.optimizer.setups))
        if "O2" not in levels:
            continue
        where = "at O2" if levels == {"O2"} else "in a run at O2"
        uses = list(_uses_of_model_gradients(plan, training))
        for node in filter(training.effects.uses_gradients, uses):
            raise Obstacle(
                node,
                f"{where} this works on {_OWN_GRADIENTS}",
                'use `amp.master_params(optimizer)` here, or write opt_level="O1"',
            )
        for node in uses:
            reason = f"this call cannot be followed, and {where} it may work on {_OWN_GRADIENTS}"
            raise Obstacle(node, reason, 'write opt_level="O1" if that is the level you use')
        for conflict in (Conflict.STALE, Conflict.MIXED, Conflict.DISCARDED):
            found = plan.conflicts.get(conflict)
            if found and not (
                isinstance(found, ast.Call) and receiver(found) in plan.optimizer.holders
            ):
                reason = f"{conflict.value}, and {where} apex kept them apart from the optimizer's"
                raise Obstacle(found, reason)
        for node in plan.walk.after_step:
            reason = f"this may use gradients after the step, and {where} apex had {_AFTER_STEP}"
            raise Obstacle(node, reason, 'write opt_level="O1" if that is the level you use')
        for step in _repeated_steps(plan):
            reason = f"this step may use gradients a second time, and {where} apex had cleared them"
            raise Obstacle(step, reason)
        for step in _unevenly_cleared(plan, training):
            reason = f"these gradients may outlast the step, and {where} apex cleared them itself"
            raise Obstacle(step, reason)
        for node in _weight_edits(plan, training):
            reason = f"{where} apex kept a second copy of the weights that this edits"
            raise Obstacle(node, reason, 'write opt_level="O1" if the edit is meant to last')


def _repeated_steps(plan: Unscaling) -> list[ast.Call]:
    """With several optimizers, the walk cannot tell a second step from that of the next one."""
    at_step = {} if plan.optimizer.is_plural else plan.walk.at_step
    return [step for step in at_step if Grads.STEPPED in at_step[step]]


def _unevenly_cleared(plan: Unscaling, training: Training) -> Iterator[ast.Call]:
    """The walk takes several optimizers for one, and so a clear of one for a clear of all."""
    program, optimizer = training.program, plan.optimizer
    found = filter(None, map(program.call_of, program.attributes("zero_grad")))
    clears = [call for call in found if receiver(call) in optimizer.holders]
    for step in optimizer.steps if optimizer.is_plural and clears else ():
        own = (call for call in clears if same(receiver(call) or call, receiver(step) or step))
        if not any(set(branches(program, call)) <= set(branches(program, step)) for call in own):
            yield step


def _uses_of_model_gradients(plan: Unscaling, training: Training) -> Iterator[ast.expr]:
    calls, effects = training.calls, training.effects
    for node in calls.nodes_below(plan.optimizer.steps):
        given = _worked_on(node) if effects.uses_gradients(node) else None
        if given and effects.holds_parameters(given) and not _are_masters(given, plan, training):
            yield node
    for read in [*plan.walk.reads, *plan.callbacks, *implicit_reads(plan.optimizer, effects)]:
        is_over = read in plan.walk.reads and plan.walk.is_after_training(read)
        for node in (read, *calls.nodes_below([read])):
            is_unknown = not is_over and effects.is_given_parameters(node)
            if not (is_unknown or effects.uses_gradients(node)):
                continue
            given, is_dead = _worked_on(node), training.runs.is_off(node)
            if not (is_dead or (given and _are_masters(given, plan, training))):
                yield node


def _worked_on(node: ast.expr) -> ast.expr | None:
    """The ``p`` of ``p.grad`` or ``p.data``, or the parameters of a clip."""
    if isinstance(node, ast.Call):
        return next(iter(arguments(node)), None)
    return node.value if isinstance(node, ast.Attribute) else None


def _are_masters(node: ast.expr, plan: Unscaling, training: Training) -> bool:
    """Whether the parameters in a value were all taken from the optimizer."""
    if node in plan.optimizer.holders:
        return True
    calls, effects, runs = training.calls, training.effects, training.runs

    def is_source(origin: object) -> bool:
        if not isinstance(origin, ast.AST) or origin is INDEX:
            return False
        return last_name(origin) in ("master_params", "param_groups") or runs.is_off(origin)

    starts = [
        o
        for source in calls.sources(node)
        if not is_source(source)
        for o in calls.origins.of(source)
    ]
    reached = closure(starts, lambda o: () if is_source(o) else effects.inside(o))
    others = [origin for origin in reached if not is_source(origin)]
    return (not starts or len(others) < len(reached)) and not any(map(effects.is_holder, others))


def _weight_edits(plan: Unscaling, training: Training) -> Iterator[ast.expr]:
    calls, effects, casts = training.calls, training.effects, training.casts

    def is_edit(node: ast.expr) -> bool:
        if effects.written_by(node) and _is_in_state_dict(node, training):
            return True  # apex handed out float32 copies.
        if isinstance(node, ast.Call) or not effects.edits_weights(node):
            return False
        return effects.holds_parameters(_worked_on(node) or node)

    def is_edit_of_model(node: ast.expr) -> bool:
        return is_edit(node) and not _are_masters(_worked_on(node) or node, plan, training)

    for statement in flatten(s for routine in casts.drivers for s in routine.body):
        if casts.is_in_iteration(statement) and not casts.interruption(statement):
            # An edit of the masters reaches the model with the next step, and no sooner.
            is_late = Grads.STEPPED in plan.walk.before.get(statement, ())
            test = is_edit if is_late else is_edit_of_model
            found = (calls.find(node, test) for node in expressions(statement))
            yield from (node for node in found if node and not training.runs.is_off(statement))


def _is_in_state_dict(node: ast.expr, training: Training) -> bool:
    """Whether it is an entry of the trained model's ``state_dict()``, and not of a copy's."""
    calls = training.calls
    entries = (origin.node for origin in calls.origins.of(node) if isinstance(origin, Item))
    made = (call for call in entries if isinstance(call, ast.Call))
    owners = filter(None, (receiver(call) for call in made if last_name(call) == "state_dict"))
    sources = (s for owner in owners if owner in training.models for s in calls.sources(owner))
    return not all(isinstance(s, ast.Call) and calls.library(s) == "copy.deepcopy" for s in sources)
