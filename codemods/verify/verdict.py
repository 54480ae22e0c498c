"""Decides which runs to make, and what they show."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from codemods.verify import compare
from codemods.verify.compare import Difference
from codemods.verify.records import CannotRun, Run
from codemods.verify.runs import Variant
from codemods.verify.sandbox import Changes

Verdict = Literal["same", "different", "cannot tell"]

# Where rounding alone explains a gap this wide, agreement says nothing.
_WIDEST_GAP = 0.25
# O0 also differs from O2 in having no master weights, so a gap this wide is not taken for rounding.
_WIDEST_FLOAT32_GAP = 0.1
# The second start is this far below the lowest scale that the runs reached.
_SCALE_MARGIN = 4


@dataclass
class Result:
    verdict: Verdict = "cannot tell"
    difference: Difference | None = None
    #: Why there is no answer.
    reason: str | None = None
    #: The end of the output of a run that failed.
    output: str | None = None
    notes: list[str] = field(default_factory=list)
    runs: dict[str, Run] = field(default_factory=dict)


@dataclass(frozen=True)
class Versions:
    before: Changes
    after: Changes
    #: Gives ``before`` with the fixes without which it cannot run on this PyTorch.
    repaired: Callable[[], Changes]
    #: Given the first run, whether going from fp32 to mixed precision is the point of the change.
    may_add_amp: Callable[[Run], bool]


def verify(run: Callable[[Variant], Run], versions: Versions) -> Result:
    comparison = _Comparison(run, versions)
    try:
        comparison.result.difference = comparison.find_difference()
        comparison.result.verdict = "different" if comparison.result.difference else "same"
    except CannotRun as error:
        comparison.result.reason, comparison.result.output = str(error), error.output
    return comparison.result


class _Comparison:
    def __init__(self, run: Callable[[Variant], Run], versions: Versions) -> None:
        self.result = Result()
        self._runner = run
        self._versions = versions
        self._old = Variant("before", versions.before)
        self._new = Variant("after", versions.after)

    def find_difference(self) -> Difference | None:
        before = self._first_run()
        longest = max(len(step.passes) for step in before.all_steps())
        self._new = replace(self._new, passes=4 * longest + 50)
        after = self._run(self._new)
        if not after.called_a_model:
            _require_steps(after, "after")
        if after.imported_apex:
            self.result.notes.append(
                "After the change the project still imports apex, which the launcher supplied here."
            )
        # These show only with an overflow, so a lower scale would hide them.
        fault = compare.earliest(
            compare.applied_overflow(before, after), compare.scale_difference(before, after)
        )
        if not fault and not after.status and compare.overflowed_differently(before, after):
            before, after = self._run_at_a_lower_scale(before, after)
        dtype = self._dtype_difference(before, after)
        if dtype and dtype.step == 1:
            return dtype
        rounding = compare.epsilon(before, after)
        repeat = self._run(replace(self._old, label="before, again"))
        _require_steps(repeat, "before, again")
        unrepeatable = compare.earliest(
            compare.beyond_rounding(before, repeat, rounding),
            compare.skip_difference(before, repeat),
            compare.length_difference(before, repeat),
        )
        definite = compare.earliest(
            dtype, fault, compare.skip_difference(before, after), self._early_end(before, after)
        )
        gap = compare.beyond_rounding(before, after, rounding)
        if gap and all(gap.step < other.step for other in (definite, unrepeatable) if other):
            gap = self._beyond_amplified_rounding(before, after, repeat, rounding)
        found = compare.earliest(definite, gap)
        if unrepeatable and not (found and found.step < unrepeatable.step):
            raise CannotRun(_not_repeatable(before, repeat, unrepeatable, rounding))
        if not found:
            _require_training(before)
            self._note_dtypes(before, after)
        return found

    def _run(self, variant: Variant) -> Run:
        self.result.runs[variant.label] = self._runner(variant)
        return self.result.runs[variant.label]

    def _first_run(self) -> Run:
        before = self._run(self._old)
        if before.status and (repaired := self._versions.repaired()) != self._old.changes:
            if repaired == self._new.changes:
                raise CannotRun(
                    "The project fails as it is, and the change holds only fixes that do not "
                    "concern mixed precision. So there is no earlier training to compare with.",
                    before.output,
                )
            files = sorted({name for name, _ in repaired.items() ^ self._old.changes.items()})
            self.result.notes.append(
                "The project fails as it is, so 'before' has the fixes that do not concern mixed "
                f"precision, in {', '.join(files)}. Those fixes are not compared."
            )
            self._old = replace(self._old, changes=repaired)
            before = self._run(self._old)
        _require_steps(before, "before")
        return before

    def _run_at_a_lower_scale(self, before: Run, after: Run) -> tuple[Run, Run]:
        """Runs that skipped other batches have other weights, so start where neither overflows."""
        scale = min(before.scales() + after.scales()) / _SCALE_MARGIN
        self.result.notes.append(
            "The runs overflowed at different steps, so they are compared with a loss scale "
            f"that starts at {scale:g}."
        )
        self._old, self._new = (replace(each, scale=scale) for each in (self._old, self._new))
        if before.scales():
            before = self._run(self._old)
            _require_steps(before, "before")
        return before, self._run(self._new)

    def _dtype_difference(self, before: Run, after: Run) -> Difference | None:
        difference = compare.dtype_difference(before, after)
        if difference and before.dtypes() == {"float32"} and self._versions.may_add_amp(before):
            half = " and ".join(sorted(after.dtypes() - {"float32"}))
            self.result.notes.append(f"The change adds mixed precision, in {half}.")
            return None
        return difference

    def _early_end(self, before: Run, after: Run) -> Difference | None:
        number, rank = len(after.steps) + 1, min(before.ranks)
        if after.status:
            self.result.output = after.output
            detail = f"only the run after the change fails, with exit status {after.status}"
            return Difference(number, rank, "outcome", detail)
        if after.stalled and not before.stalled:
            detail = f"after the change, no step follows {len(after.stalled)} backward passes"
            return Difference(number, rank, "outcome", detail, line=after.stalled[-1].line)
        return compare.length_difference(before, after)

    def _beyond_amplified_rounding(
        self, before: Run, after: Run, repeat: Run, rounding: float
    ) -> Difference | None:
        """Training amplifies rounding. Measure how much, with weights that are off by that much."""
        perturbed = self._run(replace(self._old, label="before, perturbed", noise=rounding))
        _require_steps(perturbed, "before, perturbed")
        found = compare.beyond_rounding(before, after, rounding, [repeat, perturbed])
        wide = next((g.where for g in compare.gaps(before, after) if g.size > _WIDEST_GAP), None)
        if found and before.imported_apex and not (wide and wide.step <= found.step):
            # O2 also rounds sums and losses, and a small perturbation leaves that error as it is.
            skips = [index for index, step in enumerate(before.steps) if step.update is None]
            exact = self._run(
                replace(self._old, label="before, float32", float32=True, skips=skips)
            )
            exact = compare.until_gap(before, exact, _WIDEST_FLOAT32_GAP)
            if not compare.applied_other_passes(before, exact):
                found = compare.beyond_rounding(before, after, rounding, [repeat, perturbed, exact])
        if wide and not (found and found.step <= wide.step):
            advice = f" Try --steps {wide.step - 1}." if wide.step > 1 else ""
            raise CannotRun(
                f"The runs part at step {wide.step}, in the {wide.quantity}, but this training "
                f"amplifies rounding so much that rounding may be the cause.{advice}"
            )
        return found

    def _note_dtypes(self, before: Run, after: Run) -> None:
        if before.dtypes() == after.dtypes() == {"float32"}:
            self.result.notes.append(
                "Neither run trained in mixed precision, so that was not compared. If the script "
                "has an option for it, such as --fp16, add that to the command."
            )
        was, now = (
            {d for step in run.all_steps() for seen in step.evaluated.values() for d in seen}
            for run in (before, after)
        )
        if was and now and was != now:
            self.result.notes.append(
                f"Passes without gradients, such as evaluation, ran in {' and '.join(sorted(was))} "
                f"before and run in {' and '.join(sorted(now))} after."
            )


def _require_steps(run: Run, label: str) -> None:
    if run.status:
        raise CannotRun(f"The run '{label}' failed, with exit status {run.status}.", run.output)
    if run.stalled and not run.steps:
        raise CannotRun(
            f"The run '{label}' made {len(run.stalled)} backward passes, and no "
            "torch.optim.Optimizer took a step.",
            run.output,
        )
    if not run.steps:
        raise CannotRun(
            f"The run '{label}' ended with no optimizer step recorded. The command has to train "
            "on this machine, in the foreground, in a Python that is given PYTHONPATH.",
            run.output,
        )


def _require_training(run: Run) -> None:
    changes = [math.hypot(*step.update.changes) for step in run.all_steps() if step.update]
    if not all(map(math.isfinite, changes)):
        raise CannotRun("The weights become inf or NaN, both before and after the change.")
    if not any(changes):
        raise CannotRun(
            f"None of the {len(run.steps)} steps changed the weights, before or after the change. "
            "Try a larger --steps."
        )


def _not_repeatable(before: Run, repeat: Run, where: Difference, rounding: float) -> str:
    def differ(old: float | None, new: float | None) -> bool:
        return compare.relative(old or 0, new or 0, 0) > rounding / 1000

    pairs = list(
        zip(before.ranks.get(where.rank, []), repeat.ranks.get(where.rank, []), strict=False)
    )
    updates = [(old.update, new.update) for old, new in pairs if old.update and new.update]
    if updates and any(map(differ, updates[0][0].weights, updates[0][1].weights)):
        cause = (
            "They start from different weights. Look for a seed taken from the clock, or a "
            "checkpoint outside the project that one run left for the next."
        )
    elif any(differ(old.inputs, new.inputs) for old, new in pairs[: where.step]):
        cause = (
            "They are given different data. Look for a generator with no seed, such as "
            "numpy.random.default_rng(), or a seed taken from the clock."
        )
    else:
        cause = (
            "Look for a generator with no seed, or for kernels that are not deterministic: "
            "torch.use_deterministic_algorithms(True) finds those."
        )
    return (
        f"The command is not repeatable: two runs of the same code part at step {where.step}, "
        f"in the {where.quantity}. {cause}"
    )
