"""One run of the command: find the projects, check or migrate them, and write the files."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from codemods.engine import discovery, line_length
from codemods.engine import passes as engine
from codemods.engine.outcome import Change, Entry, Kind, Mode, Outcome, Result
from codemods.engine.settings import Settings
from codemods.files import storage
from codemods.files.source import Cell, Source
from codemods.findings import FALLBACK, MIGRATION, FileError, Finding, Message, Place, render
from codemods.program.project import Project


class _Run(NamedTuple):
    project: Project
    settings: Settings
    result: Result


def run(
    found: discovery.Discovery,
    mode: Mode,
    jobs: int = 1,
    progress: Callable[[], None] = lambda: None,
) -> Outcome:
    """Nothing is written before all is worked out, and then Ctrl-C waits for the last file."""
    runs: list[_Run] = []
    for project, settings in found.projects:
        if runs:  # Freeing trees takes time, so those of the last project stay.
            runs[-1].project.forget_modules()
        runs.append(_analyse(project, settings, mode, jobs, progress))
    if mode == "write":
        with storage.signals_held():
            failures = [_write(one.result) for one in runs]
        for one, unwritten in zip(runs, failures, strict=True):
            engine.withdraw(
                one.result, unwritten, one.project, one.settings.rules, one.settings.options
            )
    return _outcome(runs, mode, found.errors)


def run_on_stdin(
    data: bytes, name: Path | None, overrides: Mapping[str, Any], mode: Mode
) -> Outcome:
    """Writes no file. Code with a name is part of that file's project; other code stands alone."""
    path = Path(os.path.abspath(name or "<stdin>"))
    runs = []
    for found, settings in discovery.discover([path], overrides).projects:
        project = found if name else Project(found.root, [path], lambda root: [])
        project.update(storage.decode(path, data))
        runs.append(_analyse(project, settings, mode))
    return _outcome(runs, mode, [])


def _outcome(runs: Sequence[_Run], mode: Mode, errors: Sequence[FileError]) -> Outcome:
    entries = [entry for one in runs for entry in _entries(one, mode)]
    entries += [Entry(error.path, 1, 1, "", error.cause, Kind.ERROR) for error in errors]
    changes = [Change(r.project.root, *pair) for r in runs for pair in r.result.changes.values()]
    files = sum(len(one.project.targets) for one in runs)
    return Outcome(mode, files, sorted(set(entries)), changes)


def _analyse(
    project: Project,
    settings: Settings,
    mode: Mode,
    jobs: int = 1,
    progress: Callable[[], None] = lambda: None,
) -> _Run:
    rules, options = settings.rules, settings.options
    if mode == "check":
        result = engine.check(project, rules, options, jobs, progress)
    else:
        options = options._replace(line_length=line_length.of_project(project))
        result = engine.migrate(project, rules, options, jobs, progress, as_written=mode == "write")
    return _Run(project, settings, result)


def _write(result: Result) -> dict[Path, FileError]:
    """Write each group, and say why for every file that stays as it was."""
    unwritten = {}
    for group in result.groups:
        try:
            storage.write_together([result.changes[path] for path in group])
        except FileError as error:
            cause = f"was left as it is, because it must change together with {error.path.name}"
            unwritten.update({path: FileError(path, cause) for path in group})
            unwritten[error.path] = error
    return unwritten


def _entries(run: _Run, mode: Mode) -> Iterator[Entry]:
    result = run.result

    def cell(path: Path, line: int) -> Cell | None:
        source = _source(run, path, mode) if path.suffix == ".ipynb" else None
        return source.cell(line) if source else None

    def in_cell(place: Place) -> str:
        found = cell(*place)
        return f"{found.line} of cell {found.number}" if found else str(place.line)

    def entry(finding: Finding, kind: Kind, parts: Message) -> Entry:
        path, line = finding.path, finding.line
        message = render(parts, path, in_cell)
        return Entry(path, line, finding.column, finding.code, message, kind, cell(path, line))

    for finding in result.fixed:
        assert finding.fix is not None
        yield entry(finding, _kind_of_fix(finding), finding.fix.summary)
    for note in result.notes:
        if not run.settings.ignores(note.code):
            yield entry(note, Kind.REASON if note.code == FALLBACK else Kind.NOTE, note.parts)
    for finding in result.remaining:
        yield entry(finding, Kind.OPEN, finding.parts)
    for error in result.errors.values():
        yield entry(Finding(error.path, error.line or 1, 1, "", ""), Kind.ERROR, error.cause)


def _source(run: _Run, path: Path, mode: Mode) -> Source | None:
    """The text that the lines of the report refer to."""
    if path in run.result.changes:
        before, after = run.result.changes[path]
        return after if mode == "write" else before
    try:
        return run.project.source(path)
    except FileError:
        return None


def _kind_of_fix(finding: Finding) -> Kind:
    assert finding.fix is not None
    if finding.code != MIGRATION:
        return Kind.FIXED
    fell_back = any(note.code == FALLBACK for note in finding.fix.notes)
    return Kind.SHIM if fell_back else Kind.NATIVE
