"""The one case format for all rules, and the checks that every case goes through.

Cases live in `tests/**/cases/*.toml`, as `[[case]]` tables. A key above the first table holds for
every case of its file; a case's own files and options add to those.

    name      What the case shows.
    select    The prefixes of the codes to run, such as ["VIEW"]. Without it, all rules run.
    options   The fields of `Options`, such as {device_type = "cpu", target_torch = [2, 2]}.
    python    The oldest Python that has the syntax, such as [3, 11].
    prelude   Text to put before each file, and before each output.
    code      The text of train.py. Other files go in `files."pkg/model.py"`.
    output    train.py after the fixes. Other files go in `outputs."pkg/model.py"`.
    lines     In place of an output: lines that the fixed files must hold, at any indent.
    left      With `lines`: the codes that are still reported after the fixes.
    notes     For a code, a pattern that a note or a remaining finding of that code must match.
    names     Variables whose names count, which test_invariance.py must not rename.

A comment marks each expected finding: `# VIEW001`, `# AMP001, AMP003`, or `# VIEW001: some text`
for text that its message must hold. The rules never see the marks. Those in an output are the
findings that remain. A file with no output must stay as it is, unless the case has `lines`.

Any other key is in `case.extra`, for the test that runs the code before and after the fixes.
"""

import contextlib
import io
import os
import re
import runpy
import sys
import textwrap
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

from codemods.engine import passes as engine
from codemods.findings import Options
from codemods.program.project import Project
from codemods.rules import all_rules

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SCRIPT = "train.py"
_MARK = re.compile(r"  # (?P<codes>[A-Z]+\d{3}(?:, [A-Z]+\d{3})*)(?:: (?P<text>.*))?$", re.M)


@dataclass
class Case:
    """`files` and `outputs` still hold their marks."""

    name: str
    files: dict
    select: tuple = ("",)
    options: dict = field(default_factory=dict)
    outputs: dict = field(default_factory=dict)
    lines: list | None = None
    left: list = field(default_factory=list)
    notes: dict = field(default_factory=dict)
    names: list = field(default_factory=list)
    extra: dict = field(default_factory=dict)

    @property
    def before(self):
        return unmarked(self.files)


class Fixed(NamedTuple):
    #: The text of every file, changed or not.
    files: dict
    remaining: list
    notes: list
    #: Why a file changed, where a fix says so.
    purposes: dict


def load(*paths):
    """The cases of some TOML files or folders, as parameters for pytest."""
    found = []
    for path in (file for given in paths for file in sorted(given.glob("*.toml")) or [given]):
        defaults = tomllib.loads(path.read_text(encoding="utf-8"))
        for table in defaults.pop("case"):
            merged = {k: defaults.get(k, {}) | v for k, v in table.items() if isinstance(v, dict)}
            table = defaults | table | merged
            too_old = sys.version_info < tuple(table.pop("python", ()))
            skip = pytest.mark.skipif(too_old, reason="needs newer syntax")
            made = case(**table)
            found.append(pytest.param(made, id=f"{path.stem}/{made.name}", marks=skip))
    return found


def case(code=None, *, name="", prelude="", files=(), output=None, outputs=(), **keys):
    """A case from the keys of its table. A test that generates its code calls this itself."""

    def texts(script, others):
        named = ({} if script is None else {SCRIPT: script}) | dict(others)
        return {path: prelude + textwrap.dedent(text).lstrip("\n") for path, text in named.items()}

    known = {key: keys.pop(key) for key in list(keys) if key in Case.__dataclass_fields__}
    return Case(name, texts(code, files), outputs=texts(output, outputs), extra=keys, **known)


