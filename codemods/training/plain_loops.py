"""Find a float32 training loop from its ``backward()`` and its ``step()``."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from itertools import combinations

from codemods.program.calls import Calls, Code
from codemods.program.origins import Instance, Origin
from codemods.program.program import Program, Routine, closure
from codemods.program.syntax import argument, last_name, receiver
from codemods.torch_api import libraries, precision
from codemods.training.analysis import Training
from codemods.training.half_values import HalfValues
from codemods.training.loop import Backward, Setup
from codemods.training.models import Models
from codemods.training.obstacle import Obstacle
from codemods.training.parameters import holds_all_of, parameters_of

_LINEAR = precision.RESHAPES | frozenset(
    """_flatten_dense_tensors _unflatten_dense_tensors all_reduce append broadcast cat copy_ len
    list numel size zip""".split()
)
_NO_SCALING = "--dtype bfloat16 needs no loss scale"


def backward_calls(program: Program) -> list[ast.Call]:
    calls = program.cached(Calls)
    found = filter(None, map(program.call_of, program.attributes("backward")))
    return [call for call in found if not calls.targets(call)]


def has_mixed_precision(program: Program) -> bool:
    names = ("autocast", "GradScaler", "scale_loss", "FP16_Optimizer")
    return any(map(program.named, names))


def describe(
    program: Program, backwards: Sequence[ast.Call], is_scaled: bool
) -> tuple[list[Setup], list[Backward]]:
    """Each call that makes an optimizer stands for a setup."""
    calls = program.cached(Calls)
    stepped: dict[ast.Call, ast.expr] = {}
    for step in filter(None, map(program.call_of, program.attributes("step"))):
        owner = receiver(step) or step
        made = (_constructor(origin, calls) for origin in calls.origins.of(owner))
        stepped |= dict.fromkeys(filter(None, made), owner)
    if not stepped:
        raise Obstacle(backwards[0], "no optimizer of torch's is seen to step after this")
    kinds = {frozenset(calls.origins.of(owner)) for owner in stepped.values()}
    if is_scaled and any(a.isdisjoint(b) for a, b in combinations(kinds, 2)):
        raise Obstacle(backwards[0], f"there are several optimizers; {_NO_SCALING}")
    setups = [
        Setup(made, _models(made, calls), made if is_scaled else None, is_added=True)
        for made in stepped
    ]
    optimizers = list(stepped.values()) if is_scaled else []
    return setups, [_backward(call, optimizers, program) for call in backwards]


def _constructor(origin: Origin, calls: Calls) -> ast.Call | None:
    if isinstance(origin, Instance) and isinstance(origin.node, ast.Call):
        names = calls.program.library_bases(origin.cls)
        return origin.node if any(map(libraries.is_optimizer, names)) else None
    is_made = isinstance(origin, ast.Call) and libraries.is_optimizer(calls.library(origin))
    return origin if is_made and isinstance(origin, ast.Call) else None


def _models(optimizer: ast.Call, calls: Calls) -> ast.expr:
    found = parameters_of(optimizer, Models(calls, []))
    listed = (o for o in found if isinstance(o, ast.Call))
    owners = [receiver(call) for call in listed if last_name(call) in libraries.PARAMETER_METHODS]
    return ast.List(list(filter(None, owners)), ast.Load())


def _backward(call: ast.Call, optimizers: Sequence[ast.expr], program: Program) -> Backward:
    loss, statement = receiver(call), program.statement(call)
    if loss is None or program.qualified(call.func) or getattr(statement, "value", None) != call:
        raise Obstacle(call, "this backward pass is not a plain `loss.backward()`")
    nearest = sorted(optimizers, key=lambda node: program.routine(node) != program.routine(call))
    return Backward(statement, loss, nearest[:1], call)


def check_scaling(training: Training) -> None:
    """A scaled loss scales every gradient, and only those of the optimizer are unscaled again."""
    program, calls, effects = training.program, training.calls, training.effects
    [plan, *others] = training.unscalings
    first = training.backwards[0]
    if others or plan.optimizer.is_plural:
        raise Obstacle(first.call, f"there are several optimizers; {_NO_SCALING}")
    for backward in training.backwards:
        is_at_hand = program.routine(backward.optimizers[0]) is program.routine(backward.call)
        for conflict, node in () if is_at_hand else plan.conflicts.items():
            raise Obstacle(node, f"{conflict.value}; {_NO_SCALING}")
    in_hooks = _check_hooks(training)
    routines: list[Routine] = [*training.casts.drivers, *training.casts.live]
    for routine in (routine for routine in routines if routine not in in_hooks):
        for node in calls.body(routine):
            is_read = last_name(node) == "grad" and effects.reads_value(node)
            if is_read or effects.uses_gradients(node) or _is_other_step(node, training):
                tensors = argument(node, "parameters", 0) if isinstance(node, ast.Call) else None
                given = node.value if isinstance(node, ast.Attribute) else tensors
                if not (given and holds_all_of(given, plan.optimizer, training.models)):
                    reason = "this may use gradients that are not the optimizer's, and stay scaled"
                    raise Obstacle(node, f"{reason}; {_NO_SCALING}")


def _check_hooks(training: Training) -> list[Code]:
    """A hook sees scaled gradients, so it may only move and average them. Returns its code."""
    program, calls = training.program, training.calls
    found: list[Code] = []
    for node in (node for name in libraries.BACKWARD_HOOKS for node in program.attributes(name)):
        call = program.call_of(node)
        if not (call and training.casts.is_alive(call)):
            continue
        hooks = [origin for value in call.args for origin in calls.origins.of(value)]
        own = [hook for hook in hooks if isinstance(hook, Code)]
        code = closure(own, calls.callees)
        given = [parameter for hook in own for parameter in hook.args.args]
        read = [n for each in code for n in calls.body(each) if last_name(n) == "grad"]
        gradients = HalfValues(training.ops, [*given, *filter(training.effects.reads_value, read)])
        is_compared = any(
            isinstance(program.parent(n), ast.Compare) for n in gradients.flow.holders
        )
        is_linear = all(_is_linear(*pair, gradients) for pair in gradients.uses())
        if len(own) < len(hooks) or is_compared or not is_linear:
            raise Obstacle(node, f"this hook would see scaled gradients; {_NO_SCALING}")
        found += code
    return found


def _is_linear(node: ast.expr, use: ast.expr, gradients: HalfValues) -> bool:
    if isinstance(use, ast.BinOp):
        return isinstance(use.op, ast.Mult | ast.Div) and use.right not in gradients
    return last_name(use) in _LINEAR


def _is_other_step(node: ast.expr, training: Training) -> bool:
    effects = training.effects
    [optimizer] = training.optimizers
    is_scheduler = effects.may_step(node, optimizer)
    return "step" in last_name(node) and effects.is_given_parameters(node) and not is_scheduler
