"""What a notebook's own text does not show: the files that share its variables."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from codemods.files.notebook import Notebook, is_notebook
from codemods.files.source import Source
from codemods.program.project import Project

#: With one of these, a notebook can be imported or run from plain Python.
_LOADERS = ("import_ipynb", "ipynb.fs", "nbimporter", "importnb", "run_line_magic")


class _Run(NamedTuple):
    """A ``%run`` or ``%load``."""

    #: None if a variable names the file.
    stem: str | None
    is_script: bool
    #: A script that is simply run sees none of the notebook's variables, and leaves its own there.
    shares_variables: bool

    def may_mean(self, path: Path) -> bool:
        return self.stem in (None, path.stem) and self.is_script != is_notebook(path)


def sharing_variables(project: Project, path: Path) -> str | None:
    """Why code that no import leads to may set or use the variables of a file, if it may."""
    source = project.source(path)
    if any(run.shares_variables for run in _runs(source)):
        return f"{path.name} runs another file in its own namespace"
    others = (p for p in project.paths if p != path and (is_notebook(path) or is_notebook(p)))
    for other in project.readable(others):
        runs = [run for run in _runs(other) if run.may_mean(path)]
        loads = is_notebook(path) and any(word in other.text for word in _LOADERS)
        if (
            (loads and path.stem in other.text)
            or any(run.shares_variables for run in runs)
            or (runs and _takes_variables(project, other.path, path))
        ):
            return f"{other.path.name} runs {path.name} and may use its variables"
    return None


def _runs(source: Source) -> Iterator[_Run]:
    for command in source.magics.commands.values() if isinstance(source, Notebook) else ():
        if found := re.match(r"""%?(run|load)((?: +-\w+)*) +("[^"]*"|'[^']*'|\S+)""", command.text):
            name = Path(found[3].strip("\"'"))
            is_script = name.suffix == ".py" or "-m" in found[2]
            stem = None if re.search(r"[${]", name.name) else name.stem
            yield _Run(stem, is_script, not is_script or "i" in found[2] or found[1] == "load")


def _takes_variables(project: Project, notebook: Path, script: Path) -> bool:
    user, owner = project.try_module(notebook), project.try_module(script)
    if user is None or owner is None:
        return True
    unbound = (name.id for name in user.nodes(ast.Name) if not user.bindings(name.id, name))
    return not owner.index.top.bindings.keys().isdisjoint(unbound)
