"""A result as text and as JSON."""

from __future__ import annotations

import dataclasses
import json
import math
import statistics
import textwrap
from collections.abc import Iterator
from typing import Any

from codemods.verify.records import Run, Step
from codemods.verify.verdict import Result

_WIDTH, _MOST_MISSED = 100, 20


def as_text(result: Result) -> Iterator[str]:
    yield from _headline(result)
    runs = [result.runs.get(label) for label in ("before", "after")]
    columns = [_column(run) for run in runs if run and run.steps]
    if len(columns) == len(runs):
        yield ""
        yield f"{'':16}{'before':>18}{'after':>18}"
        for row in columns[0]:
            yield f"  {row:14}{columns[0][row]:>18}{columns[1][row]:>18}"
    if result.missed:
        yield ""
        yield "These changes never ran:"
        yield from (f"  {place}" for place in result.missed[:_MOST_MISSED])
        if len(result.missed) > _MOST_MISSED:
            yield f"  and {len(result.missed) - _MOST_MISSED} more, which --format json lists"
    for note in result.notes:
        yield ""
        yield from _wrapped(f"Note: {note}")
    if result.output:
        yield ""
        yield "The end of the command's output:"
        yield from (f"  {line}" for line in result.output.splitlines())


def _headline(result: Result) -> Iterator[str]:
    if result.reason:
        first, *rest = result.reason.splitlines()
        yield from _wrapped(f"Cannot tell. {first}")
        yield from (f"  {line}" for line in rest)
        return
    before = result.runs["before"]
    several = len(before.ranks) > 1
    if found := result.difference:
        rank = f" of rank {found.rank}" if several else ""
        yield f"Different. The runs part at step {found.step}{rank}, in the {found.quantity}:"
        yield f"  {found.detail}"
        if found.module:
            yield f"  in {found.module}"
        if found.line:
            yield f"  at {found.line}"
        return
    steps = "1 step" if len(before.steps) == 1 else f"{len(before.steps)} steps"
    ranks = f" on each of {len(before.ranks)} ranks" if several else ""
    last = result.runs.get("after, pinned", result.runs["after"])
    is_forced = any(each.follows_overflow and each.is_dynamic for each in last.passes())
    extent = f"Over {steps}{ranks}{', with a forced overflow' * is_forced},"
    if result.gap is None:
        yield from _wrapped(f"Same. {extent} the runs agree exactly.")
        return
    where = result.gap.where
    size = f"{100 * result.gap.size:.2g}%" if result.gap.size >= 1e-4 else "under 0.01%"
    what = f"{where.quantity} of {where.module}" if where.module else where.quantity
    yield from _wrapped(
        f"Same. {extent} the largest gap is {size}, in the {what} at step {where.step}."
    )


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, break_on_hyphens=False, break_long_words=False)


def _column(run: Run) -> dict[str, str]:
    losses = [each.loss for step in run.steps for each in step.passes]
    scales = run.scales()
    return {
        "last loss": f"{losses[-1]:.5g}" if losses else "none",
        "skipped steps": str(sum(step.update is None for step in run.steps)),
        "loss scale": f"{scales[-1]:g}" if scales else "none",
        "dtype": "+".join(sorted(run.dtypes())) or "unknown",
    }


def _peak_memory(run: Run) -> int | None:
    peaks = [step.memory or 0 for step in run.all_steps()]
    return max(peaks) if all(peaks) else None


def _seconds_per_step(run: Run) -> float:
    """The first step is left out, since it also warms up."""
    return statistics.median(step.seconds for step in run.steps[1:] or run.steps)


def as_json(result: Result) -> str:
    gap = result.gap if result.verdict == "same" else None
    document = {
        "version": 1,
        "verdict": result.verdict,
        "difference": result.difference and dataclasses.asdict(result.difference),
        "largest_gap": gap and {"size": gap.size, **dataclasses.asdict(gap.where)},
        "never_ran": result.missed,
        "reason": result.reason,
        "notes": result.notes,
        "output": result.output,
        "runs": {label: _run_fields(run) for label, run in result.runs.items() if run.steps},
    }
    return json.dumps(document, indent=2, allow_nan=False)


def _run_fields(run: Run) -> dict[str, Any]:
    return {
        "peak_memory_bytes": _peak_memory(run),
        "seconds_per_step": _seconds_per_step(run),
        "steps": [
            {"rank": rank, "step": number, **_step_fields(step)}
            for rank, steps in sorted(run.ranks.items())
            for number, step in enumerate(steps, start=1)
        ],
    }


def _step_fields(step: Step) -> dict[str, Any]:
    return {
        "losses": [_finite(each.loss) for each in step.passes],
        "loss_scales": [each.scale for each in step.passes],
        "skipped": step.update is None,
        "forced_overflow": any(each.forced for each in step.passes),
        "gradient_norm": step.update and _finite(step.update.gradients.norm),
        "update_norm": step.update and _finite(step.update.changes.norm),
        "dtypes": {module: sorted(seen) for module, seen in sorted(step.trained.items())},
    }


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
