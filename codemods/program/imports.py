"""Who imports a library, how new code can name it, and where an import of it would go."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from pathlib import Path

from codemods.edits import Edit, Insert
from codemods.program.module import Module
from codemods.program.names import import_path, qualified, within
from codemods.program.project import Project
from codemods.program.scopes import bound_name


def files_importing(project: Project, library: str) -> Iterator[Path]:
    """A file that names the library and does not parse may import it, and so counts."""
    for path in project.containing(library):
        module = project.try_module(path)
        paths = (import_path(module, a) for a in module.nodes(ast.alias)) if module else [library]
        if any(within(dotted, library) for dotted in paths):
            yield path


def library_name(
    project: Project, module: Module, library: str, at: ast.AST
) -> tuple[str, list[Edit]]:
    """The name that means a top-level ``library`` at ``at``, and the edits that make it so."""
    for alias in module.nodes(ast.alias):
        name = bound_name(alias)
        if name is None or alias.name.partition(".")[0] != library:
            continue
        if qualified(project, module, alias) == library and _is_certain(module, alias, name, at):
            return name, []
    name = library
    while any(
        qualified(project, module, node) != library for node in module.bindings(name, at)
    ) or (module.scope(at).owner(name) not in (None, module.index.top)):
        name += "_"
    code = f"import {library}" if name == library else f"import {library} as {name}"
    return name, [add_import(module, code, at)]


def add_import(module: Module, code: str, at: ast.AST) -> Insert:
    """Put an import among those at the top of the file, and in any case above ``at``."""
    body = module.tree.body
    line = getattr(at, "lineno", 0)
    imports = [s for s in body if isinstance(s, ast.Import | ast.ImportFrom) and s.lineno < line]
    for statement in imports:
        origin = statement.names[0].name if isinstance(statement, ast.Import) else statement.module
        if (origin or "").partition(".")[0] in ("apex", "torch"):
            return Insert(statement, code)
    if imports:
        return Insert(imports[-1], code, after=True)
    if ast.get_docstring(module.tree) is not None:
        return Insert(body[0], code, after=True)
    return Insert(body[0], code)


def _is_certain(module: Module, alias: ast.alias, name: str, at: ast.AST) -> bool:
    """Whether the import has run, and nothing else has taken its name, when ``at`` runs."""
    bindings = module.bindings(name, at)
    if alias not in bindings or not all(isinstance(node, ast.alias) for node in bindings):
        return False
    statement = module.statement(alias)
    block = module.block(statement)
    later = block[block.index(statement) + 1 :]
    if block is module.tree.body and module.function(at) is not None:
        return True
    return any(node in later for node in (at, *module.ancestors(at)))
