"""Run the rules over one project, and apply their fixes in memory."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from codemods.engine import noqa
from codemods.engine.checking import Checker, Progress
from codemods.engine.outcome import Result
from codemods.engine.rounds import Rounds
from codemods.files import limits
from codemods.findings import FileError, Finding, Options
from codemods.program.project import Project
from codemods.rules import Rule, is_note


def check(
    project: Project,
    rules: Sequence[Rule],
    options: Options,
    jobs: int = 1,
    progress: Progress = lambda done: None,
) -> Result:
    checker = Checker(project, rules, options._replace(fixing=False))
    with limits.room_for_trees():
        results = [*checker.files(project.targets, jobs, progress).values(), checker.program()]
    found = {f for checked in results for f in checked.findings if not is_note(f.code)}
    return Result(
        remaining=noqa.unsilenced(project, sorted(found)),
        errors={error.path: error for checked in results for error in checked.errors},
    )


def migrate(
    project: Project,
    rules: Sequence[Rule],
    options: Options,
    jobs: int = 1,
    progress: Progress = lambda done: None,
    *,
    as_written: bool = True,
) -> Result:
    """Lines in the result are those of the new text, or else of the text that it started from."""
    rounds = Rounds(Checker(project, rules, options))
    with limits.room_for_trees():
        with _heartbeat(progress):
            rounds.fix_program()
        rounds.check_files(jobs, progress)
        with _heartbeat(progress):
            still_changing = rounds.fix_files()
            result = rounds.result(as_written)
    cause = "was left as it is, because a bug in amp-migrate keeps its fixes from coming to an end"
    tied = (path for group in result.groups if still_changing & set(group) for path in group)
    withdraw(result, {path: FileError(path, cause) for path in tied}, project, rules, options)
    return result


@contextmanager
def _heartbeat(progress: Progress) -> Iterator[None]:
    """Show life during work that has no count. No process may be forked meanwhile."""
    is_over = threading.Event()

    def beat() -> None:
        with suppress(OSError):  # The terminal was closed.
            while not is_over.wait(0.5):
                progress(0)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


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
    restored = [old for path in reasons if (old := result.changes.pop(path)[0]).exists]
    for source in restored:
        project.update(source)
    undone = [finding for finding in result.fixed if finding.path in reasons]
    result.fixed = [finding for finding in result.fixed if finding.path not in reasons]
    void = _subjects_of_notes(undone) - _subjects_of_notes(result.fixed)
    result.notes = [note for note in result.notes if (note.path, note.code) not in void]
    result.groups = [group for group in result.groups if group[0] not in reasons]
    again = check(project.narrowed(source.path for source in restored), rules, options).remaining
    result.remaining = sorted([*(f for f in result.remaining if f.path not in reasons), *again])
    result.errors.update(reasons)


def _subjects_of_notes(findings: Iterable[Finding]) -> set[tuple[Path, str]]:
    return {(note.path, note.code) for f in findings if f.fix for note in f.fix.notes}
