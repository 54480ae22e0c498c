"""The ways out of planning a rewrite: to the general form, and to the shim."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import contextmanager

from codemods.program.origins import Origins
from codemods.program.program import Program
from codemods.program.solver import OverBudget

#: About a minute's work. It is a count, so that every machine comes to the same result.
_BUDGET = 200_000


class Obstacle(Exception):
    """The code at ``node`` keeps us from showing that the native form would train the same."""

    def __init__(self, node: ast.AST, reason: str, remedy: str = "") -> None:
        super().__init__(f"{reason}; to go native, {remedy}" if remedy else reason)
        self.node, self.reason = node, reason


class NotPlain(Exception):
    """The code at ``node`` does not fit the plain forms, so its program gets the general one."""

    def __init__(self, node: ast.AST, reason: str) -> None:
        super().__init__(reason)
        self.node, self.reason = node, reason


class Obstacles:
    """Collects those of checks that do not depend on each other, so that the user sees them all."""

    def __init__(self) -> None:
        self.found: list[Obstacle] = []

    @contextmanager
    def caught(self) -> Iterator[None]:
        try:
            yield
        except Obstacle as obstacle:
            self.found.append(obstacle)


@contextmanager
def within_budget(program: Program, at: ast.AST) -> Iterator[None]:
    """A script that leads into a whole vendored library may take too long to follow."""
    program.cached(Origins).solver.budget = _BUDGET
    try:
        yield
    except OverBudget:
        raise Obstacle(at, "this program is too large to follow") from None
