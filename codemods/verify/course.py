"""Differences in what was done when. After a drift, a script may rightly choose otherwise."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from codemods.verify.alignment import Difference, change, earliest, pairs
from codemods.verify.records import Run, Step, Update


def first(before: Run, after: Run) -> Difference | None:
    return earliest(
        next(skips(before, after), None),
        next(_settings(before, after), None),
        next(_clips(before, after), None),
        _length(before, after),
    )


def skips(before: Run, after: Run) -> Iterator[Difference]:
    for pair in pairs(before, after):
        if (pair.old.update is None) != (pair.new.update is None):
            was, now = ("applied" if step.update else "skipped" for step in (pair.old, pair.new))
            yield pair.difference("skipped steps", change(was, now) + if_forced(pair.new))


def if_forced(step: Step) -> str:
    return " (verify forced this overflow)" * any(each.forced for each in step.passes)


def _settings(before: Run, after: Run) -> Iterator[Difference]:
    for pair in pairs(before, after):
        if pair.old.update and pair.new.update:
            olds, news = _each_setting(pair.old.update), _each_setting(pair.new.update)
            for (_, was), (group, now) in zip(olds, news, strict=False):
                for name in sorted(was.keys() & now.keys()):
                    if not _is_equal(was[name], now[name]):
                        detail = f"{name} of group {group} is {change(was[name], now[name])}"
                        yield pair.difference("optimizer's settings", detail)


def _each_setting(update: Update) -> list[tuple[int, dict[str, Any]]]:
    """For each parameter, since the same settings can be grouped in another way."""
    return [(i, each) for i, (size, each) in enumerate(update.groups) for _ in range(size)]


def _is_equal(old: object, new: object) -> bool:
    if isinstance(old, float) and isinstance(new, float):
        return math.isclose(old, new, rel_tol=1e-12)
    return old == new


def _clips(before: Run, after: Run) -> Iterator[Difference]:
    """A limit that these steps never reach would not show in the gradients."""
    for pair in pairs(before, after):
        if pair.old.update and pair.new.update and not _clip_alike(pair.old, pair.new):
            was, now = (
                " and ".join(sorted({f"{kind} {limit:g}" for kind, limit in step.clips})) or "none"
                for step in (pair.old, pair.new)
            )
            yield pair.difference("clipping", change(was, now))


def _clip_alike(old: Step, new: Step) -> bool:
    """A limit may be multiplied by the loss scale, or be worked out from rounded values."""
    scales = {1.0, *(each.scale for each in old.passes + new.passes if each.scale)}
    ratios = scales | {1 / scale for scale in scales}

    def is_in(step: Step, kind: str, limit: float) -> bool:
        others = {value * ratio for name, value in step.clips if name == kind for ratio in ratios}
        return any(math.isclose(limit, other, rel_tol=0.05) for other in others)

    return all(is_in(b, *clip) for a, b in ((old, new), (new, old)) for clip in a.clips)


def _length(before: Run, after: Run) -> Difference | None:
    for rank in sorted(before.ranks.keys() | after.ranks.keys()):
        old, new = (run.ranks.get(rank, []) for run in (before, after))
        updates = {sum(bool(step.update) for step in steps) for steps in (old, new)}
        if len(old) != len(new) and len(updates) > 1:
            number = min(len(old), len(new)) + 1
            return Difference(number, rank, "number of steps", change(len(old), len(new)))
    return None


def overflowed_differently(before: Run, after: Run) -> Difference | None:
    """The first step in which the runs apply other batches, if an overflow may be the cause."""
    if not (before.dynamic_scales() or after.dynamic_scales()):
        return None
    return next(skips(before, after), None)
