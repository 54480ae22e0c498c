"""The two versions of the project to compare, each as changes to the files as they are."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from codemods.engine import checking, discovery, runner
from codemods.files import storage
from codemods.verify.coverage import Texts
from codemods.verify.records import CannotRun
from codemods.verify.sandbox.view import Changes

_CASTS_ON_CPU = re.compile(rb"""(autocast|GradScaler)\(\s*(\w+\s*=\s*)?["']cpu["']|\.cpu\.amp\b""")


def find_project(cwd: Path) -> Path:
    """The top of the git repository, or else the current folder."""
    return next((folder for folder in (cwd, *cwd.parents) if (folder / ".git").exists()), cwd)


def at_revision(project: Path, revision: str) -> Changes:
    """The files that a revision has in another form. Files that it lacks stay."""
    tree = _git(project, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{tree}}")
    tree_id = tree.decode().strip()
    # Unlike `git diff`, this never rewrites the index.
    listed = _git(project, "diff-index", "--relative", "--raw", "-z", tree_id).split(b"\0")
    changes = {}
    for modes, raw_name in zip(listed[0::2], listed[1::2], strict=False):
        if modes.startswith(b":100"):  # A plain file: not absent, a link or a submodule.
            name = os.fsdecode(raw_name)
            changes[name] = _git(project, "cat-file", "--filters", f"{tree_id}:./{name}")
    return _differing(project, changes)


def migrated(project: Path, base: Changes, settings: Mapping[str, Any]) -> Changes:
    """``base``, and on top of it what ``amp-migrate`` would write with these settings."""
    found = discovery.discover([project], settings)
    for each, _ in found.projects:
        for name, content in base.items():
            if project / name in each.targets:
                each.update(storage.decode(project / name, content))
    runs = runner.analyse(found, "diff", checking.available_cores())
    changes = dict(base)
    for change in runner.outcome(found, runs, "diff").changes:
        changes[os.path.relpath(change.after.path, project)] = change.after.encode()
    return _differing(project, changes)


def texts(project: Path, old: Changes, new: Changes) -> Texts:
    def text(changes: Changes, name: str) -> bytes | None:
        return changes[name] if name in changes else _on_disk(project / name)

    both = {name: (text(old, name), text(new, name)) for name in {*old, *new}}
    return {name: pair for name, pair in both.items() if pair[0] != pair[1]}


def is_for_cuda(project: Path, changed: Texts, settings: Mapping[str, Any]) -> bool:
    """False for a change that casts on the CPU, which a stand-in for a GPU would defeat."""
    found = discovery.discover([project], settings).projects
    return all(each.device_type == "cuda" for _, each in found) and not any(
        _CASTS_ON_CPU.search(new or b"") for _, new in changed.values()
    )


def _differing(project: Path, changes: Changes) -> Changes:
    return {name: new for name, new in changes.items() if new != _on_disk(project / name)}


def _on_disk(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _git(folder: Path, *arguments: str) -> bytes:
    if shutil.which("git") is None:
        raise CannotRun("--before needs git, which is not on PATH.")
    # In a git hook these name the user's repository, whatever the folder.
    environment = {
        k: v
        for k, v in os.environ.items()
        if k not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    }
    done = subprocess.run(["git", *arguments], cwd=folder, env=environment, capture_output=True)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()
        raise CannotRun(f"`git {' '.join(arguments)}` failed: {said}")
    return done.stdout
