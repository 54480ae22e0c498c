"""Apply fixes in memory, round after round, until nothing changes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from codemods.engine import fixing, noqa, validation
from codemods.engine.checking import Checked, Checker, Progress, lacks_edits
from codemods.engine.history import Dated, History
from codemods.engine.outcome import Result
from codemods.files.notebook import file_of
from codemods.files.source import Source
from codemods.findings import FileError, Finding
from codemods.program.program import closure
from codemods.rules import is_note

# One fix can uncover or hold back another.
_MAX_ROUNDS = 50


class Rounds:
    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self._project = checker.project
        self._history = History(self._project)
        self._checked: dict[Path, Checked] = {}
        self._fixed: list[Dated] = []
        #: The notes and leftovers of the fixes that were made, and why others were not.
        self._said: list[Dated] = []
        #: What the rules for the whole program found and did not fix.
        self._unfixed: list[Dated] = []
        #: Each error with the number of rounds that came before it.
        self._errors: list[tuple[int, FileError]] = []

    def fix_program(self) -> None:
        """Make the fixes that span files."""
        for _ in range(_MAX_ROUNDS):
            checked = self._checker.program()
            self._errors += [(self._history.rounds, error) for error in checked.errors]
            dated = self._history.date(noqa.unsilenced(self._project, checked.findings))
            applied, declined = self._apply([entry.finding for entry in dated])
            settled = {*applied.fixed, *declined}
            self._unfixed = [entry for entry in dated if entry.finding not in settled]
            if not (applied.sources and applied.postponed):
                return

    def check_files(self, jobs: int, progress: Progress) -> None:
        self._checked = self._checker.files(self._project.targets, jobs, progress)

    def fix_files(self) -> set[Path]:
        """Make the other fixes. Gives the files that were still changing after the last round."""
        stale = {path for path, checked in self._checked.items() if lacks_edits(checked)}
        for _ in range(_MAX_ROUNDS):
            self._checked |= self._checker.files(stale)
            applied, _ = self._apply(self._findings(self._checked.values()))
            changed = {source.path for source in applied.sources}
            if not changed:
                return changed
            # What a changed file imports matters only if that has changed too, and needs tidying.
            imported = filter(self._project.original, closure(changed, self._project.imported_by))
            stale = {*closure(changed, self._project.importers_of), *imported}
            stale &= self._project.targets
            stale |= {path for path, checked in self._checked.items() if checked.findings}
        self._checked |= self._checker.files(stale)
        return changed

    def _findings(self, results: Iterable[Checked]) -> list[Finding]:
        found = {finding for checked in results for finding in checked.findings}
        return noqa.unsilenced(self._project, sorted(found))

    def _apply(self, findings: Sequence[Finding]) -> tuple[fixing.Round, set[Finding]]:
        """Also gives the findings whose fix gave way to a fallback that changes nothing."""
        project, history = self._project, self._history
        declined = set()
        applied = fixing.apply(project, findings, self._checker.options)
        while reasons := validation.fallbacks(project, self._checker.options, applied):
            findings = [_fall_back(f, reasons[f]) if f in reasons else f for f in findings]
            declined |= {f for f in findings if f in reasons and not f.edits}
            applied = fixing.apply(project, findings, self._checker.options)
        for finding, error in applied.failed.items():
            cause = f"the fix for {finding.code} was not made: {error.cause}"
            line = error.line or (finding.line if error.path == finding.path else None)
            self._errors.append((history.rounds, FileError(error.path, cause, line)))
        fixes = (finding.fix for finding in (*applied.fixed, *declined) if finding.fix)
        said = (finding for fix in fixes for finding in (*fix.notes, *fix.leftovers))
        self._said += history.date(noqa.unsilenced(project, said))
        self._fixed += history.date(applied.fixed)
        history.advance(applied.sources)
        return applied, declined

    def result(self, as_written: bool) -> Result:
        history = self._history
        goal = history.rounds if as_written else 0
        said = history.move([*self._said, *self._unfixed], goal)
        # What `check` would now say of the whole program, unless a better reason is known.
        program = self._checker._replace(options=self._checker.options._replace(fixing=False))
        explained = {(finding.path, finding.code) for finding in said}
        unexplained = [
            f for f in self._findings([program.program()]) if (f.path, f.code) not in explained
        ]
        latest = [*unexplained, *self._findings(self._checked.values())]
        found = sorted({*said, *history.move(history.date(latest), goal)})
        errors = [(history.rounds, e) for checked in self._checked.values() for e in checked.errors]
        changes = history.changes()
        fixes = [entry.finding.fix for entry in self._fixed if entry.finding.fix]
        for path, text in (item for fix in fixes for item in fix.new_files.items()):
            changes[path] = Source(path, "", exists=False), Source(path, text)
        groups = fixing.connected(
            [*({*f.edits, *f.new_files} for f in fixes), *({p, file_of(p)} for p in changes)]
        ).values()
        return Result(
            fixed=sorted(history.move(self._fixed, goal)),
            notes=[finding for finding in found if is_note(finding.code)],
            remaining=[finding for finding in found if not is_note(finding.code)],
            errors={e.path: history.move_error(e, n, goal) for n, e in (*self._errors, *errors)},
            changes=changes,
            groups=sorted(filter(None, (sorted(group & changes.keys()) for group in set(groups)))),
        )


def _fall_back(finding: Finding, reason: Finding) -> Finding:
    assert finding.fix is not None
    assert finding.fix.otherwise is not None
    fix = finding.fix.otherwise
    return replace(finding, fix=fix._replace(notes=[*fix.notes, reason]))
