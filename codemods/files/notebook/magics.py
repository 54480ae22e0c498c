"""Hide IPython's own syntax behind Python that keeps every line's number, and bring it back.

A command becomes a call of an unknown function, whose arguments are the variables that the
command may use. IPython's own transformer would not do: it moves lines, and has no way back.
"""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from codemods.files.source import Source
from codemods.findings import FileError

MARK = "__amp_migrate_"

#: These run their cell as Python in the notebook's own namespace.
_PYTHON_CELLS = "time|capture|prun|debug"
#: These hand their cell to another language or process.
_FOREIGN_CELLS = (
    "!|sx|system|bash|sh|shell|cmd|script|perl|ruby|pypy|python[23]?|R|sql|bigquery|cython|cuda|cu"
    "|html|HTML|javascript|js|latex|markdown|svg|SVG|writefile|file"
)
#: These use no variable but those that they expand, as in `{name}` and `$name`.
_SHELL_LINES = (
    "alias|autoreload|cat|cd|clear|colors|conda|config|cp|env|history|load|load_ext|ls|lsmagic"
    "|mamba|matplotlib|mkdir|more|mv|pip|popd|pushd|pwd|pylab|reload_ext|rm|rmdir|run|set_env|sx"
    "|system|tensorboard|tensorflow_version|uv|who|whos"
)
#: IPython runs these without their percent sign too.
_AUTOMAGICS = f"{_SHELL_LINES}|debug|pdb|pinfo|precision|prun|reset|store|time|timeit|xdel|xmode"

_CELL_MAGIC = re.compile(r"(?:[ \t]*(?:#.*)?\r?\n)*[ \t]*(?P<magic>%%(?P<name>\w+|!)[^\r\n]*)")
_REST = r"(?:\\\r?\n|[^\r\n])*"
_MAGIC = re.compile(
    rf"""[ \t]*(?:
        (?P<escaped>[%!/,;]{_REST})
      | (?P<help>\?{_REST}|[\w.*\[\]-]+\?\??[ \t]*(?=[\r\n]|\Z))
      | (?P<automagic>(?:{_AUTOMAGICS})[ \t]+[^\s=]{_REST})
    )""",
    re.VERBOSE,
)
_ASSIGNED = re.compile(rf"=(?:[ \t]|\\\r?\n)*(?=(?P<assigned>[%!]{_REST}))")
_TIMED = re.compile(r"%?(?:time|timeit|prun)[ \t]+(?:-[nr] ?\d+[ \t]+)*")
_INSTALL_STEP = re.compile(
    r"[!% ]*(?:cd +(?:\.\./?|-)|git checkout \w+|.*pip3? install .*\./?|.*setup\.py install.*)\s*"
)
_TOKEN = re.compile(
    r"""\#[^\r\n]* | \\\r?\n | [()\[\]{}\n]
      | "{3}(?:\\.|[^\\])*?"{3} | '{3}(?:\\.|[^\\])*?'{3}
      | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*'""",
    re.VERBOSE | re.DOTALL,
)
_STAND_IN = re.compile(
    rf"(?P<name>{MARK}magic_\d+__)\((?P<variables>[\w\s,]*)\)"
    rf"|^(?P<indent>[ \t]*)(?P<code>[^#\s].*?)(?P<comment>  # {MARK}timed_\d+__)",
    re.MULTILINE,
)


class Command(NamedTuple):
    text: str
    variables: list[str]
    installs_apex: bool


@dataclass
class Magics:
    """The pieces of one notebook that are not Python."""

    #: For the name of each call, the command that it stands for.
    commands: dict[str, Command] = field(default_factory=dict)
    #: For each comment that marks a line, the magic that ran that line's Python.
    _prefixes: dict[str, str] = field(default_factory=dict)
    #: Whether the latest command of the cell installs apex.
    _is_installing: bool = False

    def hide(self, code: str) -> str:
        self._is_installing = False
        if _is_python(code):
            return code
        opening = _CELL_MAGIC.match(code)
        if opening is None:
            return "".join(self._statements(_without_margin(code)))
        if is_foreign(code):
            return self._call(code, [])
        above, body = code[: opening.start("magic")].rstrip(" \t"), code[opening.end() :]
        if re.fullmatch(_PYTHON_CELLS, opening["name"]):
            return above + self._call(opening["magic"], []) + self.hide(body)
        # Any other magic may run its cell, at any time and in any namespace.
        variables = _words(code[opening.end("name") :])
        if not _is_python(Magics().hide(body)):
            return self._call(code, variables)
        return above + self._call(opening["magic"], variables) + self.hide(body)

    def _statements(self, code: str) -> Iterator[str]:
        start = 0
        while start < len(code):
            end = _end_of_statement(code, start)
            magic = _magic_in(code, start, end)
            if magic is None:
                yield code[start:end]
                start = end
                continue
            kind = magic.lastgroup
            assert kind is not None
            line_end = code.find("\n", magic.end(kind)) + 1 or len(code)
            yield code[start : magic.start(kind)]
            yield self._stand_in(magic[kind], is_statement=kind != "assigned")
            yield code[magic.end(kind) : line_end]
            start = line_end

    def _stand_in(self, magic: str, is_statement: bool) -> str:
        """The statement after ``%time`` stays in sight: it may be the forward pass."""
        timed = _TIMED.match(magic)
        code = magic[timed.end() :] if timed and is_statement and "\n" not in magic else ""
        if timed and code.strip()[:1] not in ("", "#") and _is_python(code):
            comment = f"  # {MARK}timed_{len(self._prefixes)}__"
            self._prefixes[comment] = timed.group()
            return code + comment
        if re.match(rf"!|%?(?:{_SHELL_LINES})\b", magic):
            return self._call(magic, _words(" ".join(re.findall(r"\{[^{}]*\}|\$\w+", magic))))
        return self._call(magic, _words(re.sub(r"^%+\w+", "", magic)))

    def _call(self, text: str, variables: list[str]) -> str:
        name = f"{MARK}magic_{len(self.commands)}__"
        self._is_installing = _installs_apex(text, self._is_installing)
        self.commands[name] = Command(text, variables, self._is_installing)
        return f"{name}({', '.join(variables)}" + "\n" * text.count("\n") + ")"

    def command(self, line: str) -> str | None:
        """The command, or the magic in front of it, that a line of the Python stands for."""
        texts = {name: command.text for name, command in self.commands.items()} | self._prefixes
        return next((text for mark, text in texts.items() if mark in line), None)

    def restore(self, cells: list[str]) -> list[str]:
        """Raises ValueError if an edit has lost, repeated or changed a command."""
        commands, prefixes = dict(self.commands), dict(self._prefixes)

        def put_back(match: re.Match[str]) -> str:
            if match["comment"]:
                return match["indent"] + prefixes.pop(match["comment"]) + match["code"]
            command = commands.pop(match["name"])
            is_whole = re.findall(r"\w+", match["variables"]) == command.variables
            return command.text if is_whole else match.group()

        try:
            cells = [_STAND_IN.sub(put_back, cell) for cell in cells]
        except KeyError as error:
            raise ValueError("it would repeat a magic") from error
        if any(MARK in cell for cell in cells):
            raise ValueError("it would change a magic, or part one from its statement")
        for text, _, installs_apex in commands.values():
            if not installs_apex:
                raise ValueError(f"it would delete `{text.strip().splitlines()[0]}`")
        return cells


