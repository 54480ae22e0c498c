"""One run of the command: check or migrate each project, write the files, and say what happened."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from codemods.engine import discovery, line_length, passes
from codemods.engine.checking import Progress
from codemods.engine.outcome import Change, Entry, Kind, Mode, Outcome, Result
from codemods.engine.settings import Settings
from codemods.files import storage
from codemods.files.notebook import Notebook, Script, file_of
from codemods.files.source import Cell, Source
from codemods.findings import FALLBACK, MIGRATION, FileError, Finding, Message, Place, render
from codemods.migration.imports import catalogue, mentions
from codemods.migration.parts.plan import needs_apex
from codemods.program.imports import files_importing
from codemods.program.project import Project


class Run(NamedTuple):
    """The work on one project, all of it in memory."""

    project: Project
    settings: Settings
    result: Result


def analyse(
    found: discovery.Discovery,
    mode: Mode,
    jobs: int = 1,
    progress: Progress = lambda done: None,
) -> list[Run]:
    runs = []
    for project, settings in found.projects:
        rules, options = settings.rules, settings.options
        if mode == "check":
            result = passes.check(project, rules, options, jobs, progress)
        else:
            options = options._replace(line_length=line_length.of_project(project))
            as_written = mode == "write"
            result = passes.migrate(project, rules, options, jobs, progress, as_written=as_written)
        project.forget_modules()
        runs.append(Run(project, settings, result))
    return runs


def discover_stdin(
    data: bytes, name: Path | None, overrides: Mapping[str, Any]
) -> discovery.Discovery:
    """Code with a name is part of that file's project. Other code stands alone."""
    path = Path(os.path.abspath(name or "<stdin>"))
    found = discovery.discover([path], overrides)
    if name is None:
        found.projects[:] = [(Project(p.root, [path], lambda _: []), s) for p, s in found.projects]
    for project, _ in found.projects:
        project.update(storage.decode(path, data))
    return found


def write(run: Run) -> None:
    """Write each group of files. The result loses those that fail, and gains the reasons."""
    unwritten = {}
    for group in run.result.groups:
        try:
            storage.write_together(list(_file_changes(run, group).values()))
        except FileError as error:
            cause = f"was left as it is, because it must change together with {error.path.name}"
            for path in group:
                unwritten[path] = error if file_of(path) == error.path else FileError(path, cause)
    passes.withdraw(run.result, unwritten, run.project, run.settings.rules, run.settings.options)


def outcome(found: discovery.Discovery, runs: Sequence[Run], mode: Mode) -> Outcome:
    entries = {entry for run in runs for entry in _Entries(run, mode)}
    entries |= {
        Entry(error.path, 1, None, 1, "", error.cause, Kind.ERROR) for error in found.errors
    }
    purposes = _purposes(runs)
    changes = [
        Change(run.project.root, *change, purposes.get(change[0].path, ()))
        for run in runs
        for change in _file_changes(run, run.result.changes).values()
    ]
    is_migration = mode != "check" and any(entry.code.startswith("APEX") for entry in entries)
    return Outcome(
        mode,
        files=sum(len(set(map(file_of, run.project.targets))) for run in runs),
        entries=sorted(entries, key=lambda entry: entry._replace(cell=entry.cell or Cell(0, 0))),
        changes=sorted(changes, key=lambda change: change.before.path),
        importers=_importers(runs) if is_migration else {},
        copies_of_apex=sorted(found.copies_of_apex),
    )


def _importers(runs: Sequence[Run]) -> dict[str, list[Path]]:
    """Projects can share files, and only the one that has a file as its target sees its edits."""
    targets = {path for run in runs for path in run.project.targets}
    found: dict[str, set[Path]] = {"amp_shim": set(), "apex": set()}
    for project in (run.project for run in runs):
        naming = {p for word in ("apex", *catalogue.EXTENSIONS) for p in project.containing(word)}
        others = targets - project.targets
        found["amp_shim"].update(set(files_importing(project, "amp_shim")) - others)
        found["apex"].update(path for path in naming - others if needs_apex(project, path))
    return {package: sorted(set(map(file_of, paths))) for package, paths in found.items()}


