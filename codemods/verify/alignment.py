"""Pairs the steps of two runs, and names a place at which they differ."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from codemods.verify.records import Run, Step


@dataclass(frozen=True)
class Difference:
    step: int
    rank: int
    quantity: str
    detail: str
    module: str | None = None
    line: str | None = None


class Pair(NamedTuple):
    #: Counted in the run before the change, from 1.
    number: int
    rank: int
    old: Step
    new: Step

    def difference(
        self, quantity: str, detail: str, module: str | None = None, line: str | None = None
    ) -> Difference:
        return Difference(self.number, self.rank, quantity, detail, module, line or self.new.line)


def earliest(*differences: Difference | None) -> Difference | None:
    """At the same step, the one that is listed first."""
    return min(filter(None, differences), key=lambda each: each.step, default=None)


def change(old: object, new: object) -> str:
    """With as many digits as it takes to show the change."""
    for digits in (5, 10, 17):
        was, now = (f"{v:.{digits}g}" if isinstance(v, float) else str(v) for v in (old, new))
        if was != now:
            break
    return f"{was} before, {now} after"


def pairs(before: Run, after: Run) -> list[Pair]:
    """In order of step."""
    found = (pair for rank in before.ranks for pair in _of_rank(rank, before, after))
    return sorted(found, key=lambda pair: (pair.number, pair.rank))


def _of_rank(rank: int, before: Run, after: Run) -> Iterator[Pair]:
    olds, news = before.ranks[rank], after.ranks.get(rank, [])
    i = j = 0
    while i < len(olds) and j < len(news):
        (i, old), (j, new) = _joined(olds, i, news[j]), _joined(news, j, olds[i])
        yield Pair(i, rank, old, new)


def _joined(steps: list[Step], index: int, other: Step) -> tuple[int, Step]:
    """The index after a step, and the step.

    A script that tests its gradients itself skips with no call for the recorder to see. The passes
    then count towards its next step, so the other run's skipped steps are joined to theirs too.
    """
    passes = []
    for end, step in enumerate(steps[index:], start=index + 1):
        passes += step.passes
        if len(passes) == len(other.passes) and bool(step.update) == bool(other.update):
            return end, replace(step, passes=passes)
        if step.update:
            break
    return index + 1, steps[index]
