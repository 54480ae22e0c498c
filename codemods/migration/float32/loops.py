"""Find a float32 training loop from its ``backward()`` and its ``step()``."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from itertools import combinations

from codemods.migration.obstacle import Obstacle
from codemods.program.calls import Calls, Code
from codemods.program.origins import Instance, Origin
from codemods.program.program import Program, Routine, closure
from codemods.program.syntax import argument, arguments, last_name, position, receiver, root
from codemods.torch_api import libraries, precision
from codemods.training.precision.analysis import Training
from codemods.training.precision.half_values import HalfValues
from codemods.training.precision.models import Models
from codemods.training.precision.parameters import holds_all_of, parameters_of
from codemods.training.precision.setups import Backward, Setup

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
    optimizers = list(stepped.values())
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
    return Backward(statement, loss, nearest[0], call)


def check_scaling(training: Training) -> None:
    """A scaled loss scales every gradient, and only those of the optimizer are unscaled again."""
    calls, effects = training.calls, training.effects
    optimizer = training.backwards[0].optimizer
    in_hooks = _check_hooks(training)
    routines: list[Routine] = [*training.casts.drivers, *training.casts.live]
    for routine in (routine for routine in routines if routine not in in_hooks):
        for node in calls.body(routine):
            is_read = last_name(node) == "grad" and effects.reads_value(node)
            if is_read or effects.uses_gradients(node) or _is_other_step(node, training):
                tensors = argument(node, "parameters", 0) if isinstance(node, ast.Call) else None
                given = node.value if isinstance(node, ast.Attribute) else tensors
                if not (given and holds_all_of(given, optimizer, training.models)):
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
    """Unknown code that was made with the model, and not with the optimizer as a scheduler is."""
    effects = training.effects
    if not (isinstance(node, ast.Call) and "step" in last_name(node)) or effects.is_step(node):
        return False
    made = (o for o in training.calls.origins.of(receiver(node) or node) if isinstance(o, ast.Call))
    is_scheduler = any(effects.is_optimizer(value) for call in made for value in arguments(call))
    return effects.lends_parameters(node) and not is_scheduler


def check_optimizer_is_at_hand(training: Training) -> None:
    """The general form names the optimizer at each backward pass."""
    program = training.program
    for backward in training.backwards:
        name, routine = root(backward.optimizer), program.routine(backward.call)
        cls = program.class_of(routine)
        if cls and program.instance_of(name) in program.family(cls):
            continue
        bindings = program.module(backward.call).bindings(last_name(name), backward.call)
        is_late = any(
            program.routine(node) is routine and position(node) > position(backward.call)
            for node in bindings
        )
        if is_late or not set(bindings) & set(program.definitions(name)):
            raise Obstacle(backward.call, f"the optimizer is not at hand here; {_NO_SCALING}")
