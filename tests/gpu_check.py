"""Checks the shim on this machine's GPU, and prints a table for a bug report.

    python -m tests.gpu_check

It needs only torch and pytest. The exit status is 0 if everything passes, and otherwise 1.
"""

import argparse
import platform
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from benchmarks import shim_cost

TESTS = Path(__file__).parent
SUITES = {
    "Conformance with apex": TESTS / "shim" / "conformance",
    "The shim": TESTS / "shim",
    "Optimizers, norms and fp16_utils": TESTS / "apex_modules",
}
ROUNDS = 20
LISTED_FAILURES = 10


class Outcomes:
    """A pytest plugin that keeps the tests for one device, and records how each one ends."""

    def __init__(self, device):
        self._device = device
        self._suites = {}
        self.by_suite = defaultdict(dict)

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if self._is_for_device(item)]
        for item in items:
            suite = next(name for name, path in SUITES.items() if path in item.path.parents)
            self._suites[item.nodeid] = suite
            self.by_suite[suite][item.nodeid] = "not run"

    def _is_for_device(self, item):
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        return any(isinstance(value, str) and value == self._device for value in values)

    def pytest_runtest_logreport(self, report):
        outcomes = self.by_suite[self._suites[report.nodeid]]
        if report.when == "call" or not report.passed:
            outcomes[report.nodeid] = report.outcome

    def rows(self):
        for suite in SUITES:
            outcomes = list(self.by_suite[suite].values())
            kinds = [k for k in ("passed", "failed", "skipped", "not run") if k in outcomes]
            result = ", ".join(f"{outcomes.count(kind)} {kind}" for kind in kinds)
            passed = "passed" in kinds and set(kinds) <= {"passed", "skipped"}
            yield suite, result or "no test ran", passed

    def failures(self):
        tests = (item for suite in self.by_suite.values() for item in suite.items())
        return [name for name, outcome in tests if outcome == "failed"]


def overhead(device, level):
    """Only O1 has targets. The time depends on the host, so it is shown and not judged."""
    name = f"{level} against a native loop"
    try:
        cost = shim_cost.measure(shim_cost.transformer, device, level, passes=1, rounds=ROUNDS)
    except Exception as error:  # The table is wanted most when something is broken.
        return name, f"{type(error).__name__}: {' '.join(str(error).split())[:80]}", False
    result = f"memory {cost.memory:.2f}x, syncs a step {cost.syncs}"
    fits = cost.memory <= shim_cost.MAX_MEMORY and cost.syncs <= shim_cost.MAX_SYNCS
    return name, f"{result}; time {cost.time:.2f}x, not judged", fits or level != "O1"


def report(device, rows, failures):
    hardware = "the CPU, not a GPU"
    if device == "cuda":
        hardware = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    versions = f"torch {torch.__version__}, Python {platform.python_version()}, {platform.system()}"
    lines = [f"amp-shim on {hardware}; {versions}", "", "| Check | Result | |", "|---|---|---|"]
    lines += [f"| {name} | {result} | {'ok' if ok else 'FAILED'} |" for name, result, ok in rows]
    if failures:
        lines += ["", *(f"- `{name}`" for name in failures[:LISTED_FAILURES])]
    return "\n".join(lines)


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu is for comparison"
    )
    device = parser.parse_args(arguments).device
    if device == "cuda" and not torch.cuda.is_available():
        cause = "sees none" if torch.backends.cuda.is_built() else "was built without CUDA"
        print(f"This check needs a GPU, and torch {torch.__version__} {cause}.", file=sys.stderr)
        return 1
    # First, because a failed test can leave CUDA unusable in this process.
    costs = [overhead(device, level) for level in ("O1", "O2")]
    outcomes = Outcomes(device)
    folders = [str(TESTS / "shim"), str(TESTS / "apex_modules")]
    status = pytest.main([*folders, "--quiet", "--tb=short"], plugins=[outcomes])
    rows = [*outcomes.rows(), *costs]
    print(f"\n{report(device, rows, outcomes.failures())}")
    return 0 if status == 0 and all(ok for _, _, ok in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
