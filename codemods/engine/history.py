"""The versions that a project's files go through, so that a place can be told in any of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from codemods.files.diff import LineMap
from codemods.files.source import Source
from codemods.findings import FileError, Finding, Place, join
from codemods.program.project import Project


class Dated(NamedTuple):
    """A finding whose lines are those of the text after so many rounds of fixes."""

    rounds: int
    finding: Finding


class History:
    def __init__(self, project: Project) -> None:
        self.rounds = 0
        self._project = project
        self._versions: dict[Path, list[tuple[int, Source]]] = {}
        self._maps: dict[tuple[Path, int, int], LineMap | None] = {}

    def advance(self, sources: Sequence[Source]) -> None:
        """End a round, and let the project see the new text."""
        self.rounds += 1
        for source in sources:
            first = [(0, self._project.source(source.path))]
            self._versions.setdefault(source.path, first).append((self.rounds, source))
            self._project.update(source)

    def changes(self) -> dict[Path, tuple[Source, Source]]:
        ends = {path: (v[0][1], v[-1][1]) for path, v in sorted(self._versions.items())}
        return {path: (old, new) for path, (old, new) in ends.items() if old.text != new.text}

    def date(self, findings: Iterable[Finding]) -> list[Dated]:
        return [Dated(self.rounds, finding) for finding in findings]

    def move(self, entries: Iterable[Dated], goal: int) -> list[Finding]:
        """The findings, with the lines of the text after ``goal`` rounds."""
        return [self._move(finding, rounds, goal) for rounds, finding in entries]

    def move_error(self, error: FileError, rounds: int, goal: int) -> FileError:
        lines = self._map(error.path, rounds, goal)
        if lines is None or error.line is None:
            return error
        return FileError(error.path, error.cause, lines.line(error.line))

    def _move(self, finding: Finding, rounds: int, goal: int) -> Finding:
        def moved(place: Place) -> Place:
            lines = self._map(place.path, rounds, goal)
            return place._replace(line=lines.line(place.line)) if lines else place

        parts = tuple(
            part if isinstance(part, str) else moved(part) for part in join(finding.parts)
        )
        line, column = finding.line, finding.column
        if lines := self._map(finding.path, rounds, goal):
            line, column = lines.place(line, column)
        return replace(finding, line=line, column=column, parts=parts)

    def _map(self, path: Path, rounds: int, goal: int) -> LineMap | None:
        """None if the file is the same at both times."""
        if path not in self._versions:
            return None
        if (path, rounds, goal) not in self._maps:
            old, new = (self._source(path, time) for time in (rounds, goal))
            self._maps[path, rounds, goal] = None if old is new else LineMap(old, new)
        return self._maps[path, rounds, goal]

    def _source(self, path: Path, rounds: int) -> Source:
        return next(source for time, source in reversed(self._versions[path]) if time <= rounds)
