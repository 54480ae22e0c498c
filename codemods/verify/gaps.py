"""Measures how far apart the numbers of two runs are. docs/verify.md gives the bounds."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from codemods.verify.alignment import Difference, Pair, change, pairs
from codemods.verify.records import Run, Sketch, Summary, Update


class Bound(NamedTuple):
    #: For any one step.
    single: float
    #: For the median over the steps.
    steady: float = math.inf


LOSS = Bound(0.01, 0.003)
WHOLE = Bound(0.03, 0.005)
PARAMETER = Bound(0.12, 0.03)
STATE = Bound(0.05)
DIRECTION = Bound(0.5)
#: Runs that agree this closely need no second look.
CLOSE = 0.004
# bfloat16 rounds 8 times as coarsely, but a gradient's error comes mostly from the units that
# rounding switches on or off, and grows only with the square root of that.
_BFLOAT16 = 4
# In a deep network with batch norms and random weights, such as ResNet-50, rounding turns the
# gradient by this much within a single pass. Pinning cannot help that, so the bounds can widen.
_TURNED, _TURNED_IN_BFLOAT16, _WHEN_TURNED = 0.25, 0.5, 3
# A value is measured against at least this share of the largest loss, or of the whole gradient.
_SMALLEST_SHARE = 0.05
_FEWEST_FOR_A_MEDIAN = 5


@dataclass(frozen=True)
class Gap:
    """How far a quantity has moved at one step, as a share of its size."""

    shift: float
    bound: Bound
    where: Difference
    #: Tells the losses or the optimizers apart.
    series: object = None

    @property
    def size(self) -> float:
        return abs(self.shift)


class Gaps:
    def __init__(self, before: Run, after: Run) -> None:
        self._factor = _BFLOAT16 if "bfloat16" in before.dtypes() | after.dtypes() else 1
        aligned = pairs(before, after)
        found = [*_losses(aligned), *_state(aligned), *(g for p in aligned for g in _update(p))]
        self._gaps = sorted(found, key=lambda gap: gap.where.step)

    def largest(self) -> Gap | None:
        sized = (gap for gap in self._gaps if gap.size and gap.bound != DIRECTION)
        return max(sized, key=lambda gap: gap.size, default=None)

    def parting(self) -> Difference | None:
        """Where the runs stop agreeing closely."""
        sized = (gap for gap in self._gaps if gap.bound in (LOSS, WHOLE, PARAMETER))
        wide = (gap.where for gap in sized if gap.size > CLOSE * self._factor)
        return next(wide, None) or self.beyond_rounding()

    def turn(self) -> float | None:
        """How far apart the gradients typically are, if it is far and rounding may be the cause."""
        turns = [
            g.size for g in self._gaps if (g.bound, g.where.quantity) == (DIRECTION, "gradients")
        ]
        typical = statistics.median(turns or [0])
        # A backward pass is linear, so only a forward pass can amplify rounding.
        has_rounded = any(gap.size > 1e-4 for gap in self._gaps if gap.bound == LOSS)
        limit = _TURNED_IN_BFLOAT16 if self._factor > 1 else _TURNED
        return typical if has_rounded and typical > limit else None

    def beyond_rounding(self, is_turned: bool = False, widen: bool = False) -> Difference | None:
        factor = self._factor * (_WHEN_TURNED if is_turned and widen else 1)
        series = defaultdict(list)
        for gap in self._gaps:
            if gap.size > gap.bound.single * factor and not (is_turned and gap.bound == DIRECTION):
                return gap.where
            series[gap.series, gap.where.rank, gap.where.quantity, gap.where.module].append(gap)
        steady = (_steady(gaps, factor) for gaps in series.values())
        return next(filter(None, steady), None)


def _steady(gaps: list[Gap], factor: float) -> Difference | None:
    """Rounding errs to either side, and a fault to one."""
    shifts = [gap.shift for gap in gaps]
    median, bound = statistics.median(shifts), gaps[0].bound.steady * factor
    if len(gaps) < _FEWEST_FOR_A_MEDIAN or abs(median) <= bound:
        return None
    if abs(median) <= 3 * statistics.stdev(shifts) / math.sqrt(len(shifts)):
        return None
    where = next(gap.where for gap in gaps if gap.shift / median >= 1)
    trend = f"{abs(median):.1%} {'more' if median > 0 else 'less'} in a typical step"
    return replace(where, detail=f"{where.detail}, and {trend}")


def _losses(aligned: list[Pair]) -> Iterator[Gap]:
    largest = 0.0
    for pair in aligned:
        olds, news = ([each.loss for each in step.passes] for step in (pair.old, pair.new))
        lines = [each.line for each in pair.new.passes]
        largest = max([largest, *filter(math.isfinite, map(abs, olds))])
        if len(olds) != len(news):  # Two losses may have been added up and given one pass.
            olds, news, lines = [sum(olds)], [sum(news)], [pair.new.line]
        for was, now, line in zip(olds, news, lines, strict=True):
            where = pair.difference("loss", change(was, now), line=line)
            yield Gap(relative(was, now, _SMALLEST_SHARE * largest), LOSS, where, line)


def _update(pair: Pair) -> Iterator[Gap]:
    old, new = pair.old.update, pair.new.update
    if not (old and new):
        return
    if len(old.names) != len(new.names):
        detail = change(f"{len(old.names)} parameters", len(new.names))
        yield Gap(math.inf, WHOLE, pair.difference("gradients", detail))
        return
    yield from _tensors(pair, new, "gradients", old.gradients, new.gradients, _SMALLEST_SHARE)
    # Adam makes a full update of a gradient that is all rounding, such as that of a bias before a
    # batch norm. So a gap counts only as far as it remains where there is a gradient.
    plain = _tensors(pair, new, "update", old.changes, new.changes, 1)
    weighted = _tensors(pair, new, "update", old.weighted_changes, new.weighted_changes, 1)
    for gap, check in zip(plain, weighted, strict=True):
        is_checked = old.weighted_changes.norm and check.size < gap.size
        yield replace(gap, shift=math.copysign(check.size, gap.shift)) if is_checked else gap
    was_moved, is_moved = math.hypot(*old.edits), math.hypot(*new.edits)
    where = pair.difference("changes to the weights between steps", change(was_moved, is_moved))
    yield Gap(relative(was_moved, is_moved, _SMALLEST_SHARE * old.changes.norm), STATE, where)


def _tensors(
    pair: Pair, update: Update, quantity: str, old: Summary, new: Summary, share: float
) -> Iterator[Gap]:
    """The gap of the whole norm, that of each parameter's, and then the distance."""
    series, whole = (update.names[0], len(update.names)), old.norm
    where = pair.difference(quantity, f"norm {change(whole, new.norm)}")
    yield Gap(relative(whole, new.norm, 0), WHOLE, where, series)
    for index, (name, was, now) in enumerate(zip(update.names, old.norms, new.norms, strict=True)):
        name = name or f"parameter {index + 1} of the optimizer"  # Master weights have none.
        where = pair.difference(quantity, f"norm {change(was, now)}", name)
        yield Gap(relative(was, now, share * whole), PARAMETER, where, series)
    apart = _apart(old.sketch, new.sketch)
    yield Gap(apart, DIRECTION, pair.difference(quantity, f"the two are {apart:.0%} apart"))


