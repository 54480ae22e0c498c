"""Measure amp-migrate on any tree, as ratios of CPU time.

    python benchmarks/migrate_speed.py TREE [--file FILE] [--repeats N]

Method. Every command runs in a new process, and its cost is the user and system time of that
process and of its workers. A command and its baseline take turns, after one unmeasured run of
each, so that a busy machine slows both alike. That first run also compiles the bytecode, as
installing a package does. A row gives the median of the pairs' ratios, with the lowest and highest.

    check     `amp-migrate check TREE`, against reading and `ast.parse` of the same Python files
              in one process. Notebooks are left out on both sides.
    one core  The same with `--jobs 1`. Where busy cores slow each other down, as shared virtual
              ones do, the first row includes that cost and this one does not.
    migrate   `amp-migrate` on a fresh copy of those files, against the same baseline.
    one file  `amp-migrate check FILE`, against `pyupgrade` on a copy of FILE that it has already
              upgraded, which is its quickest case. Needs --file, and pyupgrade on PATH.
    growth    `amp-migrate` on FILE's text repeated ten times, each time with new names for its
              functions and classes, against the text alone: time, and the peak of memory.
              Start-up is taken off both sides, as the cost of a file with one small fix. Linear
              growth gives 10. Needs --file.

TREE and FILE are only read. Needs a POSIX system.
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from codemods.engine import discovery

TOOL = str(Path(sys.executable).with_name("amp-migrate"))
PARSE_ALL = """
import ast, sys, warnings
warnings.simplefilter("ignore")
for name in open(sys.argv[1], encoding="utf-8").read().splitlines():
    with open(name, "rb") as file:
        try:
            ast.parse(file.read())
        except (SyntaxError, ValueError):
            pass
"""


class Cost(NamedTuple):
    seconds: float
    peak_memory: int


def measure(*command: str | Path) -> Cost:
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        errors = log.read().decode(errors="replace")
    # A run that breaks off is quick, and must not pass for a fast one.
    if process.returncode not in (0, 1, 2) or "Traceback" in errors or "a bug in" in errors:
        raise SystemExit(f"{command[0]} failed with status {process.returncode}:\n{errors}")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)


def compare(
    name: str, work: Callable[[], Cost], baseline: Callable[[], Cost], repeats: int
) -> None:
    _, *pairs = [(work().seconds, baseline().seconds) for _ in range(repeats + 1)]
    ours, theirs = (statistics.median(side) for side in zip(*pairs, strict=True))
    print_row(name, [a / b for a, b in pairs], f"{ours:.2f} s against {theirs:.2f} s")


def print_row(name: str, ratios: Sequence[float], detail: str = "") -> None:
    spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"{name:28}{statistics.median(ratios):6.2f}x  {spread:18}{detail}", flush=True)


def on_tree(tree: Path, scratch: Path, repeats: int) -> None:
    targets = (path for project in discovery.projects([tree]) for path in project.targets)
    files = sorted(path for path in targets if path.suffix != ".ipynb")
    listing = scratch / "files.txt"
    listing.write_text("\n".join(map(str, files)), encoding="utf-8")
    lines = sum(path.read_bytes().count(b"\n") for path in files)
    print(f"{len(files)} files, {lines} lines, Python {sys.version.split()[0]}")

    def parse() -> Cost:
        return measure(sys.executable, "-c", PARSE_ALL, listing)

    def check(*options: str) -> Cost:
        notebooks = ["--exclude", "*.ipynb"] if any(tree.rglob("*.ipynb")) else []
        return measure(TOOL, "check", *options, *notebooks, tree)

    def migrate() -> Cost:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            for path in files:
                copy = Path(folder, path.relative_to(tree))
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
            return measure(TOOL, folder)

    compare("check / ast.parse", check, parse, repeats)
    compare("one core / ast.parse", lambda: check("--jobs", "1"), parse, repeats)
    compare("migrate / ast.parse", migrate, parse, repeats)


def on_file(file: Path, scratch: Path, repeats: int) -> None:
    pyupgrade = shutil.which("pyupgrade")
    if pyupgrade is None:
        print("one file: not measured, since pyupgrade is not on PATH")
        return
    copy = shutil.copyfile(file, scratch / file.name)
    compare(
        "one file / pyupgrade",
        lambda: measure(TOOL, "check", file),
        lambda: measure(pyupgrade, copy),
        repeats,
    )


def growth(file: Path, scratch: Path, repeats: int) -> None:
    def migrate(data: bytes) -> Cost:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            Path(folder, file.name).write_bytes(data)
            return measure(TOOL, folder)

    text = file.read_bytes() + b"\n"
    defined = b"|".join(re.findall(rb"(?m)^(?:def|class) (\w+)", text)) or b"(?!)"
    uses = re.compile(rb"(?<![\w.])(?:%s)(?=\()" % defined)
    copies = (uses.sub(rb"\g<0>_%d" % number, text) for number in range(10))
    sizes = (b"from apex import amp\n", text, b"".join(copies))
    runs = [[migrate(data) for data in sizes] for _ in range(repeats)]
    for name, side in (("time", 0), ("memory", 1)):
        costs = ([cost[side] for cost in run] for run in runs)
        ratios = [(ten - start) / max(one - start, 1e-9) for start, one, ten in costs]
        print_row(f"{name} at 10x / at 1x", ratios)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tree", type=Path, metavar="TREE")
    parser.add_argument("--file", type=Path, help="a typical training script")
    parser.add_argument("--repeats", type=int, default=5, metavar="N")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(Path(name, "bytecode"))
        on_tree(arguments.tree.resolve(), Path(name), arguments.repeats)
        if arguments.file:
            on_file(arguments.file, Path(name), arguments.repeats * 4)
            growth(arguments.file, Path(name), arguments.repeats)


if __name__ == "__main__":
    main()
