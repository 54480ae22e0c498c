"""Conflicts with GradScaler's usual order that no walk along the statements would meet."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.program.conditions import branches
from codemods.program.liveness import live_functions
from codemods.program.origins import DISPLAYS, Origin
from codemods.program.reaching import reaching
from codemods.program.scopes import Function
from codemods.program.syntax import (
    argument,
    is_constant,
    is_store,
    last_name,
    parts,
    position,
    receiver,
)
from codemods.training.effects import Effects
from codemods.training.loop import Optimizer
from codemods.training.operations import Operations

_FORWARD_HOOKS = ("register_forward_hook", "register_forward_pre_hook")


def implicit_reads(optimizer: Optimizer, effects: Effects) -> Iterator[ast.expr]:
    """Reads of gradients in code that runs where no call shows it.

    That is a hook, a special method such as ``__exit__``, or a generator, which resumes.
    """
    program, calls = effects.program, effects.calls
    for hook in (node for name in _FORWARD_HOOKS for node in program.attributes(name)):
        yield from filter(None, [calls.does(program.statement(hook), effects.uses_gradients)])
    modules = program.mentioning("grad")
    for function in (f for module in modules for f in module.nodes(ast.FunctionDef)):
        name = function.name
        is_special = name.startswith("__") and name not in ("__init__", "__call__")
        if not (is_special and name.endswith("__")) and not calls.is_generator(function):
            continue
        if function in calls.above(backward.call for backward in optimizer.backwards):
            continue  # The walk enters it.
        found = (calls.find(node, effects.uses_gradients) for node in calls.body(function))
        if (read := next(filter(None, found), None)) and _is_live(function, optimizer, effects):
            yield read


def _is_live(function: Function, optimizer: Optimizer, effects: Effects) -> bool:
    return function in live_functions(effects.program, effects.calls.above(optimizer.steps))


def kept_gradients(optimizer: Optimizer, effects: Effects) -> Iterator[ast.expr]:
    """Gradients that are put into a variable, whose later uses look harmless."""
    yield from _kept_before_loop(effects)
    yield from _kept_before_backward(optimizer, effects)


def _kept_before_loop(effects: Effects) -> Iterator[ast.expr]:
    """Like ``grads = [p.grad for p in params]``."""
    program = effects.program
    for node in program.attributes("grad"):
        parent = program.parent(node)
        outer = program.parent(parent) if parent and last_name(parent) == "data" else parent
        statement = program.statement(node)
        if not (isinstance(outer, DISPLAYS) and isinstance(statement, ast.Assign)):
            continue
        uses = (
            use
            for t in statement.targets
            if isinstance(t, ast.Name)
            for use in program.references(t)
        )
        is_early = not effects.iterations.contains(node) and effects.uses_gradients(node)
        yield from [node] if is_early and any(map(effects.iterations.contains, uses)) else ()


def _kept_before_backward(optimizer: Optimizer, effects: Effects) -> Iterator[ast.expr]:
    """Like ``grad = p.grad``, if the variable is used after the backward pass."""
    program = effects.program
    for backward in optimizer.backwards:
        place = position(backward.call)
        for node in effects.calls.body(program.routine(backward.call)):
            value = (
                program.assigned(node) if isinstance(node, ast.Name) and is_store(node) else None
            )
            if isinstance(value, ast.Attribute) and value.attr == "data":
                value = value.value
            if last_name(value) == "grad" and value and effects.uses_gradients(value):
                uses = (use for use in program.references(node) if isinstance(use, ast.Name))
                later = (use for use in uses if position(node) < place < position(use))
                yield from (value for use in later if node in reaching(program, use))


def losses_without_gradients(optimizer: Optimizer, effects: Effects) -> Iterator[ast.AST]:
    """Signs that a backward pass may reach no parameter, which makes GradScaler's step raise."""
    for backward in optimizer.backwards:
        yield from _constant_losses(backward.loss, effects)
    calls, ops = effects.calls, Operations(effects)
    routines = calls.above(backward.call for backward in optimizer.backwards)
    nodes = [
        n for routine in routines for n in calls.body(routine) if effects.iterations.contains(n)
    ]
    others = [node for node in nodes if ops.runs_module(node) and not ops.runs_model(node)]
    yield from (node for node in others if _replaces_model(node, ops))
    made = (node for routine in routines for node in calls.body(routine))
    has_leaves = others or any(
        isinstance(n, ast.Call) and argument(n, "requires_grad") for n in made
    )
    if has_leaves and len(effects.optimizers) == 1:
        yield from (node for r in routines for node in calls.body(r) if _freezes(node, effects))


def _replaces_model(call: ast.expr, ops: Operations) -> bool:
    """Whether it stands in one arm of a choice, and only the other arm runs the model."""
    for choice, holds in branches(ops.program, call):
        own, other = (choice.body, choice.orelse) if holds else (choice.orelse, choice.body)
        runs = [
            any(ops.calls.find(n, ops.runs_model) for top in tops for n in parts(top))
            for tops in (arm if isinstance(arm, list) else [arm] for arm in (own, other))
        ]
        if runs == [False, True]:
            return True
    return False


def _freezes(node: ast.expr, effects: Effects) -> bool:
    program = effects.program
    if not (isinstance(node, ast.Attribute) and node.attr in ("requires_grad", "requires_grad_")):
        return False
    is_set = is_store(node) or program.call_of(node) is not None
    is_late = any(map(effects.iterations.is_around, program.loops(node)))
    return (
        is_set
        and (is_late or effects.iterations.contains(node))
        and effects.holds_parameters(node.value)
    )


def _constant_losses(loss: ast.expr, effects: Effects) -> Iterator[ast.Call]:
    """Like ``torch.zeros((), requires_grad=True)``, for a batch with nothing to learn from."""
    origins: list[Origin] = effects.origins.of(loss)
    for origin in origins:
        operands: list[ast.expr] = []
        if isinstance(origin, ast.BinOp):
            operands = [origin.left, origin.right]
        elif isinstance(origin, ast.Call):
            if effects.calls.library(origin).startswith("torch.") and _is_leaf(origin, effects):
                yield origin
            if last_name(origin) in ("mean", "sum") and (owner := receiver(origin)):
                operands = origin.args[:1] or [owner]
        origins += (o for node in operands for o in effects.origins.of(node) if o not in origins)


def _is_leaf(made: ast.Call, effects: Effects) -> bool:
    program = effects.program
    marks = (*program.attributes("requires_grad"), *program.attributes("requires_grad_"))
    nearby = (mark for mark in marks if program.routine(mark) is program.routine(made))
    is_marked = any(made in effects.origins.of(mark.value) for mark in nearby)
    return is_marked or is_constant(argument(made, "requires_grad"), True)
