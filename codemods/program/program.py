"""The files of one process, as a single tree in which a node is enough to say where we are."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import TypeAlias, TypeVar, cast

from codemods.findings import FileError
from codemods.program import names
from codemods.program.module import Module
from codemods.program.project import Project
from codemods.program.scopes import Function, bound_name
from codemods.program.syntax import is_load, last_name

#: What a statement runs in: a function, or the top level of a file.
Routine: TypeAlias = Function | ast.Module

KeyT = TypeVar("KeyT", bound=Hashable)
ResultT = TypeVar("ResultT")


class Program:
    def __init__(self, project: Project, paths: Iterable[Path]) -> None:
        self.project = project
        self._paths = sorted(paths)
        self._results: dict[object, object] = {}
        self._owners: dict[ast.AST, Module] = {}
        self._meanings: dict[ast.AST, list[names.Meaning]] = {}
        self._mentions: dict[str, list[Module]] = {}
        self._readers = cache(self._index_readers)
        self.attributes = cache(self._list_attributes)
        self.descendants = cache(self._list_descendants)
        self._families: dict[ast.ClassDef, list[ast.ClassDef]] = {}

    @cached_property
    def texts(self) -> dict[Path, str]:
        return {path: _text(self.project, path) for path in self._paths}

    def cached(self, analysis: Callable[[Program, KeyT], ResultT], key: KeyT) -> ResultT:
        """Run an analysis once for all the rules that need it."""
        if (analysis, key) not in self._results:
            self._results[analysis, key] = analysis(self, key)
        return cast("ResultT", self._results[analysis, key])

    def add(self, module: Module) -> Module:
        if module.tree not in self._owners:
            self._owners.update(dict.fromkeys(module.index.scopes, module))
        return module

    def mentioning(self, word: str) -> list[Module]:
        """The files whose text holds ``word``. Only these are parsed."""
        if word not in self._mentions:
            self._mentions[word] = self._parsed(p for p, text in self.texts.items() if word in text)
        return self._mentions[word]

    def defining(self, name: str) -> list[Module]:
        """The files with a ``def`` of that name."""
        return self._parsed(self._functions.get(name, ()))

    @cached_property
    def _functions(self) -> dict[str, list[Path]]:
        found = defaultdict(list)
        for path, text in self.texts.items():
            for name in set(re.findall(r"def\s+(\w+)", text)):
                found[name].append(path)
        return found

    def _parsed(self, paths: Iterable[Path]) -> list[Module]:
        return [self.add(module) for module in map(self.project.try_module, paths) if module]

    def module(self, node: ast.AST) -> Module:
        return self._owners[node]

    def parent(self, node: ast.AST) -> ast.AST | None:
        return self.module(node).parent(node)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes around ``node`` within its routine, innermost first."""
        for ancestor in self.module(node).ancestors(node):
            if isinstance(ancestor, Routine):
                return
            yield ancestor

    def statement(self, node: ast.AST) -> ast.stmt:
        return self.module(node).statement(node)

    def block(self, statement: ast.stmt) -> list[ast.stmt]:
        return self.module(statement).block(statement)

    def routine(self, node: ast.AST) -> Routine:
        module = self.module(node)
        return module.function(node) or module.tree

    def contains(self, outer: ast.AST, node: ast.AST) -> bool:
        return self.module(node).contains(outer, node)

    def call_around(self, node: ast.AST) -> ast.Call | None:
        """The call that has ``node`` as an argument."""
        parent = self.parent(node)
        if isinstance(parent, ast.keyword | ast.Starred):
            node, parent = parent, self.parent(parent)
        return parent if isinstance(parent, ast.Call) and parent.func is not node else None

    def call_of(self, node: ast.AST) -> ast.Call | None:
        return self.module(node).call_of(node)

    def qualified(self, node: ast.AST) -> str:
        """The library name behind a node, or an empty string."""
        return next((m for m in self._resolve(node) if isinstance(m, str)), "")

    def definitions(self, node: ast.AST) -> list[ast.AST]:
        return [m.node for m in self._resolve(node) if isinstance(m, names.Definition)]

    def _resolve(self, node: ast.AST) -> list[names.Meaning]:
        if node not in self._meanings:
            self._meanings[node] = names.resolve(self.module(node), node)
            for meaning in self._meanings[node]:
                if isinstance(meaning, names.Definition):
                    self.add(meaning.module)
        return self._meanings[node]

    def references(self, binding: ast.AST) -> list[ast.expr]:
        """Every expression that reads the variable, function or class that a node binds."""
        name, module = bound_name(binding) or "", self.module(binding)
        is_global = module.scope(binding).owner(name) is module.index.top
        modules = self.mentioning(name) if is_global else [module]
        return [node for other in modules for node in self._readers(other, name).get(binding, ())]

    def _index_readers(self, module: Module, name: str) -> dict[ast.AST, list[ast.expr]]:
        found: dict[ast.AST, list[ast.expr]] = defaultdict(list)
        renamed = (a.asname for a in module.nodes(ast.alias) if a.name == name and a.asname)
        for spelling in dict.fromkeys([name, *renamed]):
            for node in filter(is_load, module.named(spelling)):
                for binding in dict.fromkeys(self.definitions(node)):
                    found[binding].append(node)
        return found

    def _list_attributes(self, name: str) -> Sequence[ast.Attribute]:
        found = (n for m in self.mentioning(f".{name}") for n in m.named(name))
        return [node for node in found if isinstance(node, ast.Attribute)]

    def class_of(self, routine: ast.AST) -> ast.ClassDef | None:
        """The class of a method that takes an instance or the class first."""
        parent = self.parent(routine)
        if not (isinstance(routine, Function) and isinstance(parent, ast.ClassDef)):
            return None
        is_static = "staticmethod" in map(last_name, routine.decorator_list)
        return None if is_static or not routine.args.args else parent

    def instance_of(self, node: ast.AST | None) -> ast.ClassDef | None:
        """The class, if ``node`` is the ``self`` of one of its methods."""
        if isinstance(node, ast.Name):
            for binding in self.module(node).bindings(node.id, node)[:1]:
                method = self.routine(binding)
                if isinstance(method, Function) and method.args.args[:1] == [binding]:
                    return self.class_of(method)
        return None

    def lineage(self, cls: ast.ClassDef) -> list[ast.ClassDef]:
        """A class and its ancestors in the project, nearest first."""
        found = [cls]
        for known in found:
            bases = (node for base in known.bases for node in self.definitions(base))
            found += [
                base for base in bases if isinstance(base, ast.ClassDef) and base not in found
            ]
        return found

    def _list_descendants(self, cls: ast.ClassDef) -> list[ast.ClassDef]:
        found = [cls]
        for known in found:
            for node in self.references(known):
                child = self.parent(node)
                if isinstance(child, ast.ClassDef) and node in child.bases and child not in found:
                    found.append(child)
        return found[1:]

    def family(self, cls: ast.ClassDef) -> list[ast.ClassDef]:
        """The classes whose methods can run on an instance of ``cls``."""
        if cls not in self._families:
            members = (c for kin in [cls, *self.descendants(cls)] for c in self.lineage(kin))
            self._families[cls] = list(dict.fromkeys(members))
        return self._families[cls]


def methods(classes: Iterable[ast.ClassDef], name: str) -> list[Function]:
    return [s for cls in classes for s in cls.body if isinstance(s, Function) and s.name == name]


def _text(project: Project, path: Path) -> str:
    try:
        return project.source(path).text
    except FileError:
        return ""