def verify(case, root):
    """Assert all that a case says, and all that every rule promises. Gives the fixed project."""
    before, settings = case.before, {"select": case.select, **case.options}
    assert_marked(root, check(root, before, **settings), case.files)
    fixed = fix(root, before, **settings)
    if case.lines is None:
        expected = case.files | case.outputs
        assert fixed.files == unmarked(expected)
        assert_marked(root, fixed.remaining, expected)
    else:
        text = "".join(fixed.files.values())
        assert fixed.files != before
        assert set(case.lines) <= {line.strip() for line in text.splitlines()}, text
        assert sorted(finding.code for finding in fixed.remaining) == sorted(case.left), text
    for code, pattern in case.notes.items():
        said = [str(f.message) for f in (*fixed.notes, *fixed.remaining) if f.code == code]
        assert any(re.search(pattern, message) for message in said), said
    if fixed.files != before:
        assert fix(root, _crlf(before), **settings).files == _crlf(fixed.files)
        assert fix(root, fixed.files, **settings).files == fixed.files
    return fixed


def check(root, files, select=("",), **options):
    """What `check` reports, which must be the same with the triggers off."""
    rules = _rules(select)
    result = engine.check(_project(root, files), rules, _options(options))
    untriggered = [rule._replace(triggers=()) for rule in rules]
    again = engine.check(_project(root, files), untriggered, _options(options))
    assert (result.errors, again.errors) == ({}, {})
    assert again.remaining == result.remaining
    return result.remaining


def fix(root, files, select=("",), targets=None, **options):
    """Apply the fixes in memory, to all files or to some. `root` keeps them as they were given."""
    result = engine.migrate(_project(root, files, targets), _rules(select), _options(options))
    assert result.errors == {}, result.errors
    changed = {_name(root, path): after.text for path, (_, after) in result.changes.items()}
    purposes = {_name(root, p): why for f in result.fixed for p, why in f.fix.purposes.items()}
    return Fixed(files | changed, result.remaining, result.notes, purposes)


def run(root, files, argv=(), script=SCRIPT, modules=()):
    """Run a script in this process, as if from its folder. Gives its variables and its output.

    `modules` maps names to modules that stand for installed libraries.
    """
    write(root, files)
    known, home = set(sys.modules), Path.cwd()
    with (
        mock.patch.object(sys, "argv", [script, *argv]),
        mock.patch.object(sys, "path", [str(root), *sys.path]),
        mock.patch.object(sys, "dont_write_bytecode", True),
        contextlib.redirect_stdout(io.StringIO()) as output,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        sys.modules.update(modules)
        os.chdir(root)
        try:
            variables = runpy.run_path(script, run_name="__main__")
        finally:
            os.chdir(home)
            # The next project has other modules of the same names.
            for name in sorted(set(sys.modules) - known, reverse=True):
                if name in modules or _lies_in(root, sys.modules[name]):
                    del sys.modules[name]
    return variables, output.getvalue()


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    return [root / name for name in files]


def unmarked(files):
    return {name: _MARK.sub("", text) for name, text in files.items()}


def marks(files):
    """(file, line, code, text of the message) for each finding that the files mark."""
    return sorted(
        (name, text.count("\n", 0, mark.start()) + 1, code, mark["text"] or "")
        for name, text in files.items()
        for mark in _MARK.finditer(text)
        for code in mark["codes"].split(", ")
    )


def assert_marked(root, findings, files):
    found = sorted((_name(root, f.path), f.line, f.code, str(f.message)) for f in findings)
    expected = marks(files)
    assert [entry[:3] for entry in found] == [entry[:3] for entry in expected], found
    for (*_, message), (*_, text) in zip(found, expected, strict=True):
        assert text in message


def _project(root, files, targets=None):
    paths = write(root, files)
    return Project(root, [root / name for name in targets or files], lambda folder: paths)


def _rules(select):
    prefixes = (select,) if isinstance(select, str) else tuple(select)
    return [rule for code, rule in all_rules().items() if code.startswith(prefixes)]


def _options(options):
    return Options(**{key: tuple(v) if isinstance(v, list) else v for key, v in options.items()})


def _name(root, path):
    return path.relative_to(root).as_posix()


def _crlf(files):
    return {name: re.sub(r"\r?\n", "\r\n", text) for name, text in files.items()}


def _lies_in(root, module):
    places = [vars(module).get("__file__") or "", *vars(module).get("__path__", [])]
    return any(str(place).startswith(str(root)) for place in places)
