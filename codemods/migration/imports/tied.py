"""Imports that succeed or fail together, and what the code does when they fail."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from codemods.migration.imports import catalogue
from codemods.migration.imports.catalogue import is_amp
from codemods.migration.imports.guards import Guard, guard_of, guards_of, stops
from codemods.migration.imports.uses import Import, apex_imports
from codemods.program.calls import Calls
from codemods.program.conditions import branches, conjuncts
from codemods.program.module import Module
from codemods.program.program import Program, spelled
from codemods.program.scopes import Function, bound_name
from codemods.program.syntax import argument, is_store, last_name


class TiedImports(NamedTuple):
    """Imports that share a statement, a variable or a guard, and so change together."""

    program: Program
    module: Module
    imports: tuple[Import, ...]

    @property
    def guards(self) -> list[Guard]:
        return guards_of(self.program, self.aliases)

    @property
    def aliases(self) -> list[ast.alias]:
        return [item.alias for item in self.imports]

    @property
    def soft_guards(self) -> list[Guard]:
        """The guards after which the program goes on without apex."""
        return [guard for guard in self.guards if not stops(self.program, guard.fallback)]

    @property
    def flags(self) -> set[str]:
        """What its guards assign or define, by which later code can tell how the import went."""
        nodes = [node for guard in self.soft_guards for node in ast.walk(guard.node)]
        defined = {node.name for node in nodes if isinstance(node, ast.ClassDef | Function)}
        defined.update(map(last_name, filter(is_store, nodes)))
        return defined - {"", *map(bound_name, self.aliases)}

    @property
    def is_probe(self) -> bool:
        """Whether it is only there to find out if apex is installed."""
        if not self.soft_guards or any(item.uses or item.parts for item in self.imports):
            return False
        return bool(self.flags) or self.module.function(self.imports[0].alias) is not None

    @property
    def has_fallback(self) -> bool:
        """Whether the code has its own answer to a missing apex, for everything that it uses."""
        used = [item for item in self.imports if item.uses or self._is_rebound(item)]
        return bool(used) and all(self._falls_back(item) for item in used)

    @property
    def uses_removed_part(self) -> bool:
        return any(
            catalogue.is_removed(name)
            for item in self.imports
            for name in (item.dotted, *(use.dotted for use in item.uses))
        )

    @property
    def is_settled(self) -> bool:
        """Whether the code does the right thing both with a current apex and without one."""
        return self.is_probe or (self.has_fallback and not self.uses_removed_part)

    def _falls_back(self, item: Import) -> bool:
        module, guard = self.module, guard_of(self.program, item.alias)
        if guard is None or guard not in self.soft_guards:
            return False
        is_inside = all(module.contains(guard.node, use.node) for use in item.uses)
        is_switched = bool(item.gaps) and all(self._is_switched(use.node) for use in item.uses)
        return is_inside or self._is_rebound(item) or (is_switched and not is_amp(item.gaps[0]))

    def _is_switched(self, node: ast.AST, may_ask_callers: bool = True) -> bool:
        """Whether it runs only under a test of the guard's flag, whose other arm goes on."""
        program = self.program
        for branch, holds in branches(program, node):
            tested = (last_name(test) for test, _ in conjuncts(branch.test, holds))
            other = branch.orelse if holds else branch.body
            if self.flags.intersection(tested) and not (
                isinstance(other, list) and stops(program, other)
            ):
                return True
        function = self.module.function(node)
        callers = self.module.named(function.name) if function and may_ask_callers else []
        return bool(callers) and all(self._is_switched(caller, False) for caller in callers)

    def _is_rebound(self, item: Import) -> bool:
        module = self.module
        rivals = module.bindings(bound_name(item.alias) or "", item.alias)
        return any(
            node not in self.aliases and not _is_placeholder(module, node) for node in rivals
        )


def tied_imports(program: Program, module: Module) -> Iterator[TiedImports]:
    pending = apex_imports(program.project, module)
    ties = {item.alias: _ties(program, item) for item in pending}
    while pending:
        members = [pending.pop(0)]
        for member in members:
            joined = [other for other in pending if ties[other.alias] & ties[member.alias]]
            pending = [other for other in pending if other not in joined]
            members += joined
        members.sort(key=lambda item: item.alias.lineno)
        yield TiedImports(program, module, tuple(members))


def imports_by_name(program: Program, module: Module) -> Iterator[tuple[ast.Call, str]]:
    """Each ``import_module("amp_C")`` and the like that the program cannot do without."""
    names = (node for word in ("import_module", "__import__") for node in spelled(module, word))
    for call in filter(None, map(module.call_of, names)):
        given = argument(call, "name", 0)
        if given is None or _may_fail(program, call):
            continue
        for source in program.nearby.cached(Calls).sources(given):
            name = str(source.value) if isinstance(source, ast.Constant) else ""
            if catalogue.is_apex(name) and not program.project.locate(module.path, name):
                yield call, name


def _may_fail(program: Program, call: ast.Call) -> bool:
    """Whether a fallback stands around it, or around a use of its function or class."""
    module = program.module(call)
    owners = (o for o in module.ancestors(call) if isinstance(o, ast.ClassDef | Function))
    places = [call, *(use for owner in owners for use in module.named(owner.name))]
    guards = filter(None, (guard_of(program, place) for place in places))
    return any(not stops(program, guard.fallback) for guard in guards)


def _ties(program: Program, item: Import) -> set[object]:
    name, guard = bound_name(item.alias) or "", guard_of(program, item.alias)
    scope = program.module(item.alias).scope(item.alias)
    variable = (scope.owner(name), name) if name != "*" else item.alias
    return {item.statement, variable, guard.node if guard else item.statement}


def _is_placeholder(module: Module, binding: ast.AST) -> bool:
    """``FusedAdam = None`` only keeps the name bound."""
    value = getattr(module.parent(binding), "value", None)
    return isinstance(binding, ast.Name) and isinstance(value, ast.Constant)
