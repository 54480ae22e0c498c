"""Where the added module goes, so that every file which needs it imports the same one.

Which folders are on ``sys.path`` is read from the imports that already work.
"""

from __future__ import annotations

import ast
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from codemods.edits import Insert
from codemods.files.notebook import file_of, is_notebook
from codemods.migration.native.spelling import Spelling
from codemods.migration.obstacle import Obstacle
from codemods.program.imports import add_import
from codemods.program.module import Module
from codemods.program.program import closure
from codemods.program.project import Project, module_at
from codemods.program.syntax import position

#: The name of the module, and of the one object in it.
NAME = "mixed_precision"
_IMPORTS = ast.Import | ast.ImportFrom
_STEMS = (NAME, "native_mixed_precision")


class _Route(NamedTuple):
    """A folder on ``sys.path``. An installed ``package`` shows nothing else of it to be there."""

    base: Path
    package: str = ""


def provide(source: str, users: Sequence[ast.AST], spelling: Spelling) -> dict[Module, str]:
    """Add the module and its imports. Returns the name of its object in each file."""
    patch, program = spelling.patch, spelling.patch.program
    first = {program.module(node): node for node in sorted(users, key=position, reverse=True)}
    names = {module: patch.helper_name(NAME, node) for module, node in first.items()}
    [(module, node), *others] = first.items()
    if not others and (is_notebook(module.path) or not spelling.options.may_add_files):
        code = _as_definitions(source).replace(f"\n{NAME} = ", f"\n{names[module]} = ")
        patch.define(NAME, code, node)
        return names
    found = _folder(list(first), program.project) if spelling.options.may_add_files else None
    if found is None:
        raise Obstacle(
            users[0],
            f"this loop needs a module {NAME}.py, and no folder is seen from which "
            f"{', '.join(sorted(module.path.name for module in first))} could all import it",
        )
    folder, packages = found
    stem = next((s for s in _STEMS if _is_free(folder, s, source)), None)
    if stem is None:
        raise Obstacle(users[0], f"this loop needs a module {NAME}.py, and that name is taken")
    if not (path := folder / f"{stem}.py").exists():
        patch.new_files[path] = source
        patch.explain(path, "scales losses and skips steps for loops that GradScaler does not fit")
    for module, node in first.items():
        alias = "" if names[module] == NAME else f" as {names[module]}"
        dotted = _relative(module, folder, packages) or "".join(f"{name}." for name in packages)
        patch.add(_import(module, f"from {dotted}{stem} import {NAME}{alias}", node))
    return names


def _import(module: Module, code: str, at: ast.AST) -> Insert:
    """Below the last import at the top, since ``sys.path`` may be set among them."""
    line = min([getattr(at, "lineno", 0), *(s.lineno for s in module.tree.body if _defines(s))])
    above = [s for s in module.tree.body if isinstance(s, _IMPORTS) and s.lineno < line]
    return Insert(above[-1], code, after=True) if above else add_import(module, code, at)


def _defines(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.FunctionDef | ast.ClassDef)


def _as_definitions(source: str) -> str:
    """The module without its docstring, as part of another file."""
    return source.split('"""', 2)[2].lstrip()


def _is_free(folder: Path, stem: str, source: str) -> bool:
    """Whether nothing has that name, or an earlier migration's module does."""
    found = module_at(folder, [stem])
    if found is None or found.is_dir():
        return found is None
    return source.partition("\n")[0] in found.read_text(encoding="utf-8", errors="replace")


def _folder(users: Sequence[Module], project: Project) -> tuple[Path, tuple[str, ...]] | None:
    """The folder, and the packages that lead to it. A package keeps it inside, to ship with it."""
    routes = [set(_routes(module, project)) for module in users]
    homes = [file_of(module.path).parent for module in users]
    nearby = {folder for home in homes for folder in project.folders_from(home)}

    shared = Path(os.path.commonpath([_top_package(home) for home in homes]))

    def rank(folder: Path) -> tuple[object, ...]:
        return not (folder / f"{NAME}.py").exists(), folder != shared, len(folder.parts), folder

    for folder in sorted(nearby, key=rank):
        spellings = [{*filter(_is_name, (_packages(folder, r) for r in own))} for own in routes]
        if common := set.intersection(*spellings):
            return folder, min(common, key=len)
    return None


def _top_package(folder: Path) -> Path:
    """The folder itself, if it is no package."""
    while (folder / "__init__.py").is_file() and (folder.parent / "__init__.py").is_file():
        folder = folder.parent
    return folder


def _packages(folder: Path, route: _Route) -> tuple[str, ...]:
    is_inside = folder.is_relative_to(route.base / route.package)
    return folder.relative_to(route.base).parts if is_inside else ("",)


def _is_name(packages: tuple[str, ...]) -> bool:
    return all(name.isidentifier() for name in packages)


def _routes(module: Module, project: Project) -> Iterator[_Route]:
    """Those that the file, and the files that import it, are seen to rely on."""
    for path in closure([module.path], project.importers_of):
        if not (file := project.try_module(path)):
            continue
        folder = file_of(path).parent
        is_relative = any(statement.level for statement in file.nodes(ast.ImportFrom))
        own = list(_imports(file, project))
        is_module = is_relative or not (own or "__main__" in file.source.text)
        if (folder / "__init__.py").is_file() and is_module:
            own.append(_Route(_top_package(folder).parent, _top_package(folder).name))
        is_in_package = (folder / "__init__.py").is_file() and bool(own)
        if not (is_relative or is_in_package or project.importers_of(path)):
            own.append(_Route(folder))
        yield from own


def _imports(module: Module, project: Project) -> Iterator[_Route]:
    dotted = [alias.name for statement in module.nodes(ast.Import) for alias in statement.names]
    dotted += (s.module for s in module.nodes(ast.ImportFrom) if s.module and not s.level)
    for name in dotted:
        if found := project.locate(module.path, name):
            found = found.parent if found.stem == "__init__" else found
            top, *below = name.split(".")
            base = found.parents[len(below)]
            is_beside = (found.is_file() and not below) or base == file_of(module.path).parent
            yield _Route(base, "" if is_beside else top)


def _relative(module: Module, folder: Path, packages: tuple[str, ...]) -> str:
    """The dots and packages of a relative import, in a file that has such imports."""
    if not (packages and any(statement.level for statement in module.nodes(ast.ImportFrom))):
        return ""
    for level, above in enumerate(module.path.parents, start=1):
        if folder.is_relative_to(above):
            down = folder.relative_to(above).parts
            return "." * level + "".join(f"{n}." for n in down) if len(down) < len(packages) else ""
    return ""