def _state(aligned: list[Pair]) -> Iterator[Gap]:
    """Both the values, and how they have moved: a slow average stays near its start in any case."""
    starts: dict[tuple[int, str], tuple[Sketch, Sketch]] = {}
    for pair in aligned:
        olds, news = pair.old.state, pair.new.state
        for name in filter(news.__contains__, olds):
            was, now = olds[name], news[name]
            old_start, new_start = starts.setdefault((pair.rank, name), (was, now))
            old_move, new_move = _minus(was, old_start), _minus(now, new_start)
            apart, moves_apart = _apart(was, now), _apart(old_move, new_move)
            kind, _, module = name.partition(" of ")
            if moves_apart > apart:
                moved = change(math.hypot(*old_move), math.hypot(*new_move))
                detail = f"their changes since step 1 are {moves_apart:.0%} apart: norm {moved}"
            else:
                detail = f"the two are {apart:.0%} apart"
            where = Difference(pair.number, pair.rank, kind, detail, module)
            yield Gap(max(apart, moves_apart), STATE, where)
    yield from _lost_state(aligned)


def _lost_state(aligned: list[Pair]) -> Iterator[Gap]:
    """A module may have another name after the change, but it may not be gone."""
    if not aligned:
        return
    first, last = aligned[0], next(p for p in reversed(aligned) if p.rank == aligned[0].rank)
    was, now = (
        [name for name, sketch in end.state.items() if sketch != start.state.get(name, sketch)]
        for start, end in ((first.old, last.old), (first.new, last.new))
    )
    if len(now) < len(was) and (lost := [name for name in was if name not in last.new.state]):
        kind, _, module = lost[0].partition(" of ")
        detail = "they are kept up to date before, and are gone after"
        yield Gap(math.inf, STATE, Difference(last.number, last.rank, kind, detail, module))


def _minus(left: Sketch, right: Sketch) -> Sketch:
    return [a - b for a, b in zip(left, right, strict=True)]


def _apart(old: Sketch, new: Sketch) -> float:
    sizes = math.hypot(*old), math.hypot(*new)
    if not all(map(math.isfinite, sizes)):
        return abs(relative(*sizes, 0))
    return math.dist(old, new) / max(sizes) if any(sizes) else 0.0


def relative(old: float, new: float, at_least: float) -> float:
    """How much larger ``new`` is, as a share of the larger one."""
    if not (math.isfinite(old) and math.isfinite(new)):
        return 0.0 if math.isfinite(old) == math.isfinite(new) else math.inf
    size = max(abs(old), abs(new), at_least if math.isfinite(at_least) else 0)
    return (new - old) / size if size else 0.0
