"""Run the rules over one project, and apply their fixes in memory."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from codemods.engine.outcome import Result
from codemods.engine.survey import Pace, Survey
from codemods.files import limits
from codemods.findings import MIGRATION, FileError, Finding, Options
from codemods.program.project import Project
from codemods.rules import Rule


def check(
    project: Project, rules: Sequence[Rule], options: Options, pace: Pace | None = None
) -> Result:
    with limits.room_to_recurse():
        checked = Survey(project, rules, options).targets(pace or Pace()).values()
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
    from codemods.engine.rounds import Rounds

    run = Rounds(Survey(project, rules, options))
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
