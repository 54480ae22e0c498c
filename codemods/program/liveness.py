"""Which functions a script can come to run at all."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from pathlib import Path

from codemods.program.module import Module
from codemods.program.program import Program, closure
from codemods.program.scopes import Function
from codemods.program.syntax import is_load, last_name, statements_under


def live_functions(program: Program, start: Iterable[ast.AST]) -> list[Function]:
    """The functions that the files of some nodes mention, directly or through others.

    A class brings all its methods. A decorator may put a definition into a registry, and a module
    that is used as a value may give up any of its names.
    """
    loaded = map(program.add, filter(None, map(program.project.try_module, program.loaded)))
    nodes = [*start, *(node for module in loaded for node in _definitions(program, module))]
    paths = closure((program.module(node).path for node in nodes), program.project.imported_by)
    modules = [program.add(m) for m in map(program.project.try_module, paths) if m]
    reached = closure([*nodes, *(m.tree for m in modules)], lambda node: _mentioned(program, node))
    found = (s for node in reached if not isinstance(node, ast.Module) for s in _functions(node))
    return list(dict.fromkeys(found))


def _functions(node: ast.AST) -> Iterator[Function]:
    return (inner for inner in (node, *statements_under(node)) if isinstance(inner, Function))


def _mentioned(program: Program, owner: ast.AST) -> Iterator[ast.AST]:
    module = program.module(owner)
    if isinstance(owner, Function) and isinstance(cls := program.parent(owner), ast.ClassDef):
        yield cls
    for statement in owner.body if isinstance(owner, ast.Module) else [owner]:
        if isinstance(statement, Function | ast.ClassDef) and statement is not owner:
            yield from [statement] if statement.decorator_list else ()
            continue
        for node in ast.walk(statement):
            if not (isinstance(node, ast.Name | ast.Attribute) and is_load(node)):
                continue
            yield from (
                d for d in program.definitions(node) if isinstance(d, Function | ast.ClassDef)
            )
            if isinstance(node, ast.Name) and node.id in ("eval", "globals"):
                yield from _definitions(program, module)
            if last_name(program.parent(node)) in ("", "__dict__", "getattr", "vars"):
                paths = (meaning for meaning in program.resolve(node) if isinstance(meaning, Path))
                for other in filter(None, map(program.project.try_module, paths)):
                    yield from _definitions(program, program.add(other))


def _definitions(program: Program, module: Module) -> Iterator[ast.AST]:
    """What a module, or any that it imports, defines at its top."""
    for path in closure([module.path], program.project.imported_by):
        if other := program.project.try_module(path):
            body = program.add(other).tree.body
            yield from (s for s in body if isinstance(s, Function | ast.ClassDef))
