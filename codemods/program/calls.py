"""The call graph: what a call may run, who calls a function, and what a call leads to."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import TypeAlias

from codemods.program import binding
from codemods.program.graph import Search
from codemods.program.origins import Added, Instance, Origin, Origins, is_property
from codemods.program.program import Program, Routine, closure, methods
from codemods.program.scopes import Function
from codemods.program.syntax import (
    expressions,
    flatten,
    is_load,
    is_store,
    last_name,
    parts,
    receiver,
)
from codemods.torch_api.objects import COMMON_METHODS

Test: TypeAlias = Callable[[ast.expr], bool]
Code: TypeAlias = Function | ast.Lambda

_PROTOCOL = ("__enter__", "__exit__", "__iter__", "__next__")


class Calls:
    """Get it with ``program.cached(Calls)``."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.origins = program.cached(Origins)
        self.sites = self.origins.sites
        self.targets = cache(self._list_targets)
        self.callers = cache(self._list_callers)
        self.escapes = cache(self.origins.escapes)
        self.may_run = cache(self._list_may_run)
        self.outside = cache(self._list_outside)
        self.body = cache(self._list_body)
        self.callees = cache(self._list_callees)
        self._is_member = cache(self._has_member)
        self._first = cache(self._first_in)
        self._search = cache(self._new_search)

    # One call

    def _list_targets(self, call: ast.Call) -> list[Function]:
        """The functions that a call is taken to run. ``may_run`` also has the unlikely ones."""
        found = [f for f in self.may_run(call) if isinstance(f, Function)]
        owner = receiver(call)
        if owner and found and last_name(call) in COMMON_METHODS and self.is_guess(call):
            classes = [c for cls in self.classes(owner) for c in self.program.lineage(cls)]
            return [function for function in found if self.program.parent(function) in classes]
        return found

    def is_guess(self, call: ast.Call) -> bool:
        """Whether it is a method of an object whose class may not be the project's."""
        owner = receiver(call)
        if owner is None or self.program.resolve(call.func):
            return False
        origins = self.origins.of(owner)
        return not origins or any(map(self.origins.has_unknown_class, origins))

    def _list_may_run(self, node: ast.expr) -> list[Code]:
        """All code of the project that an expression may run, or hands to others to run."""
        program, origins = self.program, self.origins
        found: list[Code] = []
        if isinstance(node, ast.Call):
            found += origins.functions(node) if self.may_be_ours(node.func) else []
        elif isinstance(node, ast.Name | ast.Attribute) and is_load(node):
            if isinstance(node, ast.Attribute) and not program.resolve(node):
                found += self._members_read(node)
            elif not program.call_of(node):
                found += [d for d in program.definitions(node) if isinstance(d, Function)]
        parent = program.parent(node)
        if node in (getattr(parent, "context_expr", None), getattr(parent, "iter", None)):
            lineages = map(program.lineage, self.classes(node))
            found += [m for own in lineages for name in _PROTOCOL for m in methods(own, name)[:1]]
        return found

    def _members_read(self, node: ast.Attribute) -> Iterator[Function]:
        """Properties, and methods that are taken as values."""
        for method in self.sites.methods(node.attr):
            is_read = is_property(method)
            if is_read or not self.program.call_of(node):
                classes = [c for cls in self.classes(node.value) for c in self.program.lineage(cls)]
                is_unknown = any(map(self.origins.has_unknown_class, self.origins.of(node.value)))
                if self.program.parent(method) in classes or (is_read and is_unknown):
                    yield method

    def may_be_ours(self, func: ast.expr) -> bool:
        """False for a method whose name the project neither defines nor assigns."""
        if not isinstance(func, ast.Attribute) or self.program.resolve(func):
            return True
        return self._is_member(func.attr)

    def _has_member(self, name: str) -> bool:
        stores = filter(is_store, self.program.attributes(name))
        return name in ("apply", "module") or any(self.sites.methods(name)) or any(stores)

    def _list_outside(self, call: ast.Call) -> list[Origin]:
        """What a call may run outside the project: library names, and values we cannot see into.

        A method of such a value is the ``ast.Attribute`` that names it.
        """
        if not self.may_be_ours(call.func):
            owner = receiver(call)
            assert owner is not None
            libraries = (o for o in self.origins.of(owner) if isinstance(o, str))
            names: list[Origin] = [f"{library}.{last_name(call)}" for library in libraries]
            return names or [call.func]
        callees = self.origins.callees(call)
        inside = Code | ast.ClassDef | ast.Constant | Added
        return [
            c for c in callees or [call.func] if not (isinstance(c, inside) or self._is_read(c))
        ]

    def _is_read(self, callee: Origin) -> bool:
        """Whether calling this value only runs code that ``may_run`` lists, or a wrapped callee."""
        if isinstance(callee, Instance):
            lineage = self.program.lineage(callee.cls)
            return any(methods(lineage, name) for name in ("__call__", "forward"))
        return isinstance(callee, ast.Call) and self.library(callee) == binding.PARTIAL

    def library(self, call: ast.Call) -> str:
        """The library function that a call runs, also through a variable, or else nothing."""
        if name := self.program.qualified(call.func):
            return name
        owner = None if self.may_be_ours(call.func) else receiver(call)
        names = [o for o in self.origins.of(owner or call.func) if not isinstance(o, ast.Constant)]
        if len(names) != 1 or not isinstance(names[0], str):
            return ""
        return f"{names[0]}.{last_name(call)}" if owner else names[0]

    def classes(self, node: ast.expr) -> list[ast.ClassDef]:
        """The project's classes that a value may be an instance of."""
        return list({o.cls: None for o in self.origins.of(node) if isinstance(o, Instance)})

    def bind(self, call: ast.Call, function: Function) -> dict[ast.arg, ast.expr]:
        """Nothing for a call through a variable, whose arguments may be shifted."""
        is_direct = call in self.sites.calls(function) or function.name in ("forward", "__call__")
        return binding.bind(self.program, call, function) if is_direct else {}

    # Upwards

    def _list_callers(self, function: Function) -> list[ast.Call]:
        return [call for call in self.sites.calls(function) if function in self.targets(call)]

    def above(self, nodes: Iterable[ast.AST]) -> list[Routine]:
        """The routines that hold any of the nodes, and all that call their way to those."""

        def callers(routine: Routine) -> Iterable[Routine]:
            calls = self.callers(routine) if isinstance(routine, Function) else ()
            return map(self.program.routine, calls)

        return closure(map(self.program.routine, nodes), callers)

    # Downwards

    def below(self, nodes: Iterable[ast.expr]) -> list[Code]:
        """All code that the expressions may lead to."""
        return closure((code for node in nodes for code in self.may_run(node)), self.callees)

    def nodes_below(self, nodes: Iterable[ast.expr]) -> list[ast.expr]:
        """The expressions of that code."""
        return [node for code in self.below(nodes) for node in self.body(code)]

    def find(self, node: ast.expr, test: Test) -> ast.expr | None:
        """An expression that passes ``test``: this one, or one in the code that it may lead to."""
        if test(node):
            return node
        return self._search(test).among(self.may_run(node))

    def does(self, statement: ast.stmt, test: Test) -> ast.expr | None:
        """The first expression of a statement's own that passes ``test`` or leads to a pass."""
        return next((node for node in expressions(statement) if self.find(node, test)), None)

    def _new_search(self, test: Test) -> Search[Code, ast.expr]:
        return Search(self.callees, lambda code: self._first(code, test))

    def _first_in(self, code: Code, test: Test) -> ast.expr | None:
        return next(filter(test, self.body(code)), None)

    def _list_body(self, code: Code | ast.Module) -> list[ast.expr]:
        if isinstance(code, ast.Lambda):
            return parts(code.body)
        return [node for statement in flatten(code.body) for node in expressions(statement)]

    def is_generator(self, function: Function) -> bool:
        return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in self.body(function))

    def _list_callees(self, code: Code) -> list[Code]:
        return list(dict.fromkeys(c for node in self.body(code) for c in self.may_run(node)))

    # Values

    def sources(self, node: ast.expr) -> list[ast.AST]:
        """Follow a value back through variables, ``self`` and parameters, and no further.

        Unlike ``Origins``, this stops at each call and container, so two uses of one factory stay
        apart. An end is an expression that makes a value, or a binding whose value is out of sight.
        """
        start: list[ast.AST] = [node]
        reached = closure(start, lambda current: self.one_back(current) or ())
        return [current for current in reached if self.one_back(current) is None]

    def one_back(self, node: ast.AST) -> list[ast.AST] | None:
        program = self.program
        if isinstance(node, ast.IfExp):
            return [node.body, node.orelse]
        if isinstance(node, ast.arg):
            function = program.module(node).scope(node).node
            callers = self.callers(function) if isinstance(function, Function) else []
            values = [binding.passed(program, node, call) for call in callers]
            return [value for value in values if value] if values and all(values) else None
        if not isinstance(node, ast.Name | ast.Attribute):
            return None
        if is_store(node):
            value = program.assigned(node)
            return [value] if value else None
        if isinstance(node, ast.Attribute) and (cls := program.instance_of(node.value)):
            family = program.family(cls)
            stores = filter(is_store, program.attributes(node.attr))
            return [a for a in stores if self._is_instance(a.value, family)] or None
        if not (bindings := program.definitions(node)):
            return None
        named = (write.value for write in self.origins.writes(node) if write.is_named)
        return [*bindings, *filter(None, named)]

    def _is_instance(self, node: ast.expr, family: list[ast.ClassDef]) -> bool:
        own = self.program.instance_of(node)
        return any(cls in family for cls in ([own] if own else self.classes(node)))
