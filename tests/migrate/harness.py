"""Migrate a small project on disk, run it, and compare how it trained."""

import ast
import contextlib
import io
import json
import math
import os
import runpy
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest

import amp_shim
from codemods.engine import discovery
from codemods.engine import passes as engine
from codemods.findings import Options
from codemods.rules import all_rules
from tests.migrate import toy

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

#: Absolute and relative. They leave room for another loss scale, and for O2 becoming autocast.
TOLERANCES = {"dtypes": (0, 0), "weights": (2e-3, 0), "logged": (1e-3, 1e-2)}


def load_cases(name):
    cases = tomllib.loads(Path(__file__).with_name(name).read_text(encoding="utf-8"))["case"]
    return [pytest.param(case, id=case["name"]) for case in cases]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return folder


def read(folder):
    paths = sorted(folder.rglob("*.py"))
    return {path.relative_to(folder).as_posix(): path.read_bytes().decode() for path in paths}


def migrate(*paths, **options):
    [project] = discovery.projects(paths)
    rules = list(all_rules().values())
    result = engine.migrate(project, rules, Options(**{"device_type": "cpu", **options}))
    assert not result.errors
    for path, (_, after) in result.changes.items():
        path.write_bytes(after.text.encode())
    return result


def messages(result, code):
    return "\n".join(f.message for f in (*result.notes, *result.remaining) if f.code == code)


def outcome(folder):
    """Where the project's amp comes from now: "apex", "shim" or "native"."""
    imported = set()
    for node in (node for text in read(folder).values() for node in ast.walk(ast.parse(text))):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported |= {f"{node.module}.{alias.name}" for alias in node.names}
    for package, verdict in (("apex", "apex"), ("amp_shim", "shim")):
        if any(f"{name}.".startswith(f"{package}.amp.") for name in imported):
            return verdict
        if imported & {package, f"{package}.*"}:
            return verdict
    return "native"


def run(folder, argv=(), script="train.py"):
    """Run a script as if from its folder, and return the report that it prints last."""
    before, home = set(sys.modules), Path.cwd()
    with (
        mock.patch.object(sys, "argv", [script, *argv]),
        mock.patch.object(sys, "path", [str(folder), *sys.path]),
        mock.patch.object(sys, "dont_write_bytecode", True),
        contextlib.redirect_stdout(io.StringIO()) as output,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        sys.modules["toy"] = toy
        os.chdir(folder)
        try:
            runpy.run_path(script, run_name="__main__")
        finally:
            os.chdir(home)
            amp_shim.reset()
            _forget(set(sys.modules) - before, folder)
    return json.loads(output.getvalue().splitlines()[-1])


def _forget(names, folder):
    """Drop the project's modules, since the next project has others of the same names."""
    for name in sorted(names, reverse=True):
        module = vars(sys.modules[name])
        places = [module.get("__file__") or "", *module.get("__path__", [])]
        if name == "toy" or any(str(place).startswith(str(folder)) for place in places):
            del sys.modules[name]


def assert_trains_alike(actual, expected):
    got, wanted = dict(_leaves(actual)), dict(_leaves(expected))
    assert got.keys() == wanted.keys()
    for path, value in wanted.items():
        if not isinstance(value, float):
            assert got[path] == value, path
        elif math.isfinite(value):
            absolute, relative = TOLERANCES[path[0]]
            assert abs(got[path] - value) <= absolute + relative * abs(value), path
        else:
            assert not math.isfinite(got[path]), path


def _leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*path, key))
    else:
        yield path, value
