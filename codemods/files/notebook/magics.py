"""Hide IPython's own syntax behind Python that keeps every line's number, and bring it back."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

MARK = "__amp_migrate_"

# These run their cell as Python in the notebook's own namespace.
_PYTHON_CELL = re.compile(r"%%(?:time|timeit|capture|prun|debug)\b")
_CELL_MAGIC = re.compile(r"(?:[ \t]*(?:#.*)?\r?\n)*[ \t]*(?=%%)")
_REST = r"(?:\\\r?\n|[^\r\n])*"
_COMMANDS = "cat|cd|conda|cp|env|load_ext|ls|matplotlib|mkdir|mv|pip|pwd|rm|run"
_MAGIC = re.compile(
    rf"""[ \t]*(?:
        (?:[\w.,()\[\] \t*]+=[ \t]*)?(?P<escaped>[%!]{_REST})
      | (?P<help>\?{_REST}|[\w.*\[\]]+\?\??[ \t]*(?=[\r\n]|\Z))
      | (?P<command>(?:{_COMMANDS})[ \t]+[^\s=]{_REST})
    )""",
    re.VERBOSE,
)
_TIMED = re.compile(r"%(?:time|timeit|prun)[ \t]+(?:-[nr] ?\d+[ \t]+)*")
_TOKEN = re.compile(
    r"""\#[^\r\n]* | \\\r?\n | [()\[\]{}\n]
      | "{3}(?:\\.|[^\\])*?"{3} | '{3}(?:\\.|[^\\])*?'{3}
      | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*'""",
    re.VERBOSE | re.DOTALL,
)


@dataclass
class Magics:
    """The pieces of one notebook that are not Python."""

    #: For each placeholder, the text that it stands for.
    _hidden: dict[str, str] = field(default_factory=dict)
    #: For each comment that marks a line, the magic that ran that line's Python.
    _prefixes: dict[str, str] = field(default_factory=dict)

    def hide(self, code: str) -> str:
        opening = _CELL_MAGIC.match(code)
        if opening and not _PYTHON_CELL.match(code, opening.end()):
            return self._placeholder(code)
        return "".join(self._statements(code))

    def _statements(self, code: str) -> Iterator[str]:
        start = 0
        while start < len(code):
            end = _end_of_statement(code, start)
            magic = _MAGIC.match(code, start)
            if magic is None or (magic["command"] and _is_python(code[start:end])):
                yield code[start:end]
                start = end
                continue
            assert magic.lastgroup is not None
            line_end = code.find("\n", magic.end()) + 1 or len(code)
            yield code[start : magic.start(magic.lastgroup)]
            yield self._stand_in(magic[magic.lastgroup])
            yield code[magic.end() : line_end]
            start = line_end

    def _stand_in(self, magic: str) -> str:
        """The statement after ``%time`` stays in sight: it may be the forward pass."""
        timed = _TIMED.match(magic)
        if timed is None or "\n" in magic or not _is_python(magic[timed.end() :]):
            return self._placeholder(magic)
        comment = f"  # {MARK}timed_{len(self._prefixes)}__"
        self._prefixes[comment] = timed.group()
        return magic[timed.end() :] + comment

    def _placeholder(self, text: str) -> str:
        name = f"{MARK}magic_{len(self._hidden)}__"
        self._hidden[name] = text
        breaks = text.count("\n")
        return '"""' + name + "\n" * breaks + '"""' if breaks else name

    def command(self, line: str) -> str | None:
        return next((v for k, v in (self._hidden | self._prefixes).items() if k in line), None)

    def restore(self, cells: list[str]) -> list[str]:
        """A magic may go with a dead branch. Raises ValueError if one is repeated or torn."""
        hidden, prefixes = dict(self._hidden), dict(self._prefixes)

        def put_back(match: re.Match[str]) -> str:
            if match["comment"]:
                return match["indent"] + prefixes.pop(match["comment"]) + match["code"]
            return hidden.pop(match["long"] or match["short"])

        try:
            cells = [_STAND_IN.sub(put_back, cell) for cell in cells]
        except KeyError as error:
            raise ValueError("it would repeat a magic") from error
        if any(MARK in cell for cell in cells):
            raise ValueError("it would part a magic from its statement")
        return cells


_STAND_IN = re.compile(
    rf'"""(?P<long>{MARK}magic_\d+__)\s+"""|(?P<short>{MARK}magic_\d+__)'
    rf"|^(?P<indent>[ \t]*)(?P<code>[^#\s].*?)(?P<comment>  # {MARK}timed_\d+__)",
    re.MULTILINE,
)


def _end_of_statement(code: str, start: int) -> int:
    """Inside brackets or a string, a line may begin with % and still be Python."""
    depth = 0
    for token in _TOKEN.finditer(code, start):
        depth += (token.group() in "([{") - (token.group() in ")]}")
        if token.group() == "\n" and depth <= 0:
            return token.end()
    return len(code)


def _is_python(statement: str) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(statement.strip())
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True
