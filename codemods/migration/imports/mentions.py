"""Point at the comments, messages and install commands that still speak of apex."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from codemods.findings import Finding
from codemods.program.module import Module
from codemods.program.project import Project

_CODE = "APEX003"
_WORD = re.compile(r"(?i)(?<![a-z_])apex(?![a-z_])")
_INSTALLERS = """
    requirements*.txt requirements/*.txt environment*.y*ml setup.py setup.cfg pyproject.toml
    Dockerfile* */Dockerfile* *.sh */*.sh README.md INSTALL.md
""".split()
_INSTALLS_APEX = re.compile(
    r"""(?ix)
    ^[\s\-"']*apex\s*(?:["'<>=~,@]|$)
    | ^[^\#]*(?:git[\s+].*github\.com/nvidia/apex | (?:pip3?|conda)\s+install.*\bapex\b)
    """
)
#: The message for prose, which changes nothing in how the code runs.
TEXT = "this text still speaks of apex"
_INSTALL = (
    "this installs apex; drop it once no import of apex is left (PyPI's `apex` is not NVIDIA's)"
)


def speaks_of_apex(text: str) -> bool:
    return bool(_WORD.search(text))


def in_module(module: Module) -> Iterator[Finding]:
    source = module.source
    lines = {
        node.lineno
        for node in module.nodes(ast.Constant)
        if isinstance(node.value, str) and " " in node.value and speaks_of_apex(node.value)
    }
    lines.update(line for (line, _), text in module.comments.items() if speaks_of_apex(text))
    yield from (Finding(module.path, line, 1, _CODE, TEXT) for line in lines)
    for line in range(1, len(source.lines) + 1):
        if speaks_of_apex(source.command(line) or ""):
            yield Finding(module.path, line, 1, _CODE, _INSTALL)


def in_installers(project: Project, script: Path) -> Iterator[Finding]:
    """Look in each folder from a migrated script up to the root of its project."""
    folders = [folder for folder in script.parents if folder.is_relative_to(project.root)]
    for path in {path for folder in folders for name in _INSTALLERS for path in folder.glob(name)}:
        if path.parent not in folders and not set(path.parent.glob("*.py")) <= set(project.paths):
            continue  # Another project.
        with suppress(OSError):
            lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
            for number, line in enumerate(lines, start=1):
                if _INSTALLS_APEX.search(line):
                    yield Finding(path, number, 1, _CODE, _INSTALL)
