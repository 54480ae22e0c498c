"""Which other files take a name from this one."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from codemods.analysis.module import Module
from codemods.analysis.names import resolve
from codemods.analysis.scopes import bound_name


def importers(module: Module, name: str) -> Iterator[Module]:
    """The other files that may take ``name`` from this one: they spell it and import from here."""
    path, project = module.path, module.project
    place = re.escape(path.parent.name if path.stem == "__init__" else path.stem)
    package = re.escape(path.parent.name)
    imports = re.compile(
        rf"(?:from|import)[ \t][^\n]*\b{place}\b|from[ \t]+(?:\.+|[\w.]*\b{package})[ \t]"
    )
    for other in project.search(re.escape(name)):
        is_near = other != path and imports.search(project.source(other).text)
        if is_near and (found := project.try_module(other)):
            yield found


def is_used_outside(module: Module, alias: ast.alias) -> bool:
    """Whether another file may count on the name that an import binds in this one."""
    name, project = bound_name(alias), module.project
    if name is None or module.scope(alias).owner(name) is not module.index.top:
        return module.scope(alias).is_class
    if module.path.stem == "__init__" or _is_listed(module, name):
        return True
    if any(_takes(other, module, name) for other in importers(module, name)):
        return True
    if not any(project.search(rf"{re.escape(module.path.stem)}[ \t]+import[ \t]*\*")):
        return False
    # Star imports chain, so any file that has the name from nowhere may have it from here.
    others = (project.try_module(path) for path in project.search(re.escape(name)))
    return any(other and _reads_unbound(other, name) for other in others)


def _is_listed(module: Module, name: str) -> bool:
    lists = (module.statement(node) for node in module.nodes(ast.Name) if node.id == "__all__")
    return any(getattr(node, "value", None) == name for s in lists for node in ast.walk(s))


def _reads_unbound(module: Module, name: str) -> bool:
    return any(n.id == name and not module.bindings(name, n) for n in module.nodes(ast.Name))


def _takes(other: Module, module: Module, name: str) -> bool:
    for statement in other.nodes(ast.ImportFrom):
        if any(alias.name == name for alias in statement.names):
            origin = other.project.locate(other.path, statement.module or "", statement.level)
            if origin == module.path:
                return True
    attributes = (node for node in other.nodes(ast.Attribute) if node.attr == name)
    return any(module.path in resolve(other, node.value) for node in attributes)
