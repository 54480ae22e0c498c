"""The changes of a run as one patch."""

from __future__ import annotations

import os
from pathlib import Path

from codemods.engine.outcome import Outcome
from codemods.files import diff


def as_patch(outcome: Outcome) -> bytes:
    base = folder_of_patch(outcome)
    return b"".join(
        diff.patch(
            os.fsencode(_real(change.before.path).relative_to(base).as_posix()),
            change.before.encode() if change.before.exists else None,
            change.after.encode(),
        )
        for change in outcome.changes
    )


def folder_of_patch(outcome: Outcome) -> Path:
    """Where the patch applies. ``git apply`` follows neither links nor ``..``."""
    files = [_real(change.before.path) for change in outcome.changes]
    if all(file.is_relative_to(Path.cwd()) for file in files):
        return Path.cwd()
    return Path(os.path.commonpath([*files, *(_real(change.root) for change in outcome.changes)]))


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
