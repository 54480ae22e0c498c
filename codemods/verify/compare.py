"""Finds where two runs part. Nothing here runs anything; docs/verify.md explains the bounds."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from codemods.verify.records import Run, Step, Update

_EPSILON = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
# A gap is rounding if it is within this many epsilons, plus this many times the largest
# gap that a control, another run of the code from before the change, has shown so far.
_EPSILONS, _CONTROL_GAPS = 4, 4
# A value is measured against at least this share of the largest loss, or of the whole gradient.
_SMALLEST_SHARE = 0.05


@dataclass(frozen=True)
class Difference:
    step: int
    rank: int
    quantity: str
    detail: str
    module: str | None = None
    line: str | None = None


@dataclass(frozen=True)
class Gap:
    """How far apart a quantity is at one step, as a share of its size."""

    size: float
    where: Difference


def epsilon(*runs: Run) -> float:
    """The rounding error of the coarsest dtype in use, and at least that of float16."""
    dtypes = {"float16"}.union(*(run.dtypes() for run in runs))
    return max(_EPSILON.get(dtype, 0.0) for dtype in dtypes)


def earliest(*differences: Difference | None) -> Difference | None:
    """At the same step, the one that is listed first."""
    return min(filter(None, differences), key=lambda each: each.step, default=None)


def dtype_difference(before: Run, after: Run) -> Difference | None:
    for number, rank, old, new in _pairs(before, after):
        # A backward pass meets the modules from the last to the first.
        for module in reversed(old.trained):
            was, now = old.trained[module], new.trained.get(module)
            if now and now.keys() != was.keys():
                line = next((now[dtype] for dtype in now if dtype not in was), None)
                detail = _change(" and ".join(sorted(was)), " and ".join(sorted(now)))
                return Difference(number, rank, "dtype", detail, module, line)
    return None


def skip_difference(before: Run, after: Run) -> Difference | None:
    """The first step that only one run skipped."""
    for number, rank, old, new in _pairs(before, after):
        if (old.update is None) != (new.update is None):
            was, now = ("applied" if step.update else "skipped" for step in (old, new))
            return Difference(number, rank, "skipped steps", _change(was, now), line=new.line)
    return None


def applied_overflow(before: Run, after: Run) -> Difference | None:
    """The first step that applied inf or NaN, if the run before the change applied none."""

    def found(run: Run) -> Iterator[Difference]:
        for rank, steps in run.ranks.items():
            for number, step in enumerate(steps, start=1):
                if step.update and not all(map(math.isfinite, step.update.gradients)):
                    detail = "after the change, a step applies gradients that hold inf or NaN"
                    yield Difference(number, rank, "skipped steps", detail, line=step.line)

    return None if any(found(before)) else earliest(*found(after))


def length_difference(before: Run, after: Run) -> Difference | None:
    for rank in sorted(before.ranks.keys() | after.ranks.keys()):
        old, new = (len(run.ranks.get(rank, [])) for run in (before, after))
        if old != new:
            return Difference(min(old, new) + 1, rank, "number of steps", _change(old, new))
    return None


def scale_difference(before: Run, after: Run) -> Difference | None:
    """A loss scale may take other values, but it has to exist, and to fall after an overflow."""
    was, now = before.scales(), after.scales()
    rank = min(before.ranks)
    if was and max(was) > 1 and not now and "float16" in after.dtypes():
        line = next((each.line for step in after.steps for each in step.passes), None)
        return Difference(1, rank, "loss scale", _change(f"{was[0]:g}", "none"), line=line)
    if not now or min(now) < now[0] or (fall := _first_fall(before.steps)) is None:
        return None
    number, passes_until = fall
    # Unless the second run lost gradients too, it may just not have overflowed.
    made = sum(len(step.passes) for step in after.steps) + len(after.stalled)
    if made <= passes_until or _updates(after.steps, passes_until) > _updates(
        before.steps, passes_until
    ):
        return None
    detail = f"fell from {was[0]:g} after an overflow before, stays at {now[0]:g} after"
    line = after.steps[number - 1].line if number <= len(after.steps) else None
    return Difference(number, rank, "loss scale", detail, line=line)


def _first_fall(steps: Sequence[Step]) -> tuple[int, int] | None:
    """The step in which the scale first fell, and the number of passes up to that step's end."""
    first = next((each.scale for step in steps for each in step.passes if each.scale), 0.0)
    passes = 0
    # In the last step, a scale that moves only once a step has had no chance to show it.
    for index, step in enumerate(steps):
        following = next((each for later in steps[index + 1 :] for each in later.passes), None)
        passes += len(step.passes)
        if following and any((each.scale or first) < first for each in [*step.passes, following]):
            return index + 1, passes
    return None


def _updates(steps: Sequence[Step], passes: int) -> int:
    """How many updates were applied before more than this many backward passes had run."""
    count = 0
    for step in steps:
        passes -= len(step.passes)
        count += passes >= 0 and step.update is not None
    return count


