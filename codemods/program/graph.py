"""Searches in a graph that is given by a function from each item to its neighbours."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")


class Search(Generic[ItemT, ResultT]):
    """The first result of ``test`` at an item or beyond it. Dead ends are walked only once."""

    def __init__(
        self,
        neighbours: Callable[[ItemT], Iterable[ItemT]],
        test: Callable[[ItemT], ResultT | None],
    ) -> None:
        self._neighbours, self._test = neighbours, test
        self._known: dict[ItemT, ResultT | None] = {}

    def among(self, items: Iterable[ItemT]) -> ResultT | None:
        return next(filter(None, map(self._from, items)), None)

    def _from(self, start: ItemT) -> ResultT | None:
        known = self._known
        seen: dict[ItemT, ResultT | None] = {start: None}
        pending = [start]
        for item in pending:
            if found := known[item] if item in known else self._test(item):
                known[start] = found
                return found
            new = [] if item in known else [n for n in self._neighbours(item) if n not in seen]
            seen.update(dict.fromkeys(new))
            pending += new
        known.update(seen)
        return None
