"""What a name means, through aliases, star imports and the project's own modules."""

from __future__ import annotations

import ast
import builtins
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

from codemods.program.module import Module
from codemods.program.project import Project, module_at
from codemods.program.syntax import position


class Definition(NamedTuple):
    """A def, a class, a parameter or an assigned name, in one of the project's files."""

    module: Module
    node: ast.AST


#: A dotted name outside the project, a module of the project, or something defined in one.
Meaning: TypeAlias = str | Path | Definition

_Seen: TypeAlias = frozenset[ast.AST]


def resolve(project: Project, module: Module, node: ast.AST) -> list[Meaning]:
    """Everything that a name, a dotted name or one name of an import may mean."""
    attributes = []
    while isinstance(node, ast.Attribute):
        attributes.append(node.attr)
        node = node.value
    if isinstance(node, ast.alias):
        meanings = list(_imported(project, module, node, frozenset()))
    elif isinstance(node, ast.Name):
        meanings = list(_variable(project, module, node.id, node, frozenset()))
        if not meanings and hasattr(builtins, node.id):
            meanings = [f"builtins.{node.id}"]
    else:
        return []
    for name in reversed(attributes):
        meanings = [m for old in meanings for m in _member(project, old, name, frozenset())]
    return list(dict.fromkeys(without_clone(m) if isinstance(m, str) else m for m in meanings))


def without_clone(dotted: str) -> str:
    """A clone of apex's repository is a folder ``apex`` with the package ``apex`` in it."""
    return re.sub(r"^.*\bapex\.apex\b", "apex", dotted) if "apex.apex" in dotted else dotted


def qualified(project: Project, module: Module, node: ast.AST) -> str | None:
    """The library name behind a node: ``th.split`` gives ``torch.split``, ``len`` ``builtins.len``.

    An import wins over other bindings of the name, such as the ``amp = None`` of a guard.
    """
    return next((m for m in resolve(project, module, node) if isinstance(m, str)), None)


def within(name: str | None, package: str) -> bool:
    return name is not None and (name == package or name.startswith(f"{package}."))


def import_path(module: Module, alias: ast.alias) -> str:
    """The dotted path that one name of an import spells out, with its leading dots."""
    statement = module.statement(alias)
    if not isinstance(statement, ast.ImportFrom):
        return without_clone(alias.name)
    dotted = ".".join(filter(None, [statement.module, alias.name]))
    return without_clone("." * statement.level + dotted)


def _variable(
    project: Project, module: Module, name: str, at: ast.AST, seen: _Seen
) -> Iterator[Meaning]:
    bindings = module.bindings(name, at)
    for node in bindings:
        if isinstance(node, ast.alias):
            yield from _imported(project, module, node, seen)
        else:
            yield Definition(module, node)
    if not bindings:
        yield from _starred(project, module, name, seen, may_guess=True)
    elif _star_may_follow(module, name, bindings):
        yield from _starred(project, module, name, seen, may_guess=False)


def _star_may_follow(module: Module, name: str, bindings: list[ast.AST]) -> bool:
    """Whether a star import may have the last word on a global, as local settings do."""
    top = module.index.top.bindings
    if "*" not in top or bindings != top.get(name):
        return False
    later = (node for node in bindings if position(node) > position(top["*"][-1]))
    return not any(module.parent(module.statement(node)) is module.tree for node in later)


def _starred(
    project: Project, module: Module, name: str, seen: _Seen, may_guess: bool
) -> Iterator[Meaning]:
    known: list[Meaning] = []
    guesses: list[str] = []
    for alias in reversed(module.index.top.bindings.get("*", [])):
        assert isinstance(alias, ast.alias)
        for origin in _imported(project, module, alias, seen):
            if isinstance(origin, Path):
                known += _member(project, origin, name, seen | {alias})
            elif may_guess and isinstance(origin, str) and _may_export(origin, name):
                guesses.append(f"{origin}.{name}")
    yield from known or guesses


def _may_export(library: str, name: str) -> bool:
    """We cannot read a library, so only the names that matter to us are told apart."""
    if name == "amp":
        return library in ("apex", "apex.amp", "amp_shim", "amp_shim.amp")
    return not hasattr(builtins, name) and name not in ("torch", "apex")


def _imported(project: Project, module: Module, alias: ast.alias, seen: _Seen) -> Iterator[Meaning]:
    """What an import binds. For a star import, the module that it draws from."""
    if alias in seen:
        return
    statement = module.statement(alias)
    if not isinstance(statement, ast.ImportFrom):
        dotted = alias.name if alias.asname else alias.name.partition(".")[0]
        is_own = project.locate(module.path, alias.name) is not None
        yield (is_own and project.locate(module.path, dotted)) or dotted
        return
    dotted = statement.module or ""
    origin = project.locate(module.path, dotted, statement.level) or "." * statement.level + dotted
    if alias.name == "*":
        yield origin
    elif found := list(_member(project, origin, alias.name, seen | {alias})):
        yield from found
    elif isinstance(origin, Path) and origin.is_dir() and not statement.level:
        yield f"{dotted}.{alias.name}"  # A data folder that happens to share a library's name.


def _member(project: Project, owner: Meaning, name: str, seen: _Seen) -> Iterator[Meaning]:
    if isinstance(owner, str):
        yield f"{owner}.{name}"
    elif isinstance(owner, Definition):
        if isinstance(owner.node, ast.ClassDef):
            members = owner.module.index.opened[owner.node].bindings.get(name, [])
            yield from (Definition(owner.module, node) for node in members)
    else:
        module = None if owner.is_dir() else project.try_module(owner)
        found = list(_variable(project, module, name, module.tree, seen)) if module else []
        folder = owner.parent if owner.name == "__init__.py" else owner
        submodule = module_at(folder, [name]) if folder.is_dir() else None
        if submodule and not any(isinstance(m, Definition) for m in found):
            found = [submodule]
        yield from found
