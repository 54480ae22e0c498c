"""Which of the project's functions a call runs, and where a value came from."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import TypeAlias

from codemods.program.program import Program, Routine, methods
from codemods.program.scopes import Function
from codemods.program.syntax import expressions, flatten, last_name, receiver

Test: TypeAlias = Callable[[ast.expr], bool]

# Tensors, modules and containers have these too, so the name alone points to no project class.
_COMMON_METHODS = frozenset(
    """add append backward close copy cpu cuda eval extend float format forward get half info items
    join keys load load_state_dict mean parameters pop read reset split state_dict step sum to train
    update values write zero_grad""".split()
)
# Far enough for helpers of helpers, without reading every library that a project vendors.
_DEPTH = 5


class Calls:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._targets: dict[ast.Call, list[Function]] = {}
        self._callers: dict[Function, list[ast.Call]] = {}
        self._search = cache(self._search_from)
        self._first = cache(self._first_in)
        self._named = cache(self._list_named)
        self._body = cache(self._list_body)
        self._callees = cache(self._list_callees)
        self._mentions = cache(self._list_mentions)
        self._methods_named = cache(self._list_methods)
        #: Calls that were matched to methods by nothing but their name.
        self.guessed: set[ast.Call] = set()

    def targets(self, call: ast.Call) -> list[Function]:
        """The functions of the project that a call may run; ``__init__`` for a class."""
        if call not in self._targets:
            self._targets[call] = []  # Finding a receiver's class can lead back to this call.
            self._targets[call] = list(dict.fromkeys(self._find_targets(call)))
        return self._targets[call]

    def _find_targets(self, call: ast.Call) -> Iterator[Function]:
        program, name, owner = self.program, last_name(call), receiver(call)
        named = program.definitions(call.func)
        for node in named:
            if isinstance(node, Function):
                yield node
            elif isinstance(node, ast.ClassDef):
                yield from methods(program.lineage(node), "__init__")[:1]
        if isinstance(call.func, ast.Name) and named and self._methods_named("__call__"):
            for cls in self.classes(call.func):
                yield from methods(program.lineage(cls), "__call__")[:1]
        if named or owner is None or program.qualified(call.func):
            return
        if isinstance(owner, ast.Call) and last_name(owner) == "super":
            if own := program.class_of(program.routine(call)):
                yield from methods(program.lineage(own)[1:], name)[:1]
        elif own := program.instance_of(owner):
            yield from methods(program.lineage(own), name)[:1]
            yield from methods(program.descendants(own), name)
        elif candidates := self._methods_named(name):
            if classes := self.classes(owner):
                yield from (m for cls in classes for m in methods(program.lineage(cls), name)[:1])
            elif name not in _COMMON_METHODS:
                self.guessed.add(call)
                yield from candidates

    def _list_methods(self, name: str) -> list[Function]:
        modules = self.program.defining(name)
        return methods((cls for module in modules for cls in module.nodes(ast.ClassDef)), name)

    def classes(self, node: ast.expr) -> list[ast.ClassDef]:
        """The project's classes that a value is known to be made from."""
        made = (source.func for source in self.sources(node) if isinstance(source, ast.Call))
        found = (cls for func in made for cls in self.program.definitions(func))
        return [cls for cls in found if isinstance(cls, ast.ClassDef)]

    def callers(self, function: Function) -> list[ast.Call]:
        if function not in self._callers:
            self._callers[function] = []
            found = filter(None, map(self.program.call_of, self._mentions(function)))
            self._callers[function] = [call for call in found if function in self.targets(call)]
        return self._callers[function]

    def above(self, nodes: Iterable[ast.AST]) -> list[Routine]:
        """The routines that hold any of the nodes, and all that call their way to those."""
        found = list(dict.fromkeys(map(self.program.routine, nodes)))
        for routine in found:
            if isinstance(routine, Function):
                callers = dict.fromkeys(map(self.program.routine, self.callers(routine)))
                found += [caller for caller in callers if caller not in found]
        return found

    def is_handed_out(self, function: Function) -> bool:
        """Whether code that we cannot see may call it, as a callback or through a decorator."""
        plain = {"classmethod", "staticmethod", "no_grad", "enable_grad"}
        if not plain.issuperset(map(last_name, function.decorator_list)):
            return True
        program = self.program
        for node in self._mentions(function):
            if program.call_of(node) or isinstance(program.parent(node), ast.ClassDef):
                continue
            if not isinstance(node, ast.Attribute) or program.instance_of(node.value):
                call = program.call_around(node)
                if call is None or last_name(call) not in ("super", "isinstance"):
                    return True
        return False

    def _list_mentions(self, function: Function) -> list[ast.expr]:
        program = self.program
        cls = program.parent(function)
        if not isinstance(cls, ast.ClassDef):
            return program.references(function)
        if function.name != "__init__":
            return [n for n in program.attributes(function.name) if isinstance(n.ctx, ast.Load)]
        classes = [cls, *program.descendants(cls)]
        inherited = (node for kin in classes for node in ast.walk(kin))
        return [
            *(node for kin in classes for node in program.references(kin)),
            *(n for n in inherited if isinstance(n, ast.Attribute) and n.attr == "__init__"),
        ]

    def bind(self, call: ast.Call, function: Function) -> dict[ast.arg, ast.expr]:
        """The argument of each parameter, leaving out defaults and whatever follows a ``*``."""
        spec = function.args
        positional = [*spec.posonlyargs, *spec.args]
        owner = receiver(call)
        on_class = owner and any(
            isinstance(node, ast.ClassDef) for node in self.program.definitions(owner)
        )
        is_class_method = "classmethod" in map(last_name, function.decorator_list)
        if self.program.class_of(function) and (is_class_method or not on_class):
            positional = positional[1:]
        bound = {}
        for parameter, value in zip(positional, call.args, strict=False):
            if isinstance(value, ast.Starred):
                break
            bound[parameter] = value
        by_name = {parameter.arg: parameter for parameter in (*spec.args, *spec.kwonlyargs)}
        return bound | {by_name[k.arg]: k.value for k in call.keywords if k.arg in by_name}

    def passed(self, parameter: ast.arg, call: ast.Call) -> ast.expr | None:
        """What one call gives a parameter, be it the default. None if a splat hides it."""
        function = self.program.routine(parameter)
        assert isinstance(function, Function)
        if value := self.bind(call, function).get(parameter):
            return value
        if any(isinstance(a, ast.Starred) for a in call.args) or not all(
            k.arg for k in call.keywords
        ):
            return None
        spec = function.args
        positional = reversed([*spec.posonlyargs, *spec.args])
        defaults: dict[ast.arg, ast.expr | None]
        defaults = dict(zip(positional, reversed(spec.defaults), strict=False))
        return (defaults | dict(zip(spec.kwonlyargs, spec.kw_defaults, strict=True))).get(parameter)

    def sources(self, node: ast.expr) -> list[ast.AST]:
        """Follow a value back through variables, ``self`` and parameters, to where that ends.

        An end is an expression that makes a value, or a binding whose value cannot be seen.
        """
        ends = []
        seen: set[ast.AST] = {node}
        pending: list[ast.AST] = [node]
        while pending:
            current = pending.pop()
            earlier = self._one_back(current)
            if earlier is None:
                ends.append(current)
            for value in earlier or ():
                if value not in seen:
                    seen.add(value)
                    pending.append(value)
        return ends

    def _one_back(self, node: ast.AST) -> list[ast.AST] | None:
        program = self.program
        if isinstance(node, ast.IfExp):
            return [node.body, node.orelse]
        if isinstance(node, ast.arg):
            function = program.module(node).scope(node).node
            callers = self.callers(function) if isinstance(function, Function) else []
            return [value for call in callers if (value := self.passed(node, call))] or None
        if not isinstance(node, ast.Name | ast.Attribute):
            return None
        if isinstance(node.ctx, ast.Store):
            value = self.assigned(node)
            return [value] if value else None
        if isinstance(node, ast.Attribute) and (cls := program.instance_of(node.value)):
            family = program.family(cls)
            stores = (a for a in program.attributes(node.attr) if isinstance(a.ctx, ast.Store))
            return [a for a in stores if program.instance_of(a.value) in family] or None
        return program.definitions(node) or None

    def assigned(self, target: ast.AST) -> ast.expr | None:
        """The expression that an assignment gives to one target, if it is written out."""
        parent = self.program.parent(target)
        if isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr):
            return parent.value
        if isinstance(parent, ast.Tuple | ast.List) and isinstance(target, ast.expr):
            value = self.assigned(parent)
            if isinstance(value, ast.Tuple | ast.List) and len(value.elts) == len(parent.elts):
                return value.elts[parent.elts.index(target)]
        return None

    def find(self, call: ast.Call, test: Test, names: tuple[str, ...] = ()) -> ast.expr | None:
        """The first expression that passes ``test`` in the functions that a call leads to.

        Answers are kept for each test. If there are many tests, give ``names``: only expressions
        that end in one of them are then tried.
        """
        found = (self._search(function, test, names) for function in self.targets(call))
        return next(filter(None, found), None)

    def leads_to(self, node: ast.expr, test: Test) -> bool:
        """Whether an expression passes ``test``, or calls code that does."""
        return test(node) or (isinstance(node, ast.Call) and self.find(node, test) is not None)

    def does(self, statement: ast.stmt, test: Test) -> ast.expr | None:
        """The first expression of a statement that ``leads_to`` a pass of ``test``."""
        return next((node for node in expressions(statement) if self.leads_to(node, test)), None)

    def _search_from(self, start: Function, test: Test, names: tuple[str, ...]) -> ast.expr | None:
        level, seen = [start], {start}
        for _ in range(_DEPTH):
            for function in level:
                found: ast.expr | None = self._first(function, test, names)
                if found:
                    return found
            deeper = dict.fromkeys(callee for f in level for callee in self._callees(f))
            level = [function for function in deeper if function not in seen]
            seen.update(level)
        return None

    def _first_in(self, function: Function, test: Test, names: tuple[str, ...]) -> ast.expr | None:
        nodes = self._named(function, names) if names else self._body(function)
        return next(filter(test, nodes), None)

    def _list_named(self, function: Function, names: tuple[str, ...]) -> list[ast.expr]:
        return [node for node in self._body(function) if last_name(node) in names]

    def _list_body(self, function: Function) -> list[ast.expr]:
        return [node for statement in flatten(function.body) for node in expressions(statement)]

    def _list_callees(self, function: Function) -> list[Function]:
        found = (node for node in self._body(function) if isinstance(node, ast.Call))
        return list(dict.fromkeys(callee for call in found for callee in self.targets(call)))
