"""Parse a file with its functions left out, and each of them when it is first looked into.

Following a lead takes a few functions of a file. A function's text is found by its indentation
alone. Where that misleads, as in a string, the rest does not parse, and the whole file is parsed.
"""

from __future__ import annotations

import ast
import re
from contextlib import suppress
from functools import cached_property

from codemods.model import FileError
from codemods.source import Source

#: A `def` line, then each line that is deeper, closes its parameters, or holds no code.
_FUNCTION = re.compile(r"\n([ \t]*)def (\w+)\(.*(?:\n(?:\1[ \t)].*|[ \t]*(?:#.*)?\r?(?=\n)))*")
#: The user hears of these even from a function that no lead goes through.
_OLD_SYNTAX = (r"""print(?<=\s\sprint) +[\w"'>]""", r"except [\w.]+, *\w+:", r"async *=")
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
#: A function is parsed below as many blank lines as stood above it, which adds up in a huge file.
_MAX_SIZE = 250_000


class Unread(ast.FunctionDef):
    """A function that is parsed for its ``args`` or ``body``, which may raise FileError."""

    def __init__(self, stub: ast.FunctionDef, text: str, source: Source) -> None:
        self.name, self.decorator_list = stub.name, stub.decorator_list
        self.lineno, self.end_lineno = stub.lineno, stub.lineno + text.count("\n")
        self._text, self._source = text, source

    @cached_property
    def args(self) -> ast.arguments:  # type: ignore[override]
        return self._parsed.args

    @cached_property
    def body(self) -> list[ast.stmt]:  # type: ignore[override]
        return self._parsed.body

    @cached_property
    def _parsed(self) -> ast.FunctionDef:
        opening = "" if self._text.startswith("def") else "if 1:"
        text = opening + "\n" * (self.lineno - 1) + self._text
        node = self._source.parse(text).body[0]
        node = node.body[0] if isinstance(node, ast.If) else node
        assert isinstance(node, ast.FunctionDef)
        return node


def parse(source: Source) -> ast.Module:
    """Raises FileError."""
    if _is_ordinary(source):
        skeleton, functions = _take_apart(source.text)
        with suppress(FileError):
            tree = source.with_text(skeleton).parse()
            _put_back(tree, functions, source)
            if not functions:
                return tree
    return source.parse()


def _is_ordinary(source: Source) -> bool:
    text = source.text
    return (
        type(source) is Source
        and len(text) <= _MAX_SIZE
        and ("\r" not in text or text.count("\r") == text.count("\r\n"))
        and not any(re.search(pattern, text) for pattern in _OLD_SYNTAX)
    )


def _take_apart(text: str) -> tuple[str, dict[int, str]]:
    """The text with stubs on the same lines, and the text of each function by its line."""
    parts, functions, position, line = [], {}, 0, 1
    for match in _FUNCTION.finditer(text):
        function, start = match[0][1:], match.start() + 1
        if function.count('"""') % 2 or function.count("'''") % 2:
            continue  # It ends in a string.
        line += text.count("\n", position, start)
        functions[line], length = function, function.count("\n")
        parts += [text[position:start], f"{match[1]}def {match[2]}(): pass", "\n" * length]
        position, line = match.end(), line + length
    return "".join([*parts, text[position:]]), functions


def _put_back(node: ast.AST, functions: dict[int, str], source: Source) -> int:
    """Replace each stub below ``node``, and take its text out of ``functions``.

    Gives the last line of those functions, or 0.
    """
    end = 0
    for block in filter(None, (getattr(node, name, None) for name in _BLOCKS)):
        for index, child in enumerate(block):
            if type(child) is ast.FunctionDef and child.lineno in functions:
                block[index] = unread = Unread(child, functions.pop(child.lineno), source)
                end = max(end, unread.end_lineno or 0)
            elif hasattr(child, "body") or hasattr(child, "cases"):
                end = max(end, _put_back(child, functions, source))
    if isinstance(node, ast.stmt):  # It may end in a stub, which is one line long.
        node.end_lineno = max(node.end_lineno or 0, end)
    return end
