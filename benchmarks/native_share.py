"""Measure how much of a list of public projects amp-migrate takes to native torch.

    python benchmarks/native_share.py benchmarks/projects/corpus.tsv CLONES [--opt-level O1]

A list names repositories at fixed commits, and up to three files in each that call apex's amp.
CLONES is where each repository's clone lies, such as 'clones/{owner}/{name}'. The code, shell
scripts and configuration of a project are copied out and migrated, and never run.

    native  A listed file that no longer calls `amp.initialize` or `amp.scale_loss`.
    general A native file that uses the added module. The others are plain.
    free    A project whose listed files are native, and in which no file names amp_shim.
    tally   Why code stayed on the shim or on apex, and in how many projects.

The lists:

    corpus.tsv    The projects that the migration was designed from.
    further.tsv   More projects, whose tally decided what to support next.
    held_out.tsv  Projects kept aside for measuring: do not work from their code or their tally.

The last two are one collection, without files that share over 60% of their lines with another. A
repository is held out if the SHA-256 of its lower-case `owner/name` is 0 or 1 modulo 5.
"""

from __future__ import annotations

import argparse
import csv
import io
import json
import re
import subprocess
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

#: The codes of the findings that say why amp_shim or apex is still needed.
REASONS = ("APEX001", "APEX002", "APEX004", "APEX005")
#: Outside comments. The lines of a notebook are matched as its JSON has them.
AMP_CALL = re.compile(rb"(?m)^[^#\n]*(?:amp(?:_shim)?\.initialize|\.scale_loss)\(")
ADDED_MODULE = re.compile(rb"mixed_precision import mixed_precision|class MixedPrecision")
CODE = (".py", ".ipynb")
#: The level that a project trains at may stand in any of these.
SUFFIXES = (*CODE, ".cfg", ".ini", ".json", ".sh", ".slurm", ".toml", ".yaml", ".yml")


class Project(NamedTuple):
    repo: str
    commit: str
    root: str


def read_list(path: Path) -> dict[Project, list[str]]:
    listed = defaultdict(list)
    with path.open(newline="") as file:
        for row in csv.DictReader(file, delimiter="\t"):
            listed[Project(row["repo"], row["commit"], row["root"])].append(row["path"])
    return listed


def export(project: Project, clones: str, target: Path) -> list[Path]:
    """Copy the sources blob by blob, so that a clone without its large files is enough."""
    owner, name = project.repo.split("/")
    git = ["git", "-C", clones.format(owner=owner, name=name)]
    tree = subprocess.check_output([*git, "ls-tree", "-rz", project.commit, project.root])
    entries = (entry.split(maxsplit=3) for entry in tree.decode().split("\0") if entry)
    blobs = {
        target / name: blob
        for mode, _, blob, name in entries
        if mode.startswith("100") and name.endswith(SUFFIXES)
    }
    request = "\n".join(blobs.values()).encode()
    reply = io.BytesIO(subprocess.check_output([*git, "cat-file", "--batch"], input=request))
    for path in blobs:
        if (size := reply.readline().split()[-1]) != b"missing":
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(reply.read(int(size) + 1)[:-1])
    return [path for path in blobs if path.suffix in CODE and path.exists()]


def migrate(folder: Path, level: str | None) -> set[str]:
    """Migrate in place. Returns the reasons, without the project's own names and places."""
    command = ["amp-migrate", "--select", "APEX", "--format", "json", "."]
    command += ["--opt-level", level] if level else []
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=False)
    return {
        re.sub(r"`[^`]*`|\S+\.(?:py|ipynb):\d+|(?<=line )\d+", "_", finding["message"])
        for finding in json.loads(done.stdout)
        if finding["code"] in REASONS and finding["status"] != "fixed"
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("list", type=Path, metavar="LIST")
    parser.add_argument("clones", metavar="CLONES")
    parser.add_argument("--opt-level", choices=["O1"], help="pass it to amp-migrate")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the migrated projects here")
    options = parser.parse_args()

    listed = read_list(options.list)
    native = general = free = 0
    tally = Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        for project, paths in listed.items():
            folder = (options.keep or Path(scratch)) / project.repo / Path(project.root).name
            sources = export(project, options.clones, folder)
            tally.update(migrate(folder / project.root, options.opt_level))
            texts = [(folder / path).read_bytes() for path in paths]
            count = sum(not AMP_CALL.search(text) for text in texts)
            general += sum(bool(ADDED_MODULE.search(t)) and not AMP_CALL.search(t) for t in texts)
            needs_shim = any(b"amp_shim" in path.read_bytes() for path in sources)
            is_free = count == len(paths) and not needs_shim
            native, free = native + count, free + is_free
            print(f"{count}/{len(paths)} {'free' if is_free else '':4} {project.repo}", flush=True)

    print("\nProjects  Reason")
    for reason, count in tally.most_common():
        print(f"{count:8}  {reason}")
    files = sum(map(len, listed.values()))
    print(f"\nnative files   {native}/{files} ({native / files:.0%})")
    print(f"general files  {general}/{files} ({general / files:.0%})")
    print(f"free projects  {free}/{len(listed)} ({free / len(listed):.0%})")


if __name__ == "__main__":
    main()
