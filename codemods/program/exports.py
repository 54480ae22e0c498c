"""Which other files take a name from this one."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from pathlib import Path

from codemods.files.notebook import is_notebook
from codemods.program.module import Module
from codemods.program.names import resolve
from codemods.program.notebooks import sharing_variables
from codemods.program.program import Program
from codemods.program.project import Project
from codemods.program.scopes import bound_name
from codemods.program.syntax import is_constant, last_name


def importers(project: Project, origin: Path, name: str) -> Iterator[Module]:
    """The files that may read ``name`` from one file, directly or through others."""
    origins = [origin]
    for path in origins:
        for other in _parsed_importers(project, path, name, "*"):
            if other.path not in origins and _takes(project, other, path, name):
                origins.append(other.path)
                if other.named(name) or name in other.index.top.bindings:
                    yield other


def is_used_outside(project: Project, module: Module, binding: ast.AST) -> bool:
    """Whether another file may count on the name that a node binds in this one."""
    name, scope = bound_name(binding), module.scope(binding)
    if name is None or name == "*" or scope.owner(name) is not module.index.top:
        return scope.is_class
    if module.path.stem == "__init__" or _is_listed(module, name):
        return True
    if sharing_variables(project, module.path):
        return True
    is_looked_up = name[0].isupper() and _is_looked_up(project, module)
    return is_looked_up or any(importers(project, module.path, name))


def is_read_elsewhere(program: Program, tree: ast.Module, name: str) -> bool:
    """Whether a function, another file or a notebook's later cell may read a global."""
    module = program.module(tree)
    if is_notebook(module.path) or any(map(module.function, module.named(name))):
        return True
    return any(is_used_outside(program.project, module, b) for b in module.bindings(name, tree)[:1])


def is_unused(program: Program, alias: ast.alias) -> bool:
    """Whether nothing reads what an import binds, not even an annotation in quotes."""
    module, name = program.module(alias), bound_name(alias) or "*"
    if name == "*" or any(isinstance(node, ast.Name) for node in module.named(name)):
        return False
    texts = (node for node in module.nodes(ast.Constant) if isinstance(node.value, str))
    is_quoted = any(
        name in str(t.value) and not isinstance(module.parent(t), ast.Expr) for t in texts
    )
    return not (is_quoted or is_used_outside(program.project, module, alias))


def _parsed_importers(project: Project, path: Path, *words: str) -> Iterator[Module]:
    for other in sorted(project.importers_of(path)):
        if any(word in project.source(other).text for word in words):
            yield project.module(other)


def _takes(project: Project, module: Module, origin: Path, name: str) -> bool:
    for statement in module.nodes(ast.ImportFrom):
        if {name, "*"} & {alias.name for alias in statement.names} and (
            project.locate(module.path, statement.module or "", statement.level) == origin
        ):
            return True
    owners = (node.value for node in module.named(name) if isinstance(node, ast.Attribute))
    return any(origin in resolve(project, module, owner) for owner in owners)


def _is_looked_up(project: Project, module: Module) -> bool:
    """Whether something picks a name of this file by a string, as a factory of optimizers does."""
    callees = (call.func for call in module.nodes(ast.Call) if isinstance(call.func, ast.Name))
    if any(callee.id in ("eval", "globals", "locals") for callee in callees):
        return True
    keys = (
        item.slice for item in module.nodes(ast.Subscript) if last_name(item.value) == "modules"
    )
    if "__name__" in map(last_name, keys):
        return True
    for other in _parsed_importers(project, module.path, "getattr", "__dict__"):
        calls = filter(None, map(other.call_of, other.named("getattr")))
        owners = [owner for call in calls for owner in call.args[:1]]
        owners += [n.value for n in other.named("__dict__") if isinstance(n, ast.Attribute)]
        if any(module.path in resolve(project, other, owner) for owner in owners):
            return True
    return False


def _is_listed(module: Module, name: str) -> bool:
    lists = map(module.statement, module.named("__all__"))
    return any(is_constant(node, name) for statement in lists for node in ast.walk(statement))
