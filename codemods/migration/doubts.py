"""Signs, anywhere in a program, that speak against the plain forms. Each raises ``NotPlain``."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from codemods.migration.obstacle import NotPlain
from codemods.program.conditions import branches
from codemods.program.constants import number
from codemods.program.origins import Origin
from codemods.program.program import Program
from codemods.program.syntax import (
    argument,
    arguments,
    is_constant,
    is_literal,
    is_store,
    last_name,
    parts,
    receiver,
)
from codemods.torch_api import libraries
from codemods.training.precision.analysis import Training

MIXED = "this may add gradients to those of another backward pass"
LENT = "this call cannot be followed, and may use gradients while they are scaled"
#: The options with which GradScaler goes wrong: it may unscale sparse gradients twice, and it
#: runs a fused step even after an overflow.
_OPTIONS = ("fused", "sparse")
_CLIPS = ("clip_grad_norm", "clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_")


def check_program(training: Training) -> None:
    program = training.program
    for name, value in (item for setup in training.setups for item in setup.scaling.items()):
        is_fixed = name != "min_loss_scale" and is_literal(value) and number(program, value)
        if not is_fixed or name == "max_loss_scale":
            raise NotPlain(value, f"GradScaler has no such `{name}`")
    for backward in training.backwards:
        if backward.loss_id and not is_constant(backward.loss_id, 0):
            raise NotPlain(backward.statement, "this loss has a scale of its own")
    for word in _OPTIONS:
        for value in _settings(word, program):
            if training.casts.is_alive(value) or isinstance(program.routine(value), ast.Module):
                raise NotPlain(value, f"GradScaler can go wrong with `{word}`")
    for node in _without_gradients(training):
        raise NotPlain(node, "a backward pass may reach no parameter, which GradScaler refuses")


def _settings(word: str, program: Program) -> Iterator[ast.expr]:
    """Each value that may turn an option on: as a keyword, in a dict, or as an attribute."""
    for module in program.mentioning(word):
        found: list[ast.expr | None] = [k.value for k in module.nodes(ast.keyword) if k.arg == word]
        found += (program.assigned(n) for n in module.named(word) if isinstance(n, ast.Attribute))
        for table in module.nodes(ast.Dict):
            found += (
                v for k, v in zip(table.keys, table.values, strict=True) if is_constant(k, word)
            )
        yield from (value for value in found if value and not is_constant(value, False, None))


def _without_gradients(training: Training) -> Iterator[ast.AST]:
    """A constant loss, layers that are frozen during training, or a choice between two models."""
    program, ops, casts = training.program, training.ops, training.casts
    for backward in training.backwards:
        yield from _constant_losses(backward.loss, training)
    for flag in (*program.attributes("requires_grad"), *program.attributes("requires_grad_")):
        is_late = program.loops(flag)[1:] or casts.is_in_iteration(flag)
        if is_late and program.routine(flag) in casts.drivers and _may_freeze(flag, training):
            yield flag
    nodes = [node for statement in casts.span for node in parts(statement)]
    arms = {arm for node in nodes if ops.runs_model(node) for arm in branches(program, node)}
    for node in (node for node in nodes if ops.runs_module(node) and not ops.runs_model(node)):
        around = branches(program, node)
        yield from (node for b, own in around if (b, not own) in arms and (b, own) not in arms)


def _may_freeze(flag: ast.Attribute, training: Training) -> bool:
    call = training.program.call_of(flag)
    values = arguments(call) if call else [training.program.assigned(flag)]
    is_weight = training.models.owns(flag.value) or training.effects.may_be_parameter(flag.value)
    is_set = call is not None or is_store(flag)
    return is_set and is_weight and not all(is_constant(value, True) for value in values)


def _constant_losses(loss: ast.expr, training: Training) -> Iterator[ast.Call]:
    """Like ``torch.zeros((), requires_grad=True)``, for a batch with nothing to learn from."""
    program, calls = training.program, training.calls
    marks = (*program.attributes("requires_grad"), *program.attributes("requires_grad_"))
    origins: list[Origin] = calls.origins.of(loss)
    for origin in origins:
        operands: list[ast.expr] = []
        if isinstance(origin, ast.BinOp):
            operands = [origin.left, origin.right]
        elif isinstance(origin, ast.Call):
            nearby = (m for m in marks if program.routine(m) is program.routine(origin))
            is_leaf = is_constant(argument(origin, "requires_grad"), True) or any(
                origin in calls.origins.of(mark.value) for mark in nearby
            )
            if is_leaf and not training.models.callee(origin):
                yield origin
            if last_name(origin) in ("mean", "sum") and (owner := receiver(origin)):
                operands = origin.args[:1] or [owner]
        origins += (o for node in operands for o in calls.origins.of(node) if o not in origins)


def check_unseen_passes(training: Training) -> None:
    """Where gradients are cleared after the step, a callback may add to them before the next."""
    program, casts = training.program, training.casts
    for call in filter(None, map(program.call_of, program.attributes("backward"))):
        is_lambda = any(isinstance(outer, ast.Lambda) for outer in program.ancestors(call))
        is_unseen = is_lambda or program.routine(call) not in casts.drivers
        if is_unseen and casts.is_alive(call) and not training.calls.targets(call):
            raise NotPlain(call, MIXED)


def check_gradient_uses(training: Training, safe: Iterable[list[ast.expr]]) -> None:
    """While gradients are added up they stay scaled, so each use must be among the ``safe``."""
    program, calls, effects = training.program, training.calls, training.effects
    nodes = {node for code in safe for node in code}
    called = set(calls.below(nodes))
    for name in ("grad", *_CLIPS):
        for node in (program.call_of(node) or node for node in program.named(name)):
            routine = program.routine(node)
            if node in nodes or routine in called or not training.casts.is_alive(node):
                continue
            if effects.uses_gradients(node) and not _is_elsewhere(node, training):
                raise NotPlain(node, "this may use gradients while they are being added up")


def _is_elsewhere(node: ast.expr, training: Training) -> bool:
    """Whether it only runs without mixed precision, or as part of an optimizer's step."""
    program = training.program
    cls = program.class_of(program.routine(node))
    is_step = cls is not None and any(map(libraries.is_optimizer, program.library_bases(cls)))
    return is_step or training.runs.is_off(node)