def _magic_in(code: str, start: int, end: int) -> re.Match[str] | None:
    """The magic that a statement is, or whose result it assigns."""
    if magic := _MAGIC.match(code, start):
        return None if magic["automagic"] and _is_python(code[start:end].strip()) else magic
    for magic in _ASSIGNED.finditer(code, start, end):
        target = code[start : magic.start()].strip()
        # In a string or a comment, an equals sign assigns nothing.
        if _is_python(f"{target} = 0") and not _is_python(f"{target} = "):
            return _ASSIGNED.match(code, magic.start())
    return None


def is_foreign(code: str) -> bool:
    """Whether a cell is not run as the notebook's Python."""
    opening = _CELL_MAGIC.match(code)
    return bool(opening and re.fullmatch(_FOREIGN_CELLS, opening["name"]))


def unknown_cell_magic(code: str) -> str | None:
    opening = _CELL_MAGIC.match(code)
    is_known = not opening or re.fullmatch(f"{_PYTHON_CELLS}|{_FOREIGN_CELLS}", opening["name"])
    return f"%%{opening['name']}" if opening and not is_known else None


def _installs_apex(command: str, has_begun: bool) -> bool:
    """Each step names apex, or is one of the usual steps after one that does."""
    for step in re.split(r"&&|\|\||[;\n]", command.replace("\\\n", " ")):
        has_begun = "apex" in step.lower() or (has_begun and bool(_INSTALL_STEP.fullmatch(step)))
        if not has_begun:
            return False
    return True


class WrittenScript(NamedTuple):
    name: Path
    appends: bool
    #: Where the script begins in the cell.
    start: int


def written_script(code: str) -> WrittenScript | None:
    """The Python file that a cell writes, if it does."""
    opening = _CELL_MAGIC.match(code)
    if not (opening and opening["name"] in ("writefile", "file")):
        return None
    _, *words = opening["magic"].split()
    name = Path(" ".join(word for word in words if word[0] != "-").strip("\"'"))
    if name.suffix != ".py":
        return None
    inside = Path(name.name) if name.anchor or ".." in name.parts else name
    start = code.find("\n", opening.end()) + 1 or len(code)
    return WrittenScript(inside, "-a" in words or "--append" in words, start)


def _without_margin(code: str) -> str:
    """IPython strips the indent of the first line, and the prompts of a pasted session."""
    if indent := re.match(r"(?:[ \t]*\r?\n)*([ \t]+)\S", code):
        dedented = re.sub(rf"(?m)^{indent[1]}", "", code)
        # An indented comment above code that is not indented is Python as it stands.
        code = code if code.lstrip().startswith("#") and re.search(r"(?m)^\w", code) else dedented
    if re.match(r"\s*(?:.*\n)?>>>(?: |$)", code, re.MULTILINE):
        return re.sub(r"(?m)^(?:>>>|\.\.\.)(?: |(?=\r?$))", "", code)
    if re.match(r"\s*(?:.*\n)?In \[\d+\]: ", code):
        return re.sub(r"(?m)^(?:In \[\d+\]: |[ \t]*\.{3,}: ?)", "", code)
    return code


def _words(text: str) -> list[str]:
    """All that could be a variable, in text that we cannot parse."""
    found = dict.fromkeys(re.findall(r"(?<![\w.])[^\W\d]\w*", text))
    return [word for word in found if word.isidentifier() and not keyword.iskeyword(word)]


def _end_of_statement(code: str, start: int) -> int:
    """Inside brackets or a string, a line may begin with % and still be Python."""
    depth = 0
    for token in _TOKEN.finditer(code, start):
        depth += (token.group() in "([{") - (token.group() in ")]}")
        if token.group() == "\n" and depth <= 0:
            return token.end()
    return len(code)


def _is_python(code: str) -> bool:
    try:
        Source(Path(), code).parse()
    except FileError:
        return False
    return True
