"""The files of one process, as a single tree in which a node is enough to say where we are."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TypeAlias, TypeVar, cast

from codemods.findings import FileError
from codemods.program import names
from codemods.program.module import Module
from codemods.program.project import Project
from codemods.program.scopes import Function, bound_name
from codemods.program.syntax import Loop, calls_under, is_load, last_name

#: What a statement runs in: a function, or the top level of a file.
Routine: TypeAlias = Function | ast.Module
ResultT = TypeVar("ResultT")


class Program:
    """Some files, those that import them, and all that any of these import.

    A file is parsed when a name leads to it, or when a search asks for a word that it holds.
    """

    def __init__(
        self, project: Project, seeds: Iterable[Path], loaded: Sequence[Path] = ()
    ) -> None:
        self.project = project
        self.seeds = list(seeds)
        self.whole = self
        #: Files that no import statement leads to, and of which any part may run.
        self.loaded = loaded
        self._results: dict[object, object] = {}
        self._owners: dict[ast.AST, Module] = {}
        self._readers = cache(self._index_readers)
        self.resolve = cache(self._resolve)
        self.mentioning = cache(self._list_mentioning)
        self.attributes = cache(self._list_attributes)
        self.lineage = cache(self._list_lineage)
        self.descendants = cache(self._list_descendants)
        self.family = cache(self._list_family)

    def cached(self, analysis: Callable[..., ResultT], *arguments: Hashable) -> ResultT:
        """``analysis(program, *arguments)``, run once for all that need it."""
        if (analysis, arguments) not in self._results:
            self._results[analysis, arguments] = analysis(self, *arguments)
        return cast("ResultT", self._results[analysis, arguments])

    # Files

    @cached_property
    def paths(self) -> list[Path]:
        above = closure(self.seeds, self.project.importers_of)
        return sorted(closure([*above, *self.loaded], self.project.imported_by))

    @cached_property
    def nearby(self) -> Program:
        """The same program, but its searches keep to the files nearest the seeds.

        Following values through a large library takes minutes. What is found nearby is true of the
        whole, but only ``whole`` can show that something is nowhere.
        """
        return _Nearby(self)

    @cached_property
    def texts(self) -> dict[Path, str]:
        found = {}
        for path in self.paths:
            with suppress(FileError):
                found[path] = self.project.source(path).text
        return found

    def add(self, module: Module) -> Module:
        """Make the nodes of a module known to the methods below."""
        if module.tree not in self._owners:
            self._owners.update(dict.fromkeys(module.index.scopes, module))
        return module

    def _list_mentioning(self, word: str) -> list[Module]:
        """The files whose text holds ``word``."""
        paths = (path for path, text in self.texts.items() if word in text)
        return [self.add(module) for module in map(self.project.try_module, paths) if module]

    def named(self, name: str) -> list[ast.Name | ast.Attribute]:
        """Every variable and attribute that is spelled ``name``, or is imported from that name."""
        return [node for module in self.mentioning(name) for node in spelled(module, name)]

    def _list_attributes(self, name: str) -> list[ast.Attribute]:
        found = (node for module in self.mentioning(name) for node in module.named(name))
        return [node for node in found if isinstance(node, ast.Attribute)]

    # Places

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

    def loops(self, node: ast.AST) -> list[Loop]:
        """The loops around ``node`` within its routine, innermost first."""
        return [outer for outer in self.ancestors(node) if isinstance(outer, Loop)]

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

    def assigned(self, target: ast.AST) -> ast.expr | None:
        """The expression that an assignment gives to one target, if it is written out."""
        parent = self.parent(target)
        if isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr):
            return None if parent.value is target else parent.value
        if isinstance(parent, ast.Tuple | ast.List) and isinstance(target, ast.expr):
            value = self.assigned(parent)
            if isinstance(value, ast.Tuple | ast.List) and len(value.elts) == len(parent.elts):
                return value.elts[parent.elts.index(target)]
        return None

    # Names

    def qualified(self, node: ast.AST) -> str:
        """The library name behind a node, as ``torch.split`` for ``th.split``, or else nothing.

        An import wins over other bindings of the name, such as the ``amp = None`` of a guard.
        """
        return next((m for m in self.resolve(node) if isinstance(m, str)), "")

    def definitions(self, node: ast.AST) -> list[ast.AST]:
        """The defs, classes, parameters and assignment targets that a name may mean."""
        return [m.node for m in self.resolve(node) if isinstance(m, names.Definition)]

    def _resolve(self, node: ast.AST) -> list[names.Meaning]:
        meanings = names.resolve(self.project, self.module(node), node)
        for meaning in meanings:
            if isinstance(meaning, names.Definition):
                self.add(meaning.module)
        return meanings

    def references(self, binding: ast.AST) -> list[ast.expr]:
        """Every expression that reads the variable, function or class that a node binds."""
        name, module = bound_name(binding) or "", self.module(binding)
        is_global = module.scope(binding).owner(name) is module.index.top
        modules = self.mentioning(name) if is_global else [module]
        return [node for other in modules for node in self._readers(other, name).get(binding, ())]

    def _index_readers(self, module: Module, name: str) -> dict[ast.AST, list[ast.expr]]:
        found: dict[ast.AST, list[ast.expr]] = defaultdict(list)
        for node in filter(is_load, spelled(module, name)):
            for binding in dict.fromkeys(self.definitions(node)):
                found[binding].append(node)
        return found

    def looks_up_variables(self, routine: Routine) -> bool:
        """Whether it may get at a variable by its name as text, as with ``locals()``."""
        return any(
            (last_name(call) in ("globals", "locals", "vars") and not call.args)
            or self.qualified(call.func) in ("builtins.eval", "builtins.exec")
            for call in calls_under(routine.body)
        )

    # Classes

    def class_of(self, routine: ast.AST) -> ast.ClassDef | None:
        """The class, if ``routine`` is a method that takes an instance or the class first."""
        parent = self.parent(routine)
        if not (isinstance(routine, Function) and isinstance(parent, ast.ClassDef)):
            return None
        is_static = "staticmethod" in map(last_name, routine.decorator_list)
        return None if is_static or not routine.args.args else parent

    def instance_of(self, node: ast.AST | None) -> ast.ClassDef | None:
        """The class, if ``node`` is the ``self`` of one of its methods."""
        if isinstance(node, ast.Name):
            node = next(iter(self.module(node).bindings(node.id, node)), None)
        if isinstance(node, ast.arg):
            method = self.module(node).scope(node).node
            if isinstance(method, Function) and method.args.args[:1] == [node]:
                return self.class_of(method)
        return None

    def library_bases(self, cls: ast.ClassDef) -> list[str]:
        """The ancestors of a class that are outside the project."""
        bases = (base for own in self.lineage(cls) for base in own.bases)
        return [
            name for base in bases if (name := self.qualified(base)) != "builtins.object" if name
        ]

    def _list_lineage(self, cls: ast.ClassDef) -> list[ast.ClassDef]:
        """A class and its ancestors in the project, nearest first."""

        def bases(known: ast.ClassDef) -> Iterator[ast.ClassDef]:
            found = (node for base in known.bases for node in self.definitions(base))
            return (node for node in found if isinstance(node, ast.ClassDef))

        return closure([cls], bases)

    def _list_descendants(self, cls: ast.ClassDef) -> list[ast.ClassDef]:
        def children(known: ast.ClassDef) -> Iterator[ast.ClassDef]:
            for node in self.references(known):
                if isinstance(child := self.parent(node), ast.ClassDef) and node in child.bases:
                    yield child

        return closure([cls], children)[1:]

    def _list_family(self, cls: ast.ClassDef) -> list[ast.ClassDef]:
        """The classes whose methods can run on an instance of ``cls``."""
        members = (c for kin in [cls, *self.descendants(cls)] for c in self.lineage(kin))
        return list(dict.fromkeys(members))


class _Nearby(Program):
    _MAX_CHARACTERS = 150_000
    _MAX_IMPORTERS = 40

    def __init__(self, whole: Program) -> None:
        super().__init__(whole.project, whole.seeds)
        self.whole, self._owners = whole, whole._owners

    @cached_property
    def paths(self) -> list[Path]:
        project, room, untried = self.project, self._MAX_CHARACTERS, self._MAX_IMPORTERS
        found = dict.fromkeys(self.seeds)
        # An importer's importers belong to the program, and those of an imported file do not.
        queue = [(path, True) for path in self.seeds]
        for path, is_above in queue:
            possible = project.possible_importers(path) if is_above and untried else []
            tried = sorted(possible, key=partial(_distance, path))[:untried]
            untried -= len(tried)
            importers = [other for other in tried if path in project.imported_by(other)]
            for source in project.readable([*importers, *sorted(project.imported_by(path))]):
                if source.path not in found and len(source.text) <= room:
                    room -= len(source.text)
                    found[source.path] = None
                    queue.append((source.path, source.path in importers))
        return sorted(found)


def _distance(path: Path, other: Path) -> int:
    return len(set(path.parts[:-1]) ^ set(other.parts[:-1]))


def methods(classes: Iterable[ast.ClassDef], name: str) -> list[Function]:
    return [s for cls in classes for s in cls.body if isinstance(s, Function) and s.name == name]


def spelled(module: Module, name: str) -> Sequence[ast.Name | ast.Attribute]:
    """The variables and attributes of one file that are spelled ``name``, also under an alias."""
    renamed = (a.asname for a in module.nodes(ast.alias) if a.name == name and a.asname)
    return [node for word in dict.fromkeys([name, *renamed]) for node in module.named(word)]


def closure(
    start: Iterable[ResultT], neighbours: Callable[[ResultT], Iterable[ResultT]]
) -> list[ResultT]:
    """All that can be reached from ``start``, nearest first."""
    found = list(dict.fromkeys(start))
    seen = set(found)
    for item in found:
        for other in neighbours(item):
            if other not in seen:
                seen.add(other)
                found.append(other)
    return found
