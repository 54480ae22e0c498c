"""What O2 and O3 did that O1 did not, and whether a program depends on it.

At O2 apex halved the model, widened its outputs, and ran everything else in float32. The optimizer
worked on float32 copies, the master weights, so what a script did to the model's own gradients or
weights never reached a step.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.migration.patch import Patch
from codemods.program.conditions import branches
from codemods.program.constants import number
from codemods.program.origins import INDEX
from codemods.program.program import closure
from codemods.program.syntax import arguments, expressions, flatten, last_name, receiver, same
from codemods.torch_api import libraries, precision
from codemods.training.analysis import Training
from codemods.training.gradient_state import Conflict
from codemods.training.half_values import HalfValues
from codemods.training.hidden_conflicts import implicit_reads
from codemods.training.loop import LEVELS, Setup
from codemods.training.models import Callee
from codemods.training.obstacle import Obstacle
from codemods.training.unscaling import Unscaling

#: On a float16 output these give what they give on its float32 copy, up to one rounding.
_AS_GOOD_IN_HALF = precision.RESHAPES.union(
    precision.NEVER_HALF,
    precision.LOSSES,
    precision.FLOAT_ON_CUDA,
    precision.FLOAT_UNDER_APEX,
    dir(str),
    "abs append cat cpu extend get items kthvalue max mean min pop relu save sort stack".split(),
    "add_scalar isnan set_postfix topk values where".split(),
)
_SAFE_FACTORS = (1e-3, 100.0)


def check_master_weights(training: Training) -> None:
    for plan in training.unscalings:
        levels = frozenset().union(*(setup.levels for setup in plan.optimizer.setups))
        if "O2" not in levels:
            continue
        where = "at O2" if levels == {"O2"} else "in a run at O2"
        for node in _uses_of_model_gradients(plan, training):
            raise Obstacle(
                node,
                f"{where} this works on the model's own gradients, which apex left scaled and "
                "never gave to the optimizer",
                'use `amp.master_params(optimizer)` here, or write opt_level="O1"',
            )
        for conflict in (Conflict.STALE, Conflict.MIXED, Conflict.DISCARDED):
            found = plan.conflicts.get(conflict)
            if found and not (
                isinstance(found, ast.Call) and receiver(found) in plan.optimizer.holders
            ):
                reason = f"{conflict.value}, and {where} apex kept them apart from the optimizer's"
                raise Obstacle(found, reason)
        for step in _unevenly_cleared(plan, training):
            reason = f"these gradients may outlast the step, and {where} apex cleared them itself"
            raise Obstacle(step, reason)
        for node in _weight_edits(plan, training):
            reason = f"{where} the next step overwrites the weights that this edits"
            raise Obstacle(node, reason, 'write opt_level="O1" if the edit is meant to last')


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
    for read in [*plan.walk.reads, *implicit_reads(plan.optimizer, effects)]:
        below = (node for code in calls.below([read]) for node in calls.body(code))
        is_over = read in plan.walk.reads and plan.walk.is_after_training(read)
        for node in (read, *below):
            is_unknown = not is_over and effects.is_given_parameters(node)
            if not (is_unknown or effects.uses_gradients(node)):
                continue
            given = [node.value] if isinstance(node, ast.Attribute) else []
            given += arguments(node)[:1] if isinstance(node, ast.Call) else []
            is_dead = training.runs.is_off(node)
            if not (is_dead or (given and _are_masters(given[0], plan, training))):
                yield node


def _are_masters(node: ast.expr, plan: Unscaling, training: Training) -> bool:
    """Whether the parameters in a value were all taken from the optimizer."""
    if node in plan.optimizer.holders:
        return True
    calls, effects, runs = training.calls, training.effects, training.runs

    def is_source(origin: object) -> bool:
        names = ("master_params", "param_groups")
        is_code = isinstance(origin, ast.AST) and origin is not INDEX
        return (
            is_code
            and isinstance(origin, ast.AST)
            and (last_name(origin) in names or runs.is_off(origin))
        )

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
        if isinstance(node, ast.Call) or not effects.edits_weights(node):
            return False
        tensor = node.value if isinstance(node, ast.Attribute) else node
        return effects.holds_parameters(tensor) and not _are_masters(tensor, plan, training)

    for statement in flatten(s for routine in casts.drivers for s in routine.body):
        if casts.is_in_iteration(statement) and not casts.interruption(statement):
            found = (calls.find(node, is_edit) for node in expressions(statement))
            yield from (node for node in found if node and not training.runs.is_off(statement))


def needs_float32_outputs(training: Training) -> ast.expr | None:
    """The code around the models, if any, that would compute something else under autocast."""
    casts, ops, calls = training.casts, training.ops, training.calls

    def called(node: ast.expr) -> Iterator[ast.expr]:
        codes = [] if ops.runs_model(node) else calls.may_run(node)
        return (inner for code in codes for inner in calls.body(code))

    outside = closure((node for s in casts.marks for node in casts.cast_parts(s)), called)
    outside = [node for node in outside if not training.runs.is_off(node)]
    for node in outside:
        is_lowered = ops.may_lower(node) and not ops.runs_model(node)
        if is_lowered or ops.name(node) in precision.LOWERED_BY_AUTOCAST:
            return node
    inside = {node for code in casts.forwards for node in calls.body(code)} - set(outside)
    outputs = HalfValues(ops, (node for node in outside if ops.runs_model(node)), casts.widened)
    uses = ((node, use) for node, use in outputs.uses() if use not in inside)
    return next(
        (use for node, use in uses if _is_worse_in_half(node, use, outputs, training)), None
    )


def _is_worse_in_half(node: ast.expr, use: ast.expr, half: HalfValues, training: Training) -> bool:
    ops = training.ops
    if training.runs.is_off(use) or not training.casts.is_alive(use):
        return False
    if isinstance(use, ast.BinOp):
        other = use.right if use.left is node else use.left
        size = number(training.program, other)
        is_product = other in half and isinstance(use.op, ast.Mult | ast.Div)
        # A script that also runs at O1 has met its other operands in float16 already.
        is_new = not any("O1" in setup.levels for setup in training.setups)
        if is_new and size is None and not (isinstance(use.op, ast.Div) and use.left is node):
            return True
        return is_product or bool(size and not _SAFE_FACTORS[0] <= abs(size) <= _SAFE_FACTORS[1])
    if not isinstance(use, ast.Call):
        return False
    if name := ops.name(use):
        is_torch = name in libraries.HARMLESS_METHODS or bool(training.calls.library(use))
        return is_torch and name not in _AS_GOOD_IN_HALF
    if ops.models.callee(use) is Callee.WEIGHTLESS:
        made = training.calls.origins.of(use.func)
        names = [training.calls.library(origin) for origin in made if isinstance(origin, ast.Call)]
        return not all("loss" in name.lower() and name not in precision.REFUSED for name in names)
    return bool(training.calls.library(use)) and ops.effects.is_unknown(use)


def check_models_are_listed(training: Training) -> None:
    for node in training.models.given:
        if any(isinstance(o, ast.List | ast.ListComp) for o in training.calls.origins.of(node)):
            raise Obstacle(node, "at this level each of these models is cast", "write the list out")


def check_models_can_cast_themselves(training: Training) -> None:
    """``autocast_forward`` only reaches ``forward``, and its class cannot be pickled."""
    program, casts = training.program, training.casts
    for node, use in HalfValues(training.ops, casts.half_inputs).uses():
        if (
            training.ops.runs_model(use)
            and training.models.callee(use) is Callee.PART
            and program.routine(use) not in casts.forwards
        ):
            raise Obstacle(node, "at O2 this float16 tensor met float16 weights outside `forward`")
    for node in training.models.flow.exits:
        call = program.call_around(node)
        if call and training.calls.library(call) in ("torch.save", "pickle.dump", "pickle.dumps"):
            reason = "at O2 the model has to return float32, and could then not be pickled whole"
            raise Obstacle(node, reason, "save its `state_dict()`")
    is_always_cast = not any("O1" in setup.levels for setup in training.setups)
    for statement, reasons in casts.marks.items():
        for node in reasons if is_always_cast and casts.is_in_iteration(statement) else ():
            is_forward = training.models.callee(node) is Callee.MODEL
            if not is_forward and training.ops.runs_model(node):
                raise Obstacle(
                    node, "at O2 this part of the model ran in float16 outside `forward`"
                )


def note_level(setup: Setup, patch: Patch) -> None:
    if setup.casts_model and not setup.halves_model:
        levels = (
            "O2 and O3 now keep" if setup.levels == LEVELS else f"{max(setup.levels)} now keeps"
        )
        patch.note(setup.call, f"{levels} the weights in float32, and autocast does the casting")
