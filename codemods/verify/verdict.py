"""Decides which runs to make, and what they show."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from codemods.verify import course, faults, gaps, notes
from codemods.verify.alignment import Difference, earliest
from codemods.verify.coverage import Coverage
from codemods.verify.gaps import Gap, Gaps
from codemods.verify.records import CannotRun, Run
from codemods.verify.runs import Variant
from codemods.verify.sandbox.view import Changes

Verdict = Literal["same", "different", "cannot tell"]

# The pinned runs start this far below the lowest scale that the free runs reached.
_SCALE_MARGIN = 4
_NO_HALF_KERNEL = re.compile("could not create a primitive descriptor")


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
    #: With "same", the largest gap, unless there is none.
    gap: Gap | None = None
    #: The changed files and blocks that never ran.
    missed: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Versions:
    before: Changes
    after: Changes
    #: Gives ``before`` with the fixes without which it cannot run on this PyTorch.
    repaired: Callable[[], Changes]
    #: Given the first run, whether going from fp32 to mixed precision is the point of the change.
    may_add_amp: Callable[[Run], bool]
    #: Given the two versions that ran and their runs, how much of the change those reached.
    coverage: Callable[[Changes, Run, Run], Coverage]
    #: Whether the user accepts O1 in place of O2 and O3.
    accepts_o1: bool = False
    #: Whether the change is meant for a GPU.
    is_for_cuda: bool = False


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
        self._old = Variant(
            "before", versions.before, as_o1=versions.accepts_o1, cpu=versions.is_for_cuda
        )
        self._adds_amp = False

    def find_difference(self) -> Difference | None:
        before = self._first_run()
        # The stand-in would cast for CUDA even in a script that never leaves the CPU.
        self._old = replace(self._old, cpu="emulated" in before.facts)
        longest = max(len(step.passes) for step in before.all_steps())
        new = replace(self._old, changes=self._versions.after, passes=4 * longest + 50)
        after = self._run(replace(new, label="after"))
        if not after.called_a_model:
            _require_steps(after, "after")
        if after.status and _NO_HALF_KERNEL.search(after.output):
            raise CannotRun(
                "The run 'after' needs a half-precision kernel that this CPU lacks.", after.output
            )
        self._adds_amp = before.dtypes() == {"float32"} and self._versions.may_add_amp(before)
        self.result.notes += notes.about_runs(before, after, self._adds_amp, self._old.as_o1)
        coverage = self._versions.coverage(self._old.changes, before, after)
        found = self._fault(before, after) or self._compare(before, after, new)
        if not found:
            self.result.missed = coverage.missed
            _require_evidence(before, after, coverage)
            self.result.notes += notes.about_agreement(before, after)
        return found

    def _run(self, variant: Variant) -> Run:
        self.result.runs[variant.label] = self._runner(variant)
        return self.result.runs[variant.label]

    def _first_run(self) -> Run:
        before = self._run(self._old)
        if before.status:
            before = self._repaired(before)
        if "forced" in before.facts and (before.status or faults.applied_overflow(before)):
            self._old = replace(self._old, overflow=False)
            before = self._run(self._old)
            if not before.status:
                self.result.notes.append(
                    "The code from before the change does not survive an overflow, so none was "
                    "forced."
                )
        _require_steps(before, "before")
        return before

    def _repaired(self, failed: Run) -> Run:
        if (repaired := self._versions.repaired()) == self._old.changes:
            return failed
        if repaired == self._versions.after:
            raise CannotRun(
                "The project fails as it is, and the change holds only fixes that do not "
                "concern mixed precision. So there is no earlier training to compare with.",
                failed.output,
            )
        files = sorted({name for name, _ in repaired.items() ^ self._old.changes.items()})
        self.result.notes.append(
            "The project fails as it is, so 'before' has the fixes that do not concern mixed "
            f"precision, in {', '.join(files)}. Those fixes are not compared."
        )
        self._old = replace(self._old, changes=repaired)
        return self._run(self._old)

    def _fault(self, before: Run, after: Run) -> Difference | None:
        if after.status:
            self.result.output = after.output
        return faults.first(before, after, self._adds_amp)

    def _compare(self, before: Run, after: Run, new: Variant) -> Difference | None:
        free, choice = Gaps(before, after), course.first(before, after)
        parting, overflow = free.parting(), course.overflowed_differently(before, after)
        if choice and choice != overflow and earliest(choice, parting) is choice:
            return choice
        if not (first := earliest(overflow, parting)):
            self.result.gap = free.largest()
            return None
        self.result.notes.append(notes.about_pinning(first, first is overflow))
        scales = [set(run.dynamic_scales()) for run in (before, after)]
        lowest = min((min(each) for each in scales if len(each) > 1), default=None)
        found = self._compare_pinned(new, lowest and lowest / _SCALE_MARGIN)
        if not found and choice and not overflow:
            raise CannotRun(
                f"At step {choice.step} the runs differ in the {choice.quantity}: {choice.detail}. "
                "With the weights pinned they do not, so rounding may have made the script choose "
                f"otherwise. Try --steps {choice.step - 1}."
            )
        return found

    def _compare_pinned(self, new: Variant, scale: float | None) -> Difference | None:
        """With the same weights at each step, rounding cannot compound."""
        old = replace(self._old, label="before, pinned", pin=True, scale=scale)
        before = self._run(old)
        _require_steps(before, old.label)
        after = self._run(replace(new, label="after, pinned", pin=True, scale=scale))
        if fault := self._fault(before, after):
            return fault
        pinned = Gaps(before, after)
        turn = pinned.turn()
        has_new_precision = self._adds_amp or "half weights" in before.facts ^ after.facts
        gap = pinned.beyond_rounding(is_turned=bool(turn), widen=has_new_precision)
        found = earliest(course.first(before, after), gap)
        if found or (turn and not has_new_precision):
            self._require_repeatable(old, before, found)
        if found:
            return found
        if turn and not has_new_precision:
            raise CannotRun(
                f"With the same weights, the runs' gradients are typically {turn:.0%} apart, "
                "though their norms and the losses agree. Either the runs draw other random "
                "numbers, or this model amplifies rounding. Try it from trained weights."
            )
        _require_training(before)
        self.result.gap = pinned.largest()
        if turn:
            self.result.notes.append(notes.about_turn(turn))
        return None

    def _require_repeatable(self, old: Variant, before: Run, found: Difference | None) -> None:
        repeat = self._run(replace(old, label="before, again"))
        _require_steps(repeat, "before, again")
        apart = earliest(course.first(before, repeat), Gaps(before, repeat).beyond_rounding())
        if apart and earliest(apart, found) is apart:
            raise CannotRun(_not_repeatable(before, repeat, apart))


def _require_evidence(before: Run, after: Run, coverage: Coverage) -> None:
    if not coverage.is_any:
        raise CannotRun(
            "Nothing that differs was run, so the code was compared with itself. Give a command "
            "that reaches the change, or with --before a revision from before it."
        )
    if before.dtypes() | after.dtypes() <= {"float32", "float64"}:
        raise CannotRun(
            "Neither run trained in mixed precision. If the script has an option for it, such as "
            "--fp16, add that to the command."
        )
    _require_training(before)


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
    changes = [step.update.changes.norm for step in run.all_steps() if step.update]
    if not all(map(math.isfinite, changes)):
        raise CannotRun("The weights become inf or NaN, both before and after the change.")
    if not any(changes):
        raise CannotRun(
            f"None of the {len(run.steps)} steps changed the weights, before or after the change. "
            "Try a larger --steps."
        )


def _not_repeatable(before: Run, repeat: Run, where: Difference) -> str:
    def differ(old: float | None, new: float | None) -> bool:
        return abs(gaps.relative(old or 0, new or 0, 0)) > 1e-6

    pairs = list(
        zip(before.ranks.get(where.rank, []), repeat.ranks.get(where.rank, []), strict=False)
    )
    updates = [(old.update, new.update) for old, new in pairs if old.update and new.update]
    if updates and any(map(differ, updates[0][0].weights, updates[0][1].weights)):
        cause = "They start from different weights. Look for a seed taken from the clock."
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
