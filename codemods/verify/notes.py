"""What a reader must know, beside the verdict, about what was compared."""

from __future__ import annotations

from collections.abc import Iterator

from codemods.verify import faults
from codemods.verify.alignment import Difference
from codemods.verify.records import Run


def about_runs(before: Run, after: Run, adds_amp: bool, as_o1: bool) -> Iterator[str]:
    if "emulated" in before.facts | after.facts:
        yield (
            "There is no GPU here, so CUDA code ran on the CPU with CUDA's casts, as under "
            "`amp-shim --cpu`. That leaves untested the GPU's own kernels, its memory, and a "
            "tensor or a scaler on the wrong device."
        )
    elif "other device" in after.facts and after.dtypes() == {"float32"}:
        yield (
            "The command trains on one type of device and autocast names another, so it casts "
            "nothing. For a script that trains on the CPU, migrate with --device-type cpu."
        )
    if "apex" in after.facts:
        yield "After the change the project still imports apex, which the launcher supplied here."
    if adds_amp and (half := sorted(after.dtypes() - {"float32"})):
        yield f"The change adds mixed precision, in {' and '.join(half)}."
    if "half weights" in before.facts and as_o1:
        yield (
            "The code asks for O2 or O3, and ran at O1 because of --opt-level O1. So the rewrite "
            "was compared, and the change of level was not."
        )
    elif "half weights" in before.facts - after.facts:
        yield (
            "Before the change the weights are in half precision, at O2 or O3, and after it they "
            "are not. To accept that and compare only the rest, add --opt-level O1."
        )


def about_pinning(first: Difference, is_overflow: bool) -> str:
    if is_overflow:
        cause = f"The runs overflowed at different steps, from step {first.step}"
    else:
        cause = f"Left to themselves, the runs drift apart from step {first.step}"
    return f"{cause}, so they were compared with the weights pinned near their start."


def about_turn(turn: float) -> str:
    return (
        f"Even so the gradients are typically {turn:.0%} apart, as rounding makes them in a deep "
        "network with random weights. So their direction was not compared, and the other bounds "
        "were tripled. A check from trained weights is sharper."
    )


def about_agreement(before: Run, after: Run) -> Iterator[str]:
    forced = {each.site for each in after.passes() if each.forced}
    followed = {each.site for each in after.passes() if each.follows_overflow}
    if "float16" in after.dtypes() and not (forced and forced <= followed):
        yield "No forced overflow could be followed to the end, so overflows are not covered."
    # CUDA's autocast leaves the log_softmax inside each cross entropy in float16.
    narrowed = {
        d.detail: d.line for name, d in faults.narrowed(before, after) if name != "log_softmax"
    }
    if narrowed and before.dtypes() != {"float32"}:
        places = "; ".join(f"{detail}, at {line}" for detail, line in narrowed.items())
        yield f"Near the loss, {places}."
    was, now = (
        {d for step in run.all_steps() for seen in step.evaluated.values() for d in seen}
        for run in (before, after)
    )
    if was and now and was != now:
        yield (
            f"Passes without gradients, such as evaluation, ran in {' and '.join(sorted(was))} "
            f"before and run in {' and '.join(sorted(now))} after."
        )
