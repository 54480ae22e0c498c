"""The differences that count even if the runs have drifted apart by then."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator

from codemods.verify.alignment import Difference, change, earliest, pairs
from codemods.verify.course import if_forced, skips
from codemods.verify.records import Pass, Run, Step

# In float16 these overflow or lose their small terms. apex and CUDA's autocast widen them all.
_NEEDS_RANGE = re.compile(
    r".*loss.*|binary_cross.*|kl_div|whole_mean|(cum|nan)?(sum|prod)|(linalg_vector_)?norm"
    r"|exp|expm1|log|log2|log10|log1p|pow|reciprocal|rsqrt"
)
# Two right runs can settle a few halvings apart.
_MOST_EXTRA_HALVINGS = 3


def first(before: Run, after: Run, may_add_amp: bool) -> Difference | None:
    return earliest(
        None if may_add_amp else next(_module_dtypes(before, after), None),
        next(_missing_scales(before, after), None),
        next((d for name, d in narrowed(before, after) if _NEEDS_RANGE.fullmatch(name)), None),
        None if applied_overflow(before) else applied_overflow(after),
        next(_finite_losses(before, after), None),
        _scale_not_lowered(before, after),
        _scale_collapse(before, after),
        _early_end(before, after),
    )


def _module_dtypes(before: Run, after: Run) -> Iterator[Difference]:
    for pair in pairs(before, after):
        # A backward pass meets the modules from the last to the first.
        for module in reversed(pair.old.trained):
            was, now = pair.old.trained[module], pair.new.trained.get(module)
            if now and now.keys() != was.keys():
                line = next((now[dtype] for dtype in now if dtype not in was), None)
                detail = change(" and ".join(sorted(was)), " and ".join(sorted(now)))
                yield pair.difference("dtype", detail, module, line)
    if before.dtypes() != after.dtypes() and after.dtypes():  # The modules have other names.
        detail = change(*(" and ".join(sorted(run.dtypes())) for run in (before, after)))
        yield Difference(1, min(before.ranks), "dtype", detail)


def narrowed(before: Run, after: Run) -> Iterator[tuple[str, Difference]]:
    """The operations, by name, that were in float32 and are now in float16."""
    for pair in pairs(before, after):
        olds, news = _operations(pair.old), _operations(pair.new)
        for name in reversed(news):  # From the model towards the loss.
            was, now = ([dtype for dtype, _ in seen[name]] for seen in (olds, news))
            if now.count("float16") > was.count("float16") and (
                now.count("float32") < was.count("float32")
            ):
                lines = [line for dtype, line in news[name] if dtype == "float16"]
                matched = zip(was, news[name], strict=False)
                changed = (at for old, (new, at) in matched if (old, new) == ("float32", "float16"))
                what = "the loss" if name == "loss" else name.removeprefix("whole_")
                detail = f"{what} is float32 before, float16 after"
                yield name, pair.difference("dtype", detail, line=next(changed, lines[0]))


def _operations(step: Step) -> dict[str, list[tuple[str, str]]]:
    found: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for each in step.passes:
        for name, seen in each.operations.items():
            found[name] += seen
    return found


def _missing_scales(before: Run, after: Run) -> Iterator[Difference]:
    def unscaled(run: Run) -> set[int]:
        in_float16 = {each.site for each in run.passes() if "float16" in each.dtypes}
        return in_float16 - {each.site for each in run.passes() if (each.scale or 1) > 1}

    were, are = unscaled(before), unscaled(after)
    for pair in pairs(before, after):
        bare = [each for each in pair.new.passes if each.site in are]
        if len(bare) > sum(each.site in were for each in pair.old.passes):
            detail = "after the change, a backward pass in float16 has no loss scale"
            yield pair.difference("loss scale", detail, line=bare[0].line)


def applied_overflow(run: Run) -> Difference | None:
    detail = "after the change, a step applies gradients that hold inf or NaN"
    return earliest(
        *(
            Difference(number, rank, "skipped steps", detail + if_forced(step), line=step.line)
            for number, rank, step in _numbered(run)
            if step.update and not math.isfinite(step.update.gradients.norm)
        )
    )


def _finite_losses(before: Run, after: Run) -> Iterator[Difference]:
    for pair in pairs(before, after):
        was, now = (sum(each.loss for each in step.passes) for step in (pair.old, pair.new))
        if math.isfinite(was) != math.isfinite(now):
            lines = (each.line for each in pair.new.passes if not math.isfinite(each.loss))
            yield pair.difference("loss", change(was, now), line=next(lines, None))


def _scale_not_lowered(before: Run, after: Run) -> Difference | None:
    """A scale may take other values, but after an overflow it has to fall and stay down."""

    def find(run: Run) -> Difference | None:
        found = []
        for number, rank, step in _numbered(run):
            for each in filter(_is_not_lowered, step.passes):
                detail = f"after an overflow at {each.overflowed_at:g}, the scale is {each.scale:g}"
                found.append(Difference(number, rank, "loss scale", detail, line=each.line))
        return earliest(*found)

    was, now = find(before), find(after)
    is_static = "float16" in before.dtypes() and not before.dynamic_scales()
    return None if is_static or (was and now and was.step <= now.step) else now


def _is_not_lowered(each: Pass) -> bool:
    return bool(each.overflowed_at and each.scale and each.scale >= each.overflowed_at)


def _scale_collapse(before: Run, after: Run) -> Difference | None:
    """Overflows that go on where the first run has none are no matter of timing."""
    was, now = before.dynamic_scales(), after.dynamic_scales()
    lowest = min(was) / 2**_MOST_EXTRA_HALVINGS if was else 1
    counts = [sum(step.update is None for step in run.steps) for run in (before, after)]
    if not now or min(now) >= lowest or counts[1] - counts[0] <= _MOST_EXTRA_HALVINGS:
        return None
    found = next(skips(before, after), None)
    detail = (
        f"after the change the gradients keep overflowing: {counts[1]} steps are skipped, "
        f"not {counts[0]}, and the loss scale falls to {min(now):g}"
    )
    return found and Difference(found.step, found.rank, found.quantity, detail, line=found.line)


def _early_end(before: Run, after: Run) -> Difference | None:
    number, rank = len(after.steps) + 1, min(before.ranks)
    if after.status:
        detail = f"only the run after the change fails, with exit status {after.status}"
        return Difference(number, rank, "outcome", detail)
    if after.stalled and not before.stalled:
        detail = f"after the change, no step follows {len(after.stalled)} backward passes"
        return Difference(number, rank, "outcome", detail, line=after.stalled[-1].line)
    return None


def _numbered(run: Run) -> Iterator[tuple[int, int, Step]]:
    for rank, steps in run.ranks.items():
        for number, step in enumerate(steps, start=1):
            yield number, rank, step
