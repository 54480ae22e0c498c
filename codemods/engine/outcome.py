"""What a run did and found, in the form that every report starts from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from codemods.files.source import Cell, Source
from codemods.findings import FileError, Finding

Mode: TypeAlias = Literal["check", "diff", "write"]


@dataclass
class Result:
    """What became of one project."""

    fixed: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    remaining: list[Finding] = field(default_factory=list)
    errors: dict[Path, FileError] = field(default_factory=dict)
    #: For each changed file, its source before and after.
    changes: dict[Path, tuple[Source, Source]] = field(default_factory=dict)
    #: The changed files, in the sets that must be written together or not at all.
    groups: list[list[Path]] = field(default_factory=list)


class Kind(IntEnum):
    NATIVE = auto()
    SHIM = auto()
    #: Why code went to the shim or stays on it.
    REASON = auto()
    FIXED = auto()
    NOTE = auto()
    #: A comment or a message that still speaks of apex.
    MENTION = auto()
    OPEN = auto()
    ERROR = auto()


FIXES = (Kind.NATIVE, Kind.SHIM, Kind.FIXED)


class Entry(NamedTuple):
    path: Path
    #: In a notebook, the line of its JSON at which the code of ``cell`` begins.
    line: int
    cell: Cell | None
    column: int
    #: Empty for an error.
    code: str
    message: str
    kind: Kind


class Change(NamedTuple):
    root: Path
    before: Source
    after: Source
    #: Why it changes, apart from the fixes that are listed under its own name.
    purposes: Sequence[str] = ()


class Outcome(NamedTuple):
    mode: Mode
    #: How many files were looked at.
    files: int
    entries: Sequence[Entry]
    changes: Sequence[Change]
    #: After a migration, the files that import ``amp_shim`` and ``apex``. Otherwise empty.
    importers: Mapping[str, Sequence[Path]]
    #: Folders that were left alone for that reason.
    copies_of_apex: Sequence[Path]

    def of_kind(self, *kinds: Kind) -> list[Entry]:
        return [entry for entry in self.entries if entry.kind in kinds]

    @property
    def exit_status(self) -> int:
        if self.of_kind(Kind.ERROR):
            return 2
        return 1 if self.of_kind(Kind.OPEN) or (self.mode == "diff" and self.changes) else 0
