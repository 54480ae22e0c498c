"""Migrate a small project, run it, and compare how it trained."""

import ast
import functools
import json
import math
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import torch

import amp_shim
from amp_shim import cpu
from tests import harness
from tests.migration import toolbox, toy

#: Absolute and relative. They leave room for another loss scale.
TOLERANCES = {"dtypes": (0, 0), "weights": (2e-3, 0), "logged": (1e-3, 1e-2)}


migrate = harness.fix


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


def form(files):
    """Like `outcome`, with "plain" or "general" in place of "native"."""
    is_general = any("class MixedPrecision" in text for text in files.values())
    return outcome(files).replace("native", "general" if is_general else "plain")


def run(root, files, argv=()):
    """The report that the script prints last: on the GPU, or else with CUDA's casts on the CPU."""
    return _worker().submit(_run, root, files, argv).result()


@functools.cache
def _worker():
    """`cpu.install()` cannot be undone, so the scripts run in a process of their own."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _choose_device)


def _choose_device():
    torch.set_num_threads(1)
    if torch.cuda.is_available():
        torch.set_default_device("cuda")
    else:
        cpu.install()
        torch.zeros(1).cuda()  # From now on, tensors say that they are on the GPU.


def _run(root, files, argv):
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
