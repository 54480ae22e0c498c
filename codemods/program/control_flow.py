"""One walk over ``if``, loops, ``try``, ``with`` and ``match``, for any state with a join."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Generic, TypeAlias, TypeVar

from codemods.program.scopes import Try
from codemods.program.syntax import Loop, last_name

StateT = TypeVar("StateT")
Jump: TypeAlias = type[ast.Return | ast.Break | ast.Continue | ast.Raise]

_JUMPS: tuple[Jump, ...] = (ast.Return, ast.Break, ast.Continue, ast.Raise)


class Walk(ABC, Generic[StateT]):
    """Carries a state along every path through a block. None stands for code that is not reached.

    States are values: a method returns a new one. A loop is walked until its state stops changing.
    """

    #: Whether a loop is taken to run at least once.
    loops_run = False

    def __init__(self) -> None:
        #: The states in which the code walked so far jumps out of the current block.
        self.jumps: dict[Jump, StateT | None] = dict.fromkeys(_JUMPS)

    @abstractmethod
    def join(self, left: StateT, right: StateT) -> StateT:
        """The state where two paths meet."""

    @abstractmethod
    def evaluate(self, statement: ast.stmt, state: StateT) -> StateT | None:
        """Run a simple statement, or the expressions in the header of a compound one."""

    def assume(self, test: ast.expr, holds: bool, state: StateT) -> StateT | None:
        """The state on one side of a test."""
        is_ruled_out = isinstance(test, ast.Constant) and bool(test.value) != holds
        return None if is_ruled_out else state

    def branch(self, test: ast.expr, state: StateT) -> tuple[StateT | None, StateT | None]:
        """The states in which the two arms of an ``if`` begin."""
        return self.assume(test, True, state), self.assume(test, False, state)

    def after_with(self, statement: ast.With | ast.AsyncWith, state: StateT) -> StateT:
        """The state on any way out of a ``with``."""
        return state

    def next_iteration(self, loop: Loop, state: StateT) -> StateT:
        """The state on the way from the end of a loop's body back to its start."""
        return state

    def after_loop(self, loop: Loop, state: StateT) -> StateT:
        return state

    def merge(self, *states: StateT | None) -> StateT | None:
        reached = [state for state in states if state is not None]
        return reduce(self.join, reached) if reached else None

    def jump(self, kind: Jump, state: StateT | None) -> None:
        self.jumps[kind] = self.merge(self.jumps[kind], state)

    def body(self, statements: Iterable[ast.stmt], state: StateT) -> StateT | None:
        """The state in which a function returns. Its exceptions go on to the caller."""
        with self._catching(ast.Return) as caught:
            end = self.block(statements, state)
        return self.merge(end, caught[ast.Return])

    def block(self, statements: Iterable[ast.stmt], state: StateT | None) -> StateT | None:
        for statement in statements:
            if state is not None:
                state = self.statement(statement, state)
        return state

    def statement(self, statement: ast.stmt, before: StateT) -> StateT | None:
        self.jump(ast.Raise, before)  # Any statement may raise, before or after it has its effect.
        state = self.evaluate(statement, before)
        self.jump(ast.Raise, state)
        if state is None:
            return None
        if isinstance(statement, ast.Return | ast.Break | ast.Continue | ast.Raise):
            self.jump(type(statement), state)
            return None
        if isinstance(statement, ast.If):
            taken, skipped = self.branch(statement.test, state)
            body = self.block(statement.body, taken)
            return self.merge(body, self.block(statement.orelse, skipped))
        if isinstance(statement, Loop):
            return self._loop(statement, state)
        if isinstance(statement, Try):
            return self._try(statement, state)
        if isinstance(statement, ast.With | ast.AsyncWith):
            return self._with(statement, state)
        if isinstance(statement, ast.Match):
            return self.merge(state, *(self.block(case.body, state) for case in statement.cases))
        return state

    @contextmanager
    def _catching(self, *kinds: Jump) -> Iterator[dict[Jump, StateT | None]]:
        """Keep these jumps inside a block. The dict is filled with them when the block ends."""
        outer = {kind: self.jumps[kind] for kind in kinds}
        self.jumps.update(dict.fromkeys(kinds))
        caught: dict[Jump, StateT | None] = {}
        yield caught
        caught.update({kind: self.jumps[kind] for kind in kinds})
        self.jumps.update(outer)

    def _loop(self, loop: Loop, entry: StateT) -> StateT | None:
        with self._catching(ast.Break) as broken:
            done = self.iterations(loop, entry)
        after = self.merge(self.block(loop.orelse, done), broken[ast.Break])
        return None if after is None else self.after_loop(loop, after)

    def iterations(self, loop: Loop, entry: StateT) -> StateT | None:
        """The state in which a loop ends without a ``break``."""

        def test(holds: bool, state: StateT | None) -> StateT | None:
            if isinstance(loop, ast.While) and state is not None:
                return self.assume(loop.test, holds, state)
            return state

        head: StateT | None = entry
        previous = end = None
        while head != previous:
            previous = head
            if (end := self.iteration(loop, test(True, head))) is not None:
                end = self.evaluate(loop, self.next_iteration(loop, end))
            head = self.merge(head, end)
        return test(False, end if self.loops_run else head)

    def iteration(self, loop: Loop, state: StateT | None) -> StateT | None:
        """The state after one pass through the body of a loop."""
        with self._catching(ast.Continue) as continued:
            end = self.block(loop.body, state)
        return self.merge(end, continued[ast.Continue])

    def _try(self, statement: Try, state: StateT) -> StateT | None:
        with self._catching(*_JUMPS) as leaving:
            with self._catching(ast.Raise) as caught:
                end = self.block(statement.body, state)
            raised = caught[ast.Raise]
            self.jump(ast.Raise, raised)  # No handler may match.
            end = self.block(statement.orelse, end)
            for handler in statement.handlers:
                with self._catching(ast.Raise) as again:
                    handled = self.block(handler.body, raised)
                self.jump(ast.Raise, again[ast.Raise])
                end = self.merge(end, handled)
                if not isinstance(statement, ast.Try):  # One `except*` may run after another.
                    raised = self.merge(raised, handled, again[ast.Raise])
        for kind, jumping in leaving.items():
            self.jump(kind, self.block(statement.finalbody, jumping))
        return self.block(statement.finalbody, end)

    def _with(self, statement: ast.With | ast.AsyncWith, state: StateT) -> StateT | None:
        def leave(state: StateT | None) -> StateT | None:
            return None if state is None else self.after_with(statement, state)

        with self._catching(*_JUMPS) as leaving:
            end = self.block(statement.body, state)
        for kind, jumping in leaving.items():
            self.jump(kind, leave(jumping))
        return leave(self.merge(end, leaving[ast.Raise]) if self.may_swallow(statement) else end)

    def may_swallow(self, statement: ast.With | ast.AsyncWith) -> bool:
        """Whether the code after a ``with`` may run although its body raised."""
        return any(last_name(item.context_expr) == "suppress" for item in statement.items)
