"""Run the rules over one project, and apply their fixes in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from codemods import fixing, limits
from codemods.analysis.project import Project
from codemods.history import Dated, History
from codemods.model import FALLBACK, MIGRATION, FileError, Finding, Options, Rule, blamed_on
from codemods.source import Source
from codemods.survey import Checked, Survey, is_silenced

# One fix can uncover or hold back another, so fixing repeats until nothing changes.
_MAX_ROUNDS = 50


@dataclass
class Result:
    fixed: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    remaining: list[Finding] = field(default_factory=list)
    errors: dict[Path, FileError] = field(default_factory=dict)
    #: For each changed file, its source before and after.
    changes: dict[Path, tuple[Source, Source]] = field(default_factory=dict)
    #: The changed files, in the sets that must be written together or not at all.
    groups: list[list[Path]] = field(default_factory=list)


class Pace(NamedTuple):
    """How to get through the files. It has no bearing on the result."""

    jobs: int = 1
    #: Called once for each target.
    advance: Callable[[], None] = lambda: None


def check(
    project: Project, rules: Sequence[Rule], options: Options, pace: Pace | None = None
) -> Result:
    with limits.room_to_recurse():
        checked = _check_all(Survey(project, rules, options), pace or Pace()).values()
    return Result(
        remaining=sorted({finding for file in checked for finding in file.findings}),
        errors={file.error.path: file.error for file in checked if file.error},
    )


def migrate(
    project: Project,
    rules: Sequence[Rule],
    options: Options,
    pace: Pace | None = None,
    *,
    as_written: bool = True,
) -> Result:
    """Lines in the result are those of the new text, or else of the text that it started from."""
    run = _Migration(Survey(project, rules, options))
    with limits.room_to_recurse():
        if any(rule.code == MIGRATION for rule in rules):
            run.replace_apex()
        restless = run.fix_the_rest(pace or Pace())
    result = run.result(as_written)
    cause = "was left as it is, because a bug in amp-migrate keeps its fixes from coming to an end"
    tied = (path for group in result.groups if not restless.isdisjoint(group) for path in group)
    withdraw(result, {path: FileError(path, cause) for path in tied}, project, rules, options)
    return result


def withdraw(
    result: Result,
    reasons: Mapping[Path, FileError],
    project: Project,
    rules: Sequence[Rule],
    options: Options,
) -> None:
    """Take back the changes to whole groups of files, and all that was said about them."""
    if not reasons:
        return
    for path in reasons:
        project.update(result.changes.pop(path)[0])
    undone = [finding for finding in result.fixed if finding.path in reasons]
    result.fixed = [finding for finding in result.fixed if finding.path not in reasons]
    void = _subjects_of_notes(undone) - _subjects_of_notes(result.fixed)
    result.notes = [note for note in result.notes if (note.path, note.code) not in void]
    result.groups = [group for group in result.groups if group[0] not in reasons]
    again = check(project.narrowed(reasons), rules, options).remaining
    result.remaining = sorted([*(f for f in result.remaining if f.path not in reasons), *again])
    result.errors.update(reasons)


def _subjects_of_notes(findings: Iterable[Finding]) -> set[tuple[Path, str]]:
    return {(note.path, note.code) for f in findings if f.fix for note in f.fix.notes}


def _check_all(survey: Survey, pace: Pace) -> dict[Path, Checked]:
    checked = {}
    for file in survey.run(sorted(survey.project.targets, key=str), pace.jobs):
        checked[file.path] = file
        pace.advance()
    return checked


class _Migration:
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
        from codemods import migration

        for _ in range(_MAX_ROUNDS):
            try:
                with blamed_on(self.project.root, MIGRATION):
                    planned = migration.plan(self.project, self.survey.options)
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
            for reported in rule.check(module, self.survey.options)
        )

    def fix_the_rest(self, pace: Pace) -> set[Path]:
        """Returns the files that were still changing when the rounds ran out."""
        self.checked = _check_all(self.survey, pace)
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
