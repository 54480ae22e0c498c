"""Solve equations between sets on demand, also where they depend on each other in a circle."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from itertools import islice
from typing import Any, TypeAlias, TypeVar

ItemT = TypeVar("ItemT")
_Key: TypeAlias = tuple[Callable[..., Iterable[Any]], tuple[Hashable, ...]]

_LIMIT = 80


class OverBudget(Exception):
    """The solver has run as many equations as it may."""


class Solver:
    """An equation is a function that asks for other sets. More input must never give less output.

    Asked from outside, the answer is complete. Inside an equation it is what is known so far, and
    the equation runs again when that grows. Items keep the order in which they were found.

    The sets of a ``bounded`` equation stop growing at ``_LIMIT`` items. The equation's first
    argument is then added, to stand for all the rest.
    """

    def __init__(self, bounded: Collection[object] = ()) -> None:
        self._bounded = bounded
        #: How many more equations may run.
        self.budget = math.inf
        self._sets: dict[_Key, dict[Any, None]] = {}
        self._dependants: dict[_Key, dict[_Key, None]] = defaultdict(dict)
        self._pending: dict[_Key, None] = {}
        self._current: _Key | None = None

    def get(self, equation: Callable[..., Iterable[ItemT]], *arguments: Hashable) -> list[ItemT]:
        key = equation, arguments
        if key not in self._sets:
            self._sets[key] = {}
            self._pending[key] = None
        if self._current is None:
            self._solve()
        else:
            self._dependants[key][self._current] = None
        return list(self._sets[key])

    def _solve(self) -> None:
        while self._pending:
            batch, self._pending = self._pending, {}
            for key in reversed(batch):
                self._current = equation, arguments = key
                known = self._sets[key]
                size = len(known)
                is_bounded = equation in self._bounded
                if is_bounded and size > _LIMIT:
                    continue
                self.budget -= 1
                if self.budget < 0:
                    raise OverBudget
                known.update(dict.fromkeys(equation(*arguments)))
                if is_bounded and len(known) > _LIMIT:
                    kept = (item for item in known if item is not arguments[0])
                    known = self._sets[key] = dict.fromkeys([*islice(kept, _LIMIT), arguments[0]])
                if len(known) > size:
                    self._pending.update(self._dependants[key])
        self._current = None
