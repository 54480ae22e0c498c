"""A file's text, and the way between it and the file's bytes."""

from __future__ import annotations

import ast
import io
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from tokenize import detect_encoding
from typing import NamedTuple

from codemods.files import limits
from codemods.findings import FileError

#: Stands in a tree for the argument name ``async``, which Python no longer parses.
ASYNC = "aSYNc"
_ASYNC_ARGUMENT = re.compile(r"\basync(?=[\s\\]*=[^=])")


def split_lines(text: str) -> list[str]:
    """Unlike ``str.splitlines``, this breaks only where Python's parser does."""
    return io.StringIO(text, newline="").readlines()


@contextmanager
def _without_warnings() -> Iterator[None]:
    """The code's own invalid escapes are not our news."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def line_end(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :]


class Cell(NamedTuple):
    """A place in a notebook."""

    number: int
    line: int
    #: The cell's turn when the notebook last ran, or 0.
    execution_count: int = 0


@dataclass(frozen=True)
class Source:
    """Python text with its original line ends and without a BOM."""

    path: Path
    text: str
    encoding: str = "utf-8"
    #: False if encoding the file's text does not give back its bytes, as can happen in cp932.
    is_reversible: bool = True
    #: Why ``text`` is only a guess. That is an error only once a rule wants the file parsed.
    defect: FileError | None = None
    #: False for what comes before a file that a fix adds.
    exists: bool = True

    @classmethod
    def decode(cls, path: Path, data: bytes) -> Source:
        try:
            encoding, _ = detect_encoding(iter(data.splitlines(keepends=True)).__next__)
            text = data.decode(encoding)
        except (SyntaxError, LookupError, UnicodeError) as error:
            line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
            advice = "save it as UTF-8, or name its encoding in a `# coding:` line"
            return cls.undecodable(
                data, FileError(path, f"cannot be decoded: {error}; {advice}", line)
            )
        return cls(path, text, encoding, text.encode(encoding, "replace") == data)

    @staticmethod
    def undecodable(data: bytes, defect: FileError) -> Source:
        """The text keeps only what a search for a word needs."""
        return Source(
            defect.path, data.replace(b"\0", b"").decode("ascii", "replace"), defect=defect
        )

    def encode(self) -> bytes:
        """The bytes of a file that holds this text. Raises FileError."""
        if not self.is_reversible:
            cause = f"writing it in {self.encoding} would change other lines; save it as UTF-8"
            raise FileError(self.path, cause)
        try:
            return self.text.encode(self.encoding)
        except UnicodeError as error:
            raise FileError(
                self.path, f"the new text cannot be written in {self.encoding}"
            ) from error

    def with_text(self, text: str) -> Source:
        return replace(self, text=text)

    @cached_property
    def lines(self) -> list[str]:
        return split_lines(self.text)

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *accumulate(map(len, self.lines))]

    def column(self, line: int, offset: int) -> int:
        """Turn an ``ast`` offset, which counts UTF-8 bytes, into a count of characters."""
        text = self.lines[line - 1]
        return offset if text.isascii() else len(text.encode()[:offset].decode(errors="ignore"))

    def cell(self, line: int) -> Cell | None:
        """Where a line of ``text`` lies, if this is a notebook."""
        return None

    def command(self, line: int) -> str | None:
        """The shell command or magic that a line of ``text`` stands for, in a notebook."""
        return None

    def installs_apex(self, line: int) -> bool:
        """Whether a line stands for a command that does nothing but help to install apex."""
        return False

    def masked(self) -> str:
        """The text with ``ASYNC`` for each ``async=``, if those all are arguments of calls."""
        text = self.text
        if "async" not in text or ASYNC in text:
            return text
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError), _without_warnings():
            trial, count = _ASYNC_ARGUMENT.subn(ASYNC, text)
            nodes = list(ast.walk(limits.parse(trial))) if count else []
            names = [
                n for n in nodes if ASYNC in (getattr(n, f, None) for f in ("arg", "attr", "id"))
            ]
            if names and all(isinstance(node, ast.keyword) for node in names):
                return trial
        return text

    def parse(self) -> ast.Module:
        """Raises FileError."""
        text = self.masked()
        if self.defect:
            raise self.defect
        if len(self.text) > limits.MAX_CODE_SIZE:
            megabytes = limits.MAX_CODE_SIZE // limits.MEGABYTE
            raise FileError(self.path, f"holds more than {megabytes} MB of code")
        try:
            with _without_warnings():
                tree = limits.parse(text)
        except SyntaxError as error:
            raise self._syntax_error(error.msg, error.lineno) from error
        except ValueError as error:
            raise self._syntax_error(str(error), None) from error
        except (RecursionError, MemoryError) as error:  # The parser's two words for a full stack.
            raise FileError(self.path, limits.TOO_DEEP) from error
        if line := limits.line_past_depth(tree, self._line_starts):
            raise FileError(self.path, limits.TOO_DEEP, line)
        return tree

    def _syntax_error(self, message: str, line: int | None) -> FileError:
        for number, text in enumerate(self.lines, 1):
            if text.startswith("<<<<<<< ") or (number == line and text.startswith("=======")):
                return FileError(self.path, "holds the markers of a merge conflict", number)
            if "\0" in text:
                return FileError(self.path, "holds a null byte", number)
        culprit = "".join(self.lines[line - 1 : line]) if line else ""
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        cause = f"does not parse as Python {version}: {message.rstrip('.')}"
        if re.search(r"\basync\s*=", culprit):
            cause += "; `async` is a keyword now, and torch calls that argument `non_blocking`"
        elif re.search(r"(?m)^[ \t]*((print|exec) +[\w\"'>]|except [\w.]+, *\w+:)", self.text):
            cause += "; this looks like Python 2"
        elif not re.search("too many|character|indent|never closed", message):
            cause += "; for newer syntax, use a newer Python (in a hook, set `language_version`)"
        return FileError(self.path, cause, line)
