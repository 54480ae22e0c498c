"""Measure `amp-migrate check` on any tree, in CPU time.

    python benchmarks/migrate_speed.py TREE [--hook FILE ...] [--pyupgrade] [--repeats N]

    check  `amp-migrate check --jobs 1 TREE`, as a ratio to reading and `ast.parse` of the same
           Python files. Notebooks are left out on both sides. With --pyupgrade, also as a ratio to
           that tool, which must be installed, on a copy of the files.
    hook   `amp-migrate check --select VIEW FILE ...`, which the `inplace-view-ops` hook runs, and
           the same with all rules.

Every command runs in a new process. A command and its baseline take turns, so that a busy machine
slows both alike. A row gives the median, with the lowest and highest. Needs a POSIX system.
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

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


def seconds(*command: str | Path) -> float:
    before = os.times()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    after = os.times()
    # A run that breaks off is quick, and must not pass for a fast one.
    if done.returncode not in (0, 1, 2) or "Traceback" in done.stderr or "a bug in" in done.stderr:
        raise SystemExit(f"{command[0]} failed with status {done.returncode}:\n{done.stderr}")
    user, system = after.children_user, after.children_system
    return user + system - before.children_user - before.children_system


def report(name: str, values: list[float], unit: str) -> None:
    spread = f"({min(values):.2f} to {max(values):.2f})"
    print(f"{name:20}{statistics.median(values):7.2f}{unit}  {spread}", flush=True)


def on_tree(tree: Path, scratch: Path, repeats: int, with_pyupgrade: bool) -> None:
    targets = (path for project in discovery.projects([tree]) for path in project.targets)
    files = sorted(path for path in targets if path.suffix == ".py" and path.is_file())
    listing = scratch / "files.txt"
    listing.write_text("\n".join(map(str, files)), encoding="utf-8")
    print(f"{len(files)} files, Python {sys.version.split()[0]}")
    check = TOOL, "check", "--jobs", "1", "--exclude", "*.ipynb", tree
    parse = sys.executable, "-c", PARSE_ALL, listing
    baselines = {"ast.parse": lambda: seconds(*parse)}
    if with_pyupgrade:
        baselines["pyupgrade"] = lambda: pyupgrade(files, scratch)
    rounds = [(seconds(*check), {n: run() for n, run in baselines.items()}) for _ in range(repeats)]
    for name in baselines:
        report(name, [theirs[name] for _, theirs in rounds], " s")
        report(f"check / {name}", [ours / theirs[name] for ours, theirs in rounds], " x")


def pyupgrade(files: list[Path], scratch: Path) -> float:
    """It has no mode that only reports."""
    copies = [shutil.copyfile(file, scratch / f"{index}.py") for index, file in enumerate(files)]
    return seconds(sys.executable, "-c", "import pyupgrade._main as m; m.main()", *copies)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tree", type=Path, metavar="TREE")
    parser.add_argument("--hook", type=Path, nargs="+", default=[], metavar="FILE")
    parser.add_argument("--pyupgrade", action="store_true")
    parser.add_argument("--repeats", type=int, default=3, metavar="N")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        # Compile the bytecode first, as installing a package does.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(Path(scratch, "bytecode"))
        seconds(TOOL, "check", __file__)
        on_tree(arguments.tree.resolve(), Path(scratch), arguments.repeats, arguments.pyupgrade)
        for name, options in (("hook, views", ["--select", "VIEW"]), ("hook, all rules", [])):
            command = TOOL, "check", *options, *arguments.hook
            if arguments.hook:
                report(name, [seconds(*command) for _ in range(arguments.repeats)], " s")


if __name__ == "__main__":
    main()
