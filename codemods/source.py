"""A file's text, and the way between it and the file's bytes."""

from __future__ import annotations

import ast
import io
import os
import re
import shutil
import tempfile
import tokenize
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from codemods.model import FileError

# str.splitlines also breaks at form feeds and Unicode separators, which Python's parser does not.
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


def split_lines(text: str) -> list[str]:
    return _LINE.findall(text)


@dataclass(frozen=True)
class Source:
    """Python text with its original line ends and without a BOM."""

    path: Path
    text: str
    encoding: str = "utf-8"

    @classmethod
    def read(cls, path: Path) -> Source:
        try:
            data = path.read_bytes()
            encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
            return cls(path, data.decode(encoding), encoding)
        except (OSError, SyntaxError, UnicodeError) as error:
            raise FileError(path, f"cannot be read: {error}") from error

    @cached_property
    def lines(self) -> list[str]:
        return split_lines(self.text)

    def column(self, line: int, offset: int) -> int:
        """Turn an ``ast`` offset, which counts UTF-8 bytes, into a count of characters."""
        text = self.lines[line - 1]
        return offset if text.isascii() else len(text.encode()[:offset].decode(errors="ignore"))

    def parse(self) -> ast.Module:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # The code's own invalid escapes are not our news.
                return ast.parse(self.text)
        except SyntaxError as error:
            raise FileError(self.path, f"does not parse: {error.msg}", error.lineno) from error
        except (ValueError, RecursionError) as error:
            raise FileError(self.path, f"does not parse: {error}") from error

    def with_text(self, text: str) -> Source:
        return replace(self, text=text)

    def write(self) -> None:
        target = self.path.resolve()
        try:
            with tempfile.NamedTemporaryFile(dir=target.parent, delete=False) as file:
                file.write(self.text.encode(self.encoding))
            shutil.copymode(target, file.name)
            os.replace(file.name, target)
        except OSError as error:
            raise FileError(self.path, f"cannot be written: {error}") from error
