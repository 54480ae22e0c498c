"""The two versions of the project to compare, each as changes to the files as they are."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from codemods.verify.records import CannotRun
from codemods.verify.sandbox import Changes, Sandbox

# Our own folder replaces the project on the path, so that no file there is taken for a library.
_AMP_MIGRATE = "import sys; sys.path[0] = sys.argv.pop(1); from codemods.cli import main; main()"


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


def migrated(sandbox: Sandbox, base: Changes, options: Sequence[str]) -> Changes:
    """``base``, and on top of it what ``amp-migrate`` would write with these options."""
    package = str(Path(__file__).parents[2])
    command = [sys.executable, "-c", _AMP_MIGRATE, package, "--diff", *options, "."]
    with sandbox.view(base) as view:
        patch, errors = view.scratch / "patch", view.scratch / "errors"
        with (
            patch.open("wb") as stdout,
            errors.open("wb") as stderr,
            view.start(command, sandbox.project, os.environ, stdout, stderr) as process,
        ):
            status = process.wait()
        # A file that cannot be read gives status 2, and the others are migrated all the same.
        if patch.stat().st_size:
            return _differing(sandbox.project, {**base, **_apply(patch, sandbox.project, base)})
        if status not in (0, 1):
            said = errors.read_text(errors="replace").strip().splitlines()
            raise CannotRun("\n".join(["amp-migrate failed:", *said[-5:]]))
    return base


def _differing(project: Path, changes: Changes) -> Changes:
    return {
        name: content
        for name, content in changes.items()
        if not (project / name).is_file() or content != (project / name).read_bytes()
    }


def _apply(patch: Path, project: Path, base: Changes) -> Changes:
    with tempfile.TemporaryDirectory(dir=patch.parent) as name:
        folder = Path(name)
        _git(folder, "init", "--quiet")
        listed = _git(folder, "apply", "--numstat", "-z", str(patch)).split(b"\0")[:-1]
        names = [os.fsdecode(entry.split(b"\t", 2)[2]) for entry in listed]
        for path in names:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            if path in base:
                (folder / path).write_bytes(base[path])
            elif (project / path).is_file():
                shutil.copyfile(project / path, folder / path)
            else:
                raise CannotRun(
                    f"The migration changes {path}, which is outside {project}. "
                    "Give --project a folder that holds both."
                )
        _git(folder, "-c", "core.autocrlf=false", "apply", "--whitespace=nowarn", str(patch))
        return {path: (folder / path).read_bytes() for path in names}


def _git(folder: Path, *arguments: str) -> bytes:
    if shutil.which("git") is None:
        raise CannotRun("verify needs git, which is not on PATH.")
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
