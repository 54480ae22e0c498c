"""The changes of a run as one patch."""

from __future__ import annotations

import os
from pathlib import Path

from codemods.engine.outcome import Change, Outcome
from codemods.files import diff


def as_patch(outcome: Outcome) -> bytes:
    return b"".join(
        diff.patch(_name(change), change.before.encode(), change.after.encode())
        for change in outcome.changes
    )


def _name(change: Change) -> bytes:
    """``git apply`` follows neither links nor ``..``, so name the real file from above it."""
    real = Path(os.path.realpath(change.before.path))
    bases = (Path.cwd(), Path(os.path.realpath(change.root)), Path(real.anchor))
    base = next(base for base in bases if real.is_relative_to(base))
    return os.fsencode(real.relative_to(base).as_posix())
