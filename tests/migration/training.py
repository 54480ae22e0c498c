"""Migrate a small project, run it, and compare how it trained."""

import ast
import json
import math
import re
from dataclasses import replace

import torch

import amp_shim
from tests import harness
from tests.migration import toolbox, toy

#: Absolute and relative. They leave room for another loss scale, and for O2 becoming autocast.
TOLERANCES = {"dtypes": (0, 0), "weights": (2e-3, 0), "logged": (1e-3, 1e-2)}


def migrate(root, files, **options):
    """For the device that new tensors are made on."""
    return harness.fix(root, files, **{"device_type": torch.empty(0).device.type, **options})


def on_device(case, device):
    """The case with ``device`` wherever it names the CPU."""

    def moved(text):
        return text.replace('"cpu"', f'"{device}"')

    files = {name: moved(text) for name, text in case.files.items()}
    return replace(case, files=files, lines=case.lines and list(map(moved, case.lines)))


def messages(fixed, code):
    return "\n".join(f.message for f in (*fixed.notes, *fixed.remaining) if f.code == code)


def assert_notes(fixed, patterns):
    for code, pattern in patterns.items():
        assert pattern
        assert re.search(pattern, messages(fixed, code)), messages(fixed, code)


def outcome(files):
    """Where the project's amp comes from now: "apex", "shim" or "native"."""
    imported = set()
    for node in (node for text in files.values() for node in ast.walk(ast.parse(text))):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported |= {f"{node.module}.{alias.name}" for alias in node.names}
    for package, result in (("apex", "apex"), ("amp_shim", "shim")):
        if any(f"{name}.".startswith(f"{package}.amp.") for name in imported):
            return result
        if imported & {package, f"{package}.*"}:
            return result
    return "native"


def run(root, files, argv=()):
    """The report that the script prints last."""
    try:
        _, output = harness.run(root, files, argv, modules={"toy": toy, "toolbox": toolbox})
    finally:
        amp_shim.reset()
    return json.loads(output.splitlines()[-1])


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
