"""The values that pass between rules, the engine and the reports."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from codemods.edits import Edit

#: The code of apex's amp.
MIGRATION = "APEX001"
#: The code of the reason why code goes to the shim or stays on it.
FALLBACK = "APEX002"


class Options(NamedTuple):
    """What the user asked for, as far as rules need to know."""

    device_type: str = "cuda"
    to: Literal["native", "shim"] = "native"
    #: The oldest torch that rewritten code must run on. None means a current one.
    target_torch: tuple[int, int] | None = None
    #: Whether to give mixed precision to training loops that have none, and in which type.
    add_amp: bool = False
    dtype: Literal["float16", "bfloat16"] = "float16"
    #: The level that the user has chosen for code that may run at O2 or O3.
    opt_level: Literal["O1"] | None = None
    #: False where only the given text comes back, as with standard input.
    may_add_files: bool = True
    #: The project's own limit, at which new lines are folded. None means no limit.
    line_length: int | None = None
    #: False when findings are only reported, so that a rule may leave out its fixes.
    fixing: bool = True

    def supports(self, major: int, minor: int) -> bool:
        return self.target_torch is None or self.target_torch >= (major, minor)


class Place(NamedTuple):
    """A line that a message speaks of. It follows its code when the file is rewritten."""

    path: Path
    line: int


#: Text, or text and places in turn: ``("the loop on ", place, " never steps")``.
Message: TypeAlias = str | tuple[str | Place, ...]


def join(*messages: Message | Place) -> tuple[str | Place, ...]:
    parts: list[str | Place] = []
    for message in messages:
        parts += [message] if isinstance(message, str | Place) else message
    return tuple(parts)


def render(
    message: Message, home: Path, line: Callable[[Place], object] = lambda place: place.line
) -> str:
    """The text of a message about the file ``home``. ``line`` says how to write a line."""

    def words(place: Place) -> str:
        return f"line {line(place)}" + ("" if place.path == home else f" of {place.path.name}")

    return "".join(part if isinstance(part, str) else words(part) for part in join(message))


class Fix(NamedTuple):
    """Edits that apply together or not at all."""

    #: What was done, for the summary.
    summary: str
    edits: Mapping[Path, Sequence[Edit]]
    #: What the user should know once the edits are made.
    notes: Sequence[Finding] = ()
    #: What the user must still do once the edits are made.
    leftovers: Sequence[Finding] = ()
    #: The fix to make if this one cannot be written, or its result fails the engine's checks.
    #: One without edits leaves the code as it is. Only a fix that has one is checked.
    otherwise: Fix | None = None
    #: Where this fix is another's ``otherwise``: the code that the reason is reported under.
    reason_code: str = FALLBACK
    #: The text of each file that it adds to the project. Several fixes may add the same file.
    new_files: Mapping[Path, str] = {}
    #: Why it changes or adds a file that has no finding of its own, in a few words.
    purposes: Mapping[Path, str] = {}


@dataclass(frozen=True, order=True)
class Finding:
    """A fault at a place. ``line`` and ``column`` count from 1, the column in characters."""

    path: Path
    line: int
    column: int
    code: str
    parts: Message = field(compare=False)
    fix: Fix | None = field(default=None, compare=False)
    #: Other lines with the same fault. A ``noqa`` on any of them silences this finding too.
    related: Sequence[Place] = field(default=(), compare=False)
    #: ``parts`` as plain text.
    message: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", render(self.parts, self.path))

    @property
    def edits(self) -> Mapping[Path, Sequence[Edit]]:
        return self.fix.edits if self.fix else {}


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
        frames = traceback.extract_tb(error.__traceback__)[-3:]
        stack = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
        cause = f"a bug in amp-migrate stopped {activity}: {error!r} at {stack}"
        raise FileError(path, cause) from error
