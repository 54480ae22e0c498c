"""A file's text, and the way between it and the file's bytes."""

from __future__ import annotations

import ast
import codecs
import re
import sys
import warnings
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, islice
from pathlib import Path
from tokenize import detect_encoding
from typing import NamedTuple

from codemods.files import limits
from codemods.findings import FileError

# str.splitlines also breaks at these, which Python's parser does not.
_NO_LINE_ENDS = "\v\f\x1c\x1d\x1e\x85\u2028\u2029"
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
#: Stands in a tree for the argument name ``async``, which Python no longer parses.
ASYNC = "aSYNc"
_ASYNC_ARGUMENT = re.compile(r"\basync(?=[\s\\]*=[^=])")


def split_lines(text: str) -> list[str]:
    if any(character in text for character in _NO_LINE_ENDS):
        return _LINE.findall(text)
    return text.splitlines(keepends=True)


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
    #: Where the cell's code begins in the notebook's JSON.
    file_line: int


@dataclass(frozen=True)
class Source:
    """Python text with its original line ends and without a BOM."""

    path: Path
    text: str
    encoding: str = "utf-8"
    #: The file's bytes, if encoding its text does not give them back.
    irregular: bytes | None = field(default=None, repr=False)
    #: Why ``text`` is only a guess. That is an error only once a rule wants the file parsed.
    defect: FileError | None = None

    @classmethod
    def decode(cls, path: Path, data: bytes) -> Source:
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            defect = FileError(path, "is in UTF-16, which Python cannot run; save it as UTF-8")
            return cls(path, data.decode("utf-16", "replace"), defect=defect)
        try:
            encoding = _declared_encoding(data)
            text = data.decode(encoding)
        except UnicodeDecodeError as error:
            cause = f"is not valid {error.encoding}; declare its encoding in a `# coding:` line"
            defect = FileError(path, cause, data.count(b"\n", 0, error.start) + 1)
        except (SyntaxError, LookupError, UnicodeError) as error:
            defect = FileError(path, f"cannot be decoded: {error}")
        else:
            is_regular = encoding == "utf-8" or text.encode(encoding, "replace") == data
            return cls(path, text, encoding, None if is_regular else data)
        return cls(path, data.decode("latin-1"), defect=defect)

    def encode(self) -> bytes:
        """The bytes of a file that holds this text. Raises FileError."""
        try:
            if self.irregular is None:
                return self.text.encode(self.encoding)
            data = _respell(self.text, self.irregular, self.encoding)
            if data.decode(self.encoding) == self.text:
                return data
        except UnicodeError:
            pass
        raise FileError(self.path, f"the new text cannot be written in {self.encoding}")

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

    def parse(self, excerpt: str | None = None) -> ast.Module:
        """The whole text, or parts of it that keep their line numbers. Raises FileError."""
        text = self.masked() if excerpt is None else excerpt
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
        if limits.may_be_deep(text) and (line := limits.line_past_depth(tree, self._line_starts)):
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


_BYTE_LINE = re.compile(_LINE.pattern.encode())


def _declared_encoding(data: bytes) -> str:
    head = [found[0] for found in islice(_BYTE_LINE.finditer(data), 2)]
    if not (data.startswith(codecs.BOM_UTF8) or b"coding" in b"".join(head)):
        return "utf-8"
    # Without this, a stray byte in the first two lines is blamed on the coding cookie.
    lines = (line.decode(errors="replace").encode() for line in head)
    return detect_encoding(lambda: next(lines, b""))[0]


def _respell(text: str, original: bytes, encoding: str) -> bytes:
    """Encode as ``original`` does: cp932, for one, has two spellings for some characters."""
    spellings: dict[str, deque[bytes]] = defaultdict(deque)
    decoder, start = codecs.getincrementaldecoder(encoding)(), 0
    for end in range(1, len(original) + 1):
        if character := decoder.decode(original[end - 1 : end]):
            spellings[character].append(original[start:end])
            start = end
    return b"".join(spellings[c].popleft() if spellings[c] else c.encode(encoding) for c in text)
