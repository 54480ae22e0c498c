"""Refuse a program whose own autocast and the new blocks would override each other."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator

from codemods.migration.patch import Patch
from codemods.program.scopes import Function
from codemods.program.syntax import argument, expressions, flatten, is_constant, last_name
from codemods.training.casts import Casts
from codemods.training.obstacle import Obstacle


def check_existing_autocast(casts: Casts, cast: Collection[ast.expr], patch: Patch) -> None:
    """``cast`` are the expressions that will run under the new blocks."""
    program, calls = casts.program, casts.calls
    starts = {program.routine(statement) for statement in casts.marks}
    for manager, owner in _autocast_users(casts):
        body = list(flatten(owner.body))
        nodes = [node for statement in body for node in expressions(statement)]
        is_around = not (
            casts.marks.keys().isdisjoint(body) and starts.isdisjoint(calls.below(nodes))
        )
        flag = _flag(manager, casts)
        is_inside = manager in cast or not set(nodes).isdisjoint(cast)
        is_switched = not (flag is None or isinstance(flag, ast.Constant))
        if (is_around and manager not in cast) or (
            is_inside and is_switched and not casts.runs.is_off(manager)
        ):
            raise Obstacle(
                manager,
                "this autocast and the one that replaces apex would override each other",
                "delete the apex branch and keep this one",
            )
        if is_inside and is_constant(flag, False):
            patch.note(manager, "apex ignored this, and now it does turn mixed precision off")


def _autocast_users(casts: Casts) -> Iterator[tuple[ast.expr, ast.With | Function]]:
    """Each context manager or decorator that may be autocast, with what it governs."""
    if not casts.program.mentioning("autocast"):
        return
    for routine in dict.fromkeys([*casts.drivers, *casts.live]):
        found: list[tuple[ast.expr, ast.With | Function]] = []
        if isinstance(routine, Function):
            found += [(decorator, routine) for decorator in routine.decorator_list]
        for statement in flatten(routine.body):
            if isinstance(statement, ast.With):
                found += [(item.context_expr, statement) for item in statement.items]
        yield from (pair for pair in found if _may_be_autocast(pair[0], casts))


def _may_be_autocast(node: ast.expr, casts: Casts) -> bool:
    made = [origin for origin in casts.calls.origins.of(node) if isinstance(origin, ast.Call)]
    callees = (callee for call in made for callee in casts.calls.outside(call))
    return any(isinstance(name, str) and name.endswith(".autocast") for name in callees)


def _flag(manager: ast.expr, casts: Casts) -> ast.expr | None:
    if not (isinstance(manager, ast.Call) and last_name(manager) == "autocast"):
        return manager
    is_first = ".amp.autocast" in (name := casts.calls.library(manager)) and "torch.amp" not in name
    return argument(manager, "enabled", 0 if is_first else 2)
