"""The values that pass between rules, the engine and the reports."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from codemods.analysis.module import Module
    from codemods.edits import Edit


@dataclass(frozen=True)
class Options:
    """What the user asked for, as far as rules need to know."""

    device_type: str = "cuda"
    to: Literal["native", "shim"] = "native"
    #: The oldest torch that rewritten code must run on. None means a current one.
    target_torch: tuple[int, int] | None = None

    def supports(self, major: int, minor: int) -> bool:
        return self.target_torch is None or self.target_torch >= (major, minor)


@dataclass(frozen=True)
class Fix:
    """Edits that apply together or not at all."""

    #: What was done, for the summary.
    summary: str
    edits: Mapping[Path, Sequence[Edit]]
    #: What the user should know once the edits are made.
    notes: Sequence[Finding] = ()


@dataclass(frozen=True, order=True)
class Finding:
    """A fault at a place. ``line`` and ``column`` count from 1, the column in characters."""

    path: Path
    line: int
    column: int
    code: str
    message: str
    fix: Fix | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Rule:
    code: str
    name: str
    #: The user's page, in Markdown. Its first line is the summary.
    doc: str
    #: Regular expressions that must all match a file's text for the rule to run on it.
    triggers: Sequence[str] = ()
    #: None for a code that only appears among the notes of another rule's fix.
    check: Callable[[Module, Options], Iterable[Finding]] | None = None


class FileError(Exception):
    """A file cannot be read, parsed, rewritten or written."""

    def __init__(self, path: Path, cause: str, line: int | None = None) -> None:
        super().__init__(path, cause, line)
        self.path, self.cause, self.line = path, cause, line