def overflowed_differently(before: Run, after: Run) -> bool:
    """Whether a scale fell, and the runs did not apply the gradients of the same passes."""
    fell = any(min(scales) < scales[0] for run in (before, after) if (scales := run.scales()))
    return fell and applied_other_passes(before, after)


def applied_other_passes(before: Run, after: Run) -> bool:
    return any(
        (len(old.passes), old.update is None) != (len(new.passes), new.update is None)
        for _, _, old, new in _pairs(before, after)
    )


def beyond_rounding(
    before: Run, after: Run, rounding: float, controls: Sequence[Run] = ()
) -> Difference | None:
    """The first gap that is larger than rounding explains."""
    measured = [gap for run in controls for gap in gaps(before, run)]
    for gap in gaps(before, after):
        earlier = (
            other.size
            for other in measured
            if other.where.quantity == gap.where.quantity and other.where.step <= gap.where.step
        )
        if gap.size > _EPSILONS * rounding + _CONTROL_GAPS * max(earlier, default=0):
            return gap.where
    return None


def until_gap(before: Run, run: Run, size: float) -> Run:
    """The steps of a run before the first that has a larger gap than this."""
    end = next((gap.where.step - 1 for gap in gaps(before, run) if gap.size > size), None)
    return Run({rank: steps[:end] for rank, steps in run.ranks.items()})


def gaps(before: Run, after: Run) -> Iterator[Gap]:
    """In order of step, and within a step from cause to effect."""
    largest_loss = 0.0
    for number, rank, old, new in _pairs(before, after):
        losses = (abs(each.loss) for each in old.passes)
        largest_loss = max([largest_loss, *filter(math.isfinite, losses)])
        for was, now, line in _losses(old, new):
            # A loss that overflowed is judged by whether its step was skipped.
            if math.isfinite(was) and math.isfinite(now):
                where = Difference(number, rank, "loss", _change(was, now), line=line)
                yield Gap(relative(was, now, _SMALLEST_SHARE * largest_loss), where)
        if old.update and new.update:
            for quantity, (size, detail, name) in _update_gaps(old.update, new.update).items():
                yield Gap(size, Difference(number, rank, quantity, detail, name, new.line))


def _update_gaps(old: Update, new: Update) -> dict[str, tuple[float, str, str | None]]:
    names = new.names if any(new.names) else old.names  # Master weights have none.
    size, detail, name = _norm_gap(old.changes, new.changes, names, 1)
    # Adam makes a full update of a gradient that is all rounding, such as that of a bias before a
    # batch norm. So a gap counts only as far as it remains where there is a gradient.
    if any(old.weighted_changes):
        size = min(size, _norm_gap(old.weighted_changes, new.weighted_changes, names, 1)[0])
    return {
        "gradients": _norm_gap(old.gradients, new.gradients, names, _SMALLEST_SHARE),
        "update": (size, detail, name),
    }


def _losses(old: Step, new: Step) -> Iterator[tuple[float, float, str]]:
    if len(old.passes) == len(new.passes):
        for was, now in zip(old.passes, new.passes, strict=True):
            yield was.loss, now.loss, now.line
    else:  # Two losses may have been added up and given one backward pass.
        was_total, now_total = (sum(each.loss for each in step.passes) for step in (old, new))
        yield was_total, now_total, new.line


def _norm_gap(
    olds: list[float], news: list[float], names: list[str | None], share: float
) -> tuple[float, str, str | None]:
    """The gap, in words too, and the parameter to blame unless it is in all of them."""
    if len(olds) != len(news):
        return math.inf, _change(f"{len(olds)} parameters", len(news)), None
    was, now = math.hypot(*olds), math.hypot(*news)
    sizes = [relative(old, new, share * was) for old, new in zip(olds, news, strict=True)]
    whole, worst = relative(was, now, 0), max(sizes, default=0)
    if whole >= worst / 2:
        return max(whole, worst), f"norm {_change(was, now)}", None
    index = sizes.index(worst)
    name = names[index] or f"parameter {index + 1} of the optimizer"
    return worst, f"norm {_change(olds[index], news[index])}", name


def relative(old: float, new: float, at_least: float) -> float:
    if not (math.isfinite(old) and math.isfinite(new)):
        return 0.0 if math.isfinite(old) == math.isfinite(new) else math.inf
    size = max(abs(old), abs(new), at_least if math.isfinite(at_least) else 0)
    return abs(old - new) / size if size else 0.0


def _pairs(before: Run, after: Run) -> Iterator[tuple[int, int, Step, Step]]:
    for index in range(max(map(len, before.ranks.values()), default=0)):
        for rank, old in sorted(before.ranks.items()):
            new = after.ranks.get(rank, [])
            if index < min(len(old), len(new)):
                yield index + 1, rank, old[index], new[index]


def _change(old: object, new: object) -> str:
    was, now = (f"{value:.5g}" if isinstance(value, float) else value for value in (old, new))
    return f"{was} before, {now} after"
