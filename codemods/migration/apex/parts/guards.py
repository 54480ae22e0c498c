"""Imports that succeed or fail together, and what the code does when they fail."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from codemods.migration.apex.parts import catalogue
from codemods.migration.apex.parts.uses import Import, apex_imports
from codemods.program.module import Module
from codemods.program.scopes import Try, bound_name
from codemods.training.flow import last_name, surroundings

_CATCHES = frozenset({"ImportError", "ModuleNotFoundError", "Exception", "BaseException"})


class Guard(NamedTuple):
    """A ``try`` that catches a failed import, or a ``with suppress(ImportError)``."""

    node: Try | ast.With
    handlers: tuple[ast.ExceptHandler, ...]

    @property
    def stops(self) -> bool:
        """Whether a failure ends the program all the same."""
        return bool(self.handlers) and _stops(self.handlers[0].body[-1])

    @property
    def flags(self) -> set[str]:
        """What the statement assigns or defines, by which later code can tell how it went."""
        names = set()
        for node in ast.walk(self.node):
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                names.add(node.name)
            elif isinstance(node, ast.expr) and isinstance(getattr(node, "ctx", 0), ast.Store):
                names.add(last_name(node))
        return names - {""}


class Group(NamedTuple):
    """Imports that share a statement, a variable or a guard, and so change together."""

    module: Module
    imports: tuple[Import, ...]

    @property
    def guards(self) -> list[Guard]:
        found = (guard_of(self.module, item.statement) for item in self.imports)
        return list(dict.fromkeys(filter(None, found)))

    @property
    def soft_guards(self) -> list[Guard]:
        """The guards after which the program goes on without apex."""
        return [guard for guard in self.guards if not guard.stops]

    @property
    def names(self) -> set[str]:
        return {bound_name(item.alias) or "" for item in self.imports}

    @property
    def flags(self) -> set[str]:
        return {flag for guard in self.soft_guards for flag in guard.flags} - self.names

    @property
    def has_fallback(self) -> bool:
        """Whether the code has its own answer to a missing apex, for everything that it uses."""
        used = [item for item in self.imports if item.uses]
        return bool(used) and all(self._falls_back(item) for item in used)

    @property
    def uses_removed_part(self) -> bool:
        return any(
            catalogue.is_removed(name)
            for item in self.imports
            for name in (item.dotted, *(use.dotted for use in item.uses))
        )

    def _falls_back(self, item: Import) -> bool:
        module, guard = self.module, guard_of(self.module, item.statement)
        if guard is None or guard.stops:
            return False
        if all(module.contains(guard.node, use.node) for use in item.uses):
            return True
        rivals = module.bindings(bound_name(item.alias) or "", item.alias)
        ours = {other.alias for other in self.imports}
        return any(node not in ours and not _is_placeholder(module, node) for node in rivals)


def groups(module: Module) -> Iterator[Group]:
    pending = apex_imports(module)
    ties = {item.alias: _ties(module, item) for item in pending}
    while pending:
        members = [pending.pop(0)]
        for member in members:
            joined = [other for other in pending if ties[other.alias] & ties[member.alias]]
            pending = [other for other in pending if other not in joined]
            members += joined
        yield Group(module, tuple(sorted(members, key=lambda item: item.alias.lineno)))


def guard_of(module: Module, statement: ast.stmt) -> Guard | None:
    inner: ast.AST = statement
    for outer in surroundings(module, statement):
        if isinstance(outer, Try) and inner in outer.body:
            if handlers := tuple(h for h in outer.handlers if not h.type or _catches(h.type)):
                return Guard(outer, handlers)
        elif isinstance(outer, ast.With) and any(map(_catches, outer.items)):
            return Guard(outer, ())
        inner = outer
    return None


def _ties(module: Module, item: Import) -> set[object]:
    name, guard = bound_name(item.alias) or "", guard_of(module, item.statement)
    variable = (module.scope(item.alias).owner(name), name) if name != "*" else item.alias
    return {item.statement, variable, guard.node if guard else item.statement}


def _catches(node: ast.AST) -> bool:
    return any(last_name(part) in _CATCHES for part in ast.walk(node))


def _stops(statement: ast.stmt) -> bool:
    match statement:
        case ast.Raise() | ast.Assert(ast.Constant(False)):
            return True
        case ast.Expr(ast.Call(func)):
            return bool(re.fullmatch("_?exit|quit", last_name(func)))
    return False


def _is_placeholder(module: Module, binding: ast.AST) -> bool:
    """``FusedAdam = None`` only keeps the name bound."""
    value = getattr(module.parent(binding), "value", None)
    return isinstance(binding, ast.Name) and isinstance(value, ast.Constant)