def _purposes(runs: Sequence[Run]) -> dict[Path, list[str]]:
    """Why each file is changed by the fixes that are reported under another file."""
    found: dict[Path, dict[str, None]] = defaultdict(dict)
    for finding in (finding for run in runs for finding in run.result.fixed):
        assert finding.fix is not None
        for path in {*finding.edits, *finding.fix.new_files} - {finding.path}:
            found[file_of(path)][finding.fix.purposes.get(path, finding.fix.summary)] = None
    return {path: list(reasons) for path, reasons in found.items()}


def _file_changes(run: Run, paths: Iterable[Path]) -> dict[Path, tuple[Source, Source]]:
    """The changes to some paths, with those to a notebook's scripts as changes to the notebook."""
    changes: dict[Path, tuple[Source, Source]] = {}
    for path in sorted(paths):  # A notebook comes before its scripts.
        before, after = run.result.changes[path]
        if isinstance(after, Script):
            path = file_of(path)
            before, notebook = changes.get(path) or (run.project.source(path),) * 2
            assert isinstance(notebook, Notebook)
            after = notebook.with_script(after)
        changes[path] = before, after
    return changes


class _Entries:
    """A project's result, at the places that the user sees."""

    def __init__(self, run: Run, mode: Mode) -> None:
        self._run = run
        changes = run.result.changes | _file_changes(run, run.result.changes)
        #: The text that the lines of the result refer to.
        self._sources = {path: pair[mode == "write"] for path, pair in changes.items()}

    def __iter__(self) -> Iterator[Entry]:
        result = self._run.result
        for finding in result.fixed:
            assert finding.fix is not None
            yield self._entry(finding, _kind_of_fix(finding), finding.fix.summary)
        for note in result.notes:
            if not self._run.settings.ignores(note.code):
                yield self._entry(note, _kind_of_note(note), note.parts)
        for finding in result.remaining:
            yield self._entry(finding, Kind.OPEN, finding.parts)
        for error in result.errors.values():
            yield self._entry(
                Finding(error.path, error.line or 1, 1, "", ""), Kind.ERROR, error.cause
            )

    def _entry(self, finding: Finding, kind: Kind, parts: Message) -> Entry:
        message = render(parts, finding.path, self._line_in_message)
        path, line, column = file_of(finding.path), finding.line, finding.column
        notebook, cell = self._source(path), self._cell(Place(finding.path, line))
        if cell and isinstance(notebook, Notebook):
            if path == finding.path and (command := notebook.command(line)):
                column = 1  # Columns in the Python that stands for a command mean nothing.
                message += f" (in `{command.split()[0]}`)" * (kind is Kind.REASON)
            line = notebook.line_in_json(cell.number)
        return Entry(path, line, cell, column, finding.code, message, kind)

    def _line_in_message(self, place: Place) -> str:
        cell = self._cell(place)
        return f"{cell.line} of cell {cell.number}" if cell else str(place.line)

    def _cell(self, place: Place) -> Cell | None:
        source = self._source(place.path)
        return source.cell(place.line) if source else None

    def _source(self, path: Path) -> Source | None:
        return self._sources.get(path) or next(self._run.project.readable([path]), None)


def _kind_of_note(note: Finding) -> Kind:
    if note.code == FALLBACK:
        return Kind.REASON
    return Kind.MENTION if note.message == mentions.TEXT else Kind.NOTE


def _kind_of_fix(finding: Finding) -> Kind:
    assert finding.fix is not None
    if finding.code != MIGRATION:
        return Kind.FIXED
    fell_back = any(note.code == FALLBACK for note in finding.fix.notes)
    return Kind.SHIM if fell_back else Kind.NATIVE
