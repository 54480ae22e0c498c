"""Point at the places that still install apex."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from codemods.findings import Finding

_FILES = (
    "requirements*.txt",
    "environment*.yml",
    "setup.py",
    "setup.cfg",
    "pyproject.toml",
    "Dockerfile",
)
_APEX = re.compile(r"""(?i)^[\s\-"']*apex(?:["'\s<>=~,@]|$)|^[^#]*github\.com/nvidia/apex""")
_MESSAGE = "drop this requirement once no import of apex is left; PyPI's `apex` is not NVIDIA's"


def requirement_notes(root: Path, script: Path) -> Iterator[Finding]:
    """Look in each folder from a migrated script up to the root of its project."""
    folders = [folder for folder in script.parents if folder.is_relative_to(root)]
    for path in sorted(path for folder in folders for name in _FILES for path in folder.glob(name)):
        try:
            lines = path.read_text(encoding="utf-8", errors="replace").splitlines()
        except OSError:
            continue
        for number, line in enumerate(lines, start=1):
            if _APEX.search(line):
                yield Finding(path, number, 1, "APEX003", _MESSAGE)
