"""The values that pass between rules, the engine and the reports."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from codemods.edits import Edit

#: The code of apex's amp, whose fix is planned for a whole project at once.
MIGRATION = "APEX001"
#: The code of the reason why code goes to the shim or stays on it.
FALLBACK = "APEX002"


class Options(NamedTuple):
    """What the user asked for, as far as rules need to know."""

    device_type: str = "cuda"
    to: Literal["native", "shim"] = "native"
    #: The oldest torch that rewritten code must run on. None means a current one.
    target_torch: tuple[int, int] | None = None

    def supports(self, major: int, minor: int) -> bool:
        return self.target_torch is None or self.target_torch >= (major, minor)


class Fix(NamedTuple):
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


class FileError(Exception):
    """A file cannot be read, parsed, rewritten or written."""

    def __init__(self, path: Path, cause: str, line: int | None = None) -> None:
        super().__init__(path, cause, line)
        self.path, self.cause, self.line = path, cause, line

    def __str__(self) -> str:
        return f"{self.path}:{self.line or 1}: {self.cause}"


@contextmanager
def blamed_on(path: Path, activity: str) -> Iterator[None]:
    """Turn a fault of our own into an error of one file, so that the others go on."""
    try:
        yield
    except FileError:
        raise
    except RecursionError as error:
        raise FileError(path, f"is nested too deeply for {activity}") from error
    except Exception as error:
        import traceback

        frames = traceback.extract_tb(error.__traceback__)[-3:]
        trail = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
        cause = f"a bug in amp-migrate stopped {activity}: {error!r} at {trail}"
        raise FileError(path, cause) from error
