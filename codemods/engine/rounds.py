"""Apply fixes in memory, round after round, until nothing changes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from codemods.engine import fixing
from codemods.engine.history import Dated, History
from codemods.engine.outcome import Result
from codemods.engine.survey import Checked, Pace, Survey, is_silenced
from codemods.findings import FALLBACK, MIGRATION, FileError, Finding, blamed_on
from codemods.program.program import Program

# One fix can uncover or hold back another.
_MAX_ROUNDS = 50


class Rounds:
    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self.project = survey.project
        self.history = History(self.project)
        self.checked: dict[Path, Checked] = {}
        self.fixed: list[Dated] = []
        self.notes: list[Dated] = []
        #: What the plan for apex left as it was.
        self.unplanned: list[Dated] = []
        #: Each error with the number of rounds that came before it.
        self.errors: list[tuple[int, FileError]] = []

    def replace_apex(self) -> None:
        from codemods.migration.plan import plan

        for _ in range(_MAX_ROUNDS):
            try:
                with blamed_on(self.project.root, MIGRATION):
                    planned = plan(self.project, self.survey.options)
                    findings = [finding for finding in planned if not self._is_declined(finding)]
            except FileError as error:
                self.errors.append((self.history.rounds, error))
                return
            dated = self.history.date(findings)
            applied = self._apply(findings)
            fixed = set(applied.fixed)
            self.unplanned = [entry for entry in dated if entry.finding not in fixed]
            if not (applied.sources and applied.postponed):
                return

    def _is_declined(self, finding: Finding) -> bool:
        """A noqa also counts on the line that ``check`` reports, in any file of the group."""
        if is_silenced(self.project, finding):
            return True
        return finding.code == MIGRATION and any(
            is_silenced(self.project, reported)
            for rule in self.survey.rules
            if rule.code == MIGRATION and rule.check
            for path in {finding.path, *fixing.edits_of(finding)}
            if (module := self.project.try_module(path))
            for reported in rule.check(module, Program(self.project, [path]), self.survey.options)
        )

    def fix_the_rest(self, pace: Pace) -> set[Path]:
        """Returns the files that were still changing when the rounds ran out."""
        self.checked = self.survey.targets(pace)
        self._recheck(
            p for p, file in self.checked.items() if any(map(_lacks_edits, file.findings))
        )
        for _ in range(_MAX_ROUNDS):
            changed = {source.path for source in self._apply(self._open_findings()).sources}
            if not changed:
                break
            self._recheck(
                path
                for path, file in self.checked.items()
                if file.findings or not changed.isdisjoint({path, *file.reads})
            )
        return changed

    def _recheck(self, paths: Iterable[Path]) -> None:
        self.checked.update({path: self.survey.file(path) for path in list(paths)})

    def _open_findings(self) -> list[Finding]:
        return sorted({finding for file in self.checked.values() for finding in file.findings})

    def _apply(self, findings: Sequence[Finding]) -> fixing.Round:
        applied = fixing.apply(self.project, findings)
        for finding, error in applied.failed.items():
            cause = f"the fix for {finding.code} was not made: {error.cause}"
            line = error.line or (finding.line if error.path == finding.path else None)
            self.errors.append((self.history.rounds, FileError(error.path, cause, line)))
        notes = (note for finding in applied.fixed if finding.fix for note in finding.fix.notes)
        self.notes += self.history.date(n for n in notes if not is_silenced(self.project, n))
        self.fixed += self.history.date(applied.fixed)
        self.history.advance(applied.sources)
        return applied

    def result(self, as_written: bool) -> Result:
        history = self.history
        goal = history.rounds if as_written else 0
        unplanned = history.move(self.unplanned, goal)
        reasons = [finding for finding in unplanned if finding.code == FALLBACK]
        stuck = [finding for finding in unplanned if finding.code != FALLBACK]
        explained = {(finding.path, finding.code) for finding in stuck}
        found = (f for f in self._open_findings() if (f.path, f.code) not in explained)
        errors = [(history.rounds, file.error) for file in self.checked.values() if file.error]
        changes = history.changes()
        groups = fixing.connected(fixing.edits_of(entry.finding) for entry in self.fixed).values()
        return Result(
            fixed=sorted(history.move(self.fixed, goal)),
            notes=sorted({*history.move(self.notes, goal), *reasons}),
            remaining=sorted({*stuck, *history.move(history.date(found), goal)}),
            errors={e.path: history.move_error(e, n, goal) for n, e in (*self.errors, *errors)},
            changes=changes,
            groups=sorted(filter(None, (sorted(group & changes.keys()) for group in set(groups)))),
        )


def _lacks_edits(finding: Finding) -> bool:
    """Whether it came from a worker, and must be found again here to be fixed."""
    return finding.fix is not None and not finding.fix.edits
