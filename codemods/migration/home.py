"""The folder of a script's own project, which in a monorepo is not the top one."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator
from pathlib import Path

from codemods.files.notebook import file_of
from codemods.program.program import Program
from codemods.program.project import Project
from codemods.program.syntax import last_name
from codemods.torch_api import precision

#: These load a module, or an object of one, by its name or its path.
_IMPORTERS = """SourceFileLoader __import__ exec import_module instantiate load_source locate
run_path spec_from_file_location""".split()
_MARKERS = ("README.md", "README.rst", "pyproject.toml", "requirements.txt", "setup.py")
_LAUNCH_SUFFIXES = tuple(
    """.bash .bat .cfg .conf .gin .ini .json .jsonnet .pbs .ps1 .sbatch .sh .slurm .sub .toml .yaml
    .yml Dockerfile Makefile""".split()
)
#: A larger file holds data.
_MAX_BYTES = 200_000
#: A file that holds none of these runs under autocast as it did under apex.
_HAZARDS = (
    *(f"{name}(" for name in precision.LOWERED_BY_AUTOCAST),
    *(f".{name}(" for name in (*precision.FLOAT_UNDER_APEX, *precision.WRITES)),
    *"BCELoss binary_cross_entropy( masked_fill autocast sparse= .backward( _hook(".split(),
    "def backward(",
)


def home_of(path: Path, project: Project) -> Path:
    above = project.folders_from(file_of(path).parent)
    marked = (folder for folder in above if any((folder / name).exists() for name in _MARKERS))
    return next(marked, project.root)


def launch_files(home: Path) -> Iterator[tuple[Path, str]]:
    """The shell scripts and config files below a folder, with their text."""
    for folder, children, names in os.walk(home):
        children[:] = sorted(c for c in children if c[0] != "." and c != "site-packages")
        for path in (
            Path(folder, name) for name in sorted(names) if name.endswith(_LAUNCH_SUFFIXES)
        ):
            if path.is_file() and os.access(path, os.R_OK) and path.stat().st_size < _MAX_BYTES:
                yield path, path.read_text(encoding="utf-8", errors="replace")


def with_computed_imports(program: Program) -> Program:
    """With the files that a computed import may load, if autocast may run them differently."""
    project = program.project
    calls = (program.call_of(node) for name in _IMPORTERS for node in program.named(name))
    found = (call for call in calls if call and program.qualified(call.func))
    places = {place for call in found if (place := _searched(call, program))}
    paths = (p for p in project.paths if not places.isdisjoint([p, *p.parents])) if places else ()
    loaded = [
        source.path
        for source in project.readable(paths)
        if any(word in source.text for word in _HAZARDS) and "scale_loss" not in source.text
    ]
    return Program(project, program.seeds, loaded) if loaded else program


def _searched(call: ast.Call, program: Program) -> Path | None:
    """The file or folder that holds whatever a call imports. None if that is a library."""
    project, importer = program.project, program.module(call).path
    match call.args[0] if call.args and "import" in last_name(call) else None:
        case ast.Constant(str(name)):
            pass
        case (
            ast.BinOp(left=ast.Constant(str(start)))
            | ast.JoinedStr([ast.Constant(str(start)), *_])
            | ast.Call(ast.Attribute(ast.Constant(str(start)), "format"))
        ) if match := re.match(r"\w[\w.]*(?=\.)", start):
            name = match[0]
        case _:
            return home_of(importer, project)
    found = project.locate(importer, name.lstrip("."), len(name) - len(name.lstrip(".")))
    return found.parent if found and found.stem == "__init__" else found
