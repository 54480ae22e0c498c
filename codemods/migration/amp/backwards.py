"""Read a ``with amp.scale_loss(...)`` block, and refuse those that do more than run backward."""

from __future__ import annotations

import ast

from codemods.migration.amp.setups import named_arguments
from codemods.migration.imports.uses import member_of_amp
from codemods.migration.obstacle import Obstacle
from codemods.program.program import Program
from codemods.program.reaching import reaching
from codemods.program.syntax import (
    arguments,
    calls,
    is_constant,
    is_pure,
    items,
    last_name,
    parts,
    receiver,
    same,
)
from codemods.training.precision.setups import Backward

_PARAMETERS = "loss optimizers loss_id model delay_unscale delay_overflow_check".split()


def read_backward(call: ast.Call, program: Program) -> Backward:
    named = named_arguments(call, _PARAMETERS)
    statement = program.statement(call)
    if not isinstance(statement, ast.With) or [i.context_expr for i in statement.items] != [call]:
        raise Obstacle(call, "`scale_loss` is not alone in a `with`", "give it its own `with`")
    if _is_set(named.get("delay_overflow_check")):
        raise Obstacle(call, "GradScaler has no `delay_overflow_check`", "remove it")
    options = (value for name, value in named.items() if name != "loss")
    if not ("loss" in named and items(named.get("optimizers")) and all(map(is_pure, options))):
        raise Obstacle(call, "an argument of `scale_loss` comes from a call", "use a variable")
    if any(member_of_amp(program.qualified(node)) is not None for node in parts(named["loss"])):
        raise Obstacle(call, "the loss itself uses amp", "compute it in a statement of its own")
    backward, scaled = _backward_call(statement)
    if any(same(node, scaled) for value in arguments(backward) for node in parts(value)):
        raise Obstacle(backward, "an argument of `backward` reads the scaled loss", "use the loss")
    is_read = _is_read_elsewhere(scaled, backward, program)
    return Backward(
        statement,
        named["loss"],
        named["optimizers"],
        backward,
        loss_id=named.get("loss_id"),
        is_delayed=_is_set(named.get("delay_unscale")),
        plain=None if is_read else _plain_backward(statement, named["loss"], program),
        scaled=scaled.id if is_read else None,
    )


def _is_set(flag: ast.expr | None) -> bool:
    return flag is not None and not is_constant(flag, False)


def _backward_call(statement: ast.With) -> tuple[ast.Call, ast.Name]:
    match statement.items[0].optional_vars, statement.body:
        case ast.Name() as target, [
            ast.Expr(ast.Call(ast.Attribute(ast.Name() as scaled, "backward")) as call)
        ] if scaled.id == target.id:
            return call, target
    others = (s for s in statement.body if "backward" not in map(last_name, calls(s)))
    raise Obstacle(
        next(others, statement.body[-1]),
        "the `scale_loss` block does more than call `backward`, on gradients that are scaled",
        "move the rest below the block, or remove it if you do not use it",
    )


def _is_read_elsewhere(scaled: ast.Name, backward: ast.Call, program: Program) -> bool:
    """Whether more than the ``backward`` call gets to see the scaled loss."""
    uses = (use for use in program.references(scaled) if use is not receiver(backward))
    return any(not isinstance(use, ast.Name) or scaled in reaching(program, use) for use in uses)


def _plain_backward(statement: ast.With, loss: ast.expr, program: Program) -> ast.Call | None:
    parent = program.parent(statement)
    if not isinstance(parent, ast.If):
        return None
    other = parent.orelse if statement in parent.body else parent.body
    for call in (call for s in other if isinstance(s, ast.Expr) for call in calls(s)):
        if last_name(call) == "backward" and same(receiver(call) or call, loss):
            return call
    return None
