"""Where a value comes from, through variables, attributes, containers, calls and returns.

The order of statements is ignored, so an answer errs towards more. Where the way back leaves the
code that we can read, the origin is the node at which that happens.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeAlias

from codemods.program import binding, writes
from codemods.program.call_sites import CallSites
from codemods.program.program import Program, methods
from codemods.program.scopes import Function
from codemods.program.solver import Solver
from codemods.program.syntax import (
    argument,
    expressions,
    flatten,
    is_constant,
    is_store,
    last_name,
    receiver,
)
from codemods.program.writes import Write
from codemods.torch_api import objects


@dataclass(frozen=True)
class Instance:
    """An object of one of the project's classes. ``node`` makes it, or is a method's ``self``."""

    node: ast.AST
    cls: ast.ClassDef


@dataclass(frozen=True)
class Item:
    """Something taken out of a value that we cannot see into."""

    node: ast.AST


@dataclass(frozen=True)
class Added:
    """A container that ``node`` puts something into, as ``hooks.append(hook)`` does."""

    node: ast.Call | ast.Subscript


@dataclass(frozen=True)
class Row:
    """One of the tuples that ``zip``, ``enumerate`` or ``items()`` gives."""

    node: ast.Call


#: A string is the dotted name of something in a library.
Origin: TypeAlias = ast.AST | str | Instance | Item | Added | Row

DISPLAYS = ast.Tuple | ast.List | ast.Set | ast.Dict | ast.ListComp | ast.SetComp | ast.DictComp
_CONTAINERS = DISPLAYS | ast.GeneratorExp | ast.Yield | Added | Row
_LITERALS = ast.Constant | ast.JoinedStr | ast.Compare
_CODE = Function | ast.Lambda | ast.ClassDef
_MAX_DOTS = 8
#: Stands for a counter or a key.
INDEX = ast.JoinedStr([])


class Origins:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.sites = program.cached(CallSites)
        self.solver = Solver(bounded=(self._value, self._items))
        self._get = self.solver.get
        self._stores = cache(self._index_stores)
        self._added_to = cache(self._list_additions)

    def of(self, node: ast.AST) -> list[Origin]:
        """Empty in code that nothing calls."""
        return self._get(self._value, node)

    def items(self, node: ast.AST, key: object = None) -> list[Origin]:
        """What is in a container: under one key or index, or under any."""
        return self._get(self._items, node, key)

    def functions(self, call: ast.Call) -> list[Function | ast.Lambda]:
        """The code of the project that a call may run, with ``__init__`` for a class."""
        return self._get(self._functions, call)

    def escapes(self, function: Function) -> bool:
        """Whether code that we cannot see may call it, as a callback or through a decorator."""
        program, cls = self.program, self.program.parent(function)
        if self.sites.is_called_implicitly(function):
            return True
        for node in self.sites.uncalled(function):
            is_method = isinstance(cls, ast.ClassDef) and function.name != "__init__"
            if not (is_method and isinstance(node, ast.Attribute)) or any(
                isinstance(owner, Instance) and cls in program.lineage(owner.cls)
                for owner in self.of(node.value)
            ):
                return True
        return False

    def writes(self, node: ast.Name | ast.Attribute) -> list[Write]:
        """What may set a variable, or an attribute of our classes, besides a plain assignment."""
        program, found = self.program, []
        for defined in program.definitions(node):
            found += self._get(self._writes_to_binding, defined)
        if isinstance(node, ast.Attribute) and not program.resolve(node):
            for cls in {o.cls: None for o in self.of(node.value) if isinstance(o, Instance)}:
                hidden = self._get(self._writes_to_instance, cls)
                found += (write for write in hidden if writes.sets(program, write, cls, node.attr))
        return found

    def has_unknown_class(self, origin: Origin) -> bool:
        if isinstance(origin, ast.Call):
            name = self.program.qualified(origin.func)
            package, last = name.partition(".")[0], name.rpartition(".")[2]
            is_factory = package in ("logging", "numpy", "torch") and "load" not in last
            return not (last[:1].isupper() or is_factory or last in ("open", "super"))
        return not isinstance(origin, str | Instance | _CONTAINERS | _LITERALS | _CODE)

    def _each(self, nodes: Iterable[ast.AST | None]) -> Iterator[Origin]:
        return (origin for node in nodes if node for origin in self.of(node))

    def _value(self, node: ast.AST) -> Iterable[Origin]:
        match node:
            case ast.arg():
                return self._parameter(node)
            case ast.expr() if is_store(node):
                return self._target(node)
            case ast.Name() | ast.Attribute():
                return self._name(node)
            case ast.Call():
                return self._result(node)
            case ast.Subscript(value, ast.Slice()):
                return self.of(value)
            case ast.Subscript(value, key):
                return self.items(value, key.value if isinstance(key, ast.Constant) else None)
            case ast.IfExp(_, body, orelse):
                return self._each([body, orelse])
            case ast.BoolOp(_, values):
                return self._each(values)
            case ast.NamedExpr(value=value) | ast.Await(value):
                return self.of(value)
            case ast.BinOp(left, ast.Add() | ast.Mult(), right):
                joined = [o for o in self._each([left, right]) if isinstance(o, _CONTAINERS)]
                return [node, *joined]
        return [node]

    def _target(self, target: ast.expr) -> Iterator[Origin]:
        parent = self.program.parent(target)
        if value := self.program.assigned(target):
            yield from self.of(value)
        elif isinstance(parent, ast.Tuple | ast.List):
            is_starred = any(isinstance(item, ast.Starred) for item in parent.elts)
            yield from self.items(parent, None if is_starred else parent.elts.index(target))
        elif isinstance(parent, ast.For | ast.AsyncFor | ast.comprehension):
            yield from self.items(parent.iter)
        elif isinstance(parent, ast.withitem):
            for manager in self.of(parent.context_expr):
                entered = self._methods(manager, "__enter__")
                yield from self._returned(entered) if entered else [manager]
        elif isinstance(parent, ast.AugAssign):
            yield from (parent, *(o for o in self.of(parent.value) if isinstance(o, _CONTAINERS)))
        elif not isinstance(parent, ast.AnnAssign):
            yield target

    def _parameter(self, parameter: ast.arg) -> Iterator[Origin]:
        program = self.program
        function = program.module(parameter).scope(parameter).node
        if not isinstance(function, Function):
            yield parameter
        elif cls := program.instance_of(parameter):
            is_class = "classmethod" in map(last_name, function.decorator_list)
            for kin in (cls, *program.descendants(cls)):
                yield kin if is_class else Instance(parameter, kin)
        else:
            calls = self.sites.calls(function)
            if not calls or self.escapes(function):
                yield parameter
            for call in calls:
                if program.qualified(call.func) == binding.PARTIAL or (
                    function in self.functions(call)
                ):
                    value = binding.passed(program, parameter, call)
                    yield from self.of(value) if value else [parameter]

    def _name(self, node: ast.Name | ast.Attribute) -> Iterator[Origin]:
        program = self.program
        meanings = program.resolve(node)
        for meaning in meanings:
            if isinstance(meaning, str | Path):
                yield meaning if isinstance(meaning, str) else node
            elif isinstance(meaning.node, ast.Name | ast.arg):
                yield from self.of(meaning.node)
                yield from self._added_to(meaning.node)
            else:
                yield meaning.node
        if not meanings and isinstance(node, ast.Attribute):
            yield from self._attribute(node.value, node.attr, node)
            yield from self._added_to(node.attr)
        elif not meanings:
            yield node
        for write in self.writes(node):
            yield from self.of(write.value) if write.value else [write.node]

    def _writes_to_binding(self, defined: ast.AST) -> Iterator[Write]:
        return writes.to_binding(self.program, defined, self.of)

    def _writes_to_instance(self, cls: ast.ClassDef) -> Iterator[Write]:
        lineage = self.program.lineage(cls)
        yield from writes.of_constructor(lineage)
        for write in self.program.cached(writes.by_string):
            owners = self.of(write.owner)
            if any(o.cls is cls if isinstance(o, Instance) else o in lineage for o in owners):
                yield write

    def _list_additions(self, holder: ast.AST | str) -> list[Added]:
        """To a variable, or to any attribute of a name."""
        if isinstance(holder, str):
            return list(self._additions(self.program.attributes(holder)))
        return list(self._additions(self.program.references(holder)))

    def _additions(self, mentions: Iterable[ast.expr]) -> Iterator[Added]:
        for node in mentions:
            parent = self.program.parent(node)
            if isinstance(parent, ast.Subscript) and parent.value is node and is_store(parent):
                yield Added(parent)
            elif isinstance(parent, ast.Attribute) and (call := self.program.call_of(parent)):
                is_addition = parent.attr in objects.ADDS_ITEM or parent.attr in objects.ADDS_ITEMS
                yield from [Added(call)] if is_addition and call.args else ()

    def _attribute(self, value: ast.expr, name: str, node: ast.expr) -> Iterator[Origin]:
        program = self.program
        owners = [owner for owner in self.of(value) if not isinstance(owner, Added)]
        stores = self._stores_for(name, owners)
        members: list[ast.AST] = []
        for owner in owners:
            if isinstance(owner, str):
                yield f"{owner}.{name}" if owner.count(".") < _MAX_DOTS else node
            elif isinstance(owner, Instance | ast.ClassDef):
                cls = owner.cls if isinstance(owner, Instance) else owner
                members += (own := self._members(cls, name))
                lineage = program.lineage(cls)
                if not (own or any(program.instance_of(s.value) in lineage for s in stores)):
                    yield owner if name == "module" else node
            elif not is_constant(owner if isinstance(owner, ast.AST) else None, None):
                yield owner if name == "module" else node
        if any(map(self.has_unknown_class, owners)):
            call = program.call_of(node)
            named = self.sites.methods(name)
            members += [m for m in named if not call or binding.accepts(program, call, m)]
        for member in members:
            if not isinstance(member, Function):
                yield from self.of(member)
            else:
                yield from self._returned([member]) if is_property(member) else [member]
        yield from self._each(s for s in stores if self._overlap(self.of(s.value), owners))

    def _stores_for(self, name: str, owners: Sequence[Origin]) -> list[ast.Attribute]:
        """The assignments to an attribute, without those to the ``self`` of unrelated classes."""
        by_class = self._stores(name)
        if any(map(self.has_unknown_class, owners)):
            return [store for stores in by_class.values() for store in stores]
        classes = (o.cls if isinstance(o, Instance) else o for o in owners)
        own = (
            c for cls in classes if isinstance(cls, ast.ClassDef) for c in self.program.lineage(cls)
        )
        return [store for cls in dict.fromkeys([None, *own]) for store in by_class.get(cls, ())]

    def _index_stores(self, name: str) -> dict[ast.ClassDef | None, list[ast.Attribute]]:
        found = defaultdict(list)
        for store in filter(is_store, self.program.attributes(name)):
            found[self.program.instance_of(store.value)].append(store)
        return found

    def _overlap(self, left: Sequence[Origin], right: Sequence[Origin]) -> bool:
        if any(map(self.has_unknown_class, left)) or any(map(self.has_unknown_class, right)):
            return True
        kinds = {o.cls if isinstance(o, Instance) else o for o in left}
        return any((o.cls if isinstance(o, Instance) else o) in kinds for o in right)

    def _members(self, cls: ast.ClassDef, name: str) -> list[ast.AST]:
        for own in self.program.lineage(cls):
            if found := self.program.module(own).index.opened[own].bindings.get(name):
                return found
        return []

    def _methods(self, owner: Origin, *names: str) -> list[Function]:
        """The first of these methods that an object has."""
        lineage = self.program.lineage(owner.cls) if isinstance(owner, Instance) else []
        return [method for name in names for method in methods(lineage, name)][:1]

    def _functions(self, call: ast.Call) -> Iterator[Function | ast.Lambda]:
        for callee in self.callees(call):
            if isinstance(callee, Function | ast.Lambda):
                yield callee
            elif isinstance(callee, ast.ClassDef):
                yield from methods(self.program.lineage(callee), "__init__")[:1]
            elif isinstance(callee, Instance):
                yield from self._methods(callee, "__call__", "forward")
            elif isinstance(callee, ast.Attribute) and callee.attr == "apply":
                classes = (o for o in self.of(callee.value) if isinstance(o, ast.ClassDef))
                yield from methods(classes, "forward")

    def callees(self, call: ast.Call) -> list[Origin]:
        """What is called, with the function behind a ``functools.partial``."""
        found = self.of(call.func)
        for callee in found:
            if isinstance(callee, ast.Call) and (
                self.program.qualified(callee.func) == binding.PARTIAL
            ):
                found += [o for o in self._each(callee.args[:1]) if o not in found]
        return found

    def _returned(self, functions: Iterable[Function | ast.Lambda]) -> Iterator[Origin]:
        for function in functions:
            if isinstance(function, ast.Lambda):
                yield from self.of(function.body)
                continue
            for statement in flatten(function.body):
                if isinstance(statement, ast.Return) and statement.value:
                    yield from self.of(statement.value)
                for node in expressions(statement):
                    if isinstance(node, ast.Yield | ast.YieldFrom):
                        yield from [node] if isinstance(node, ast.Yield) else self.of(node.value)

    def _result(self, call: ast.Call) -> Iterator[Origin]:
        program, name = self.program, self.program.qualified(call.func)
        if not name and last_name(call) == "initialize":  # As in `self.amp.initialize`.
            name = next((o for o in self.of(call.func) if isinstance(o, str)), "")
        index = objects.RETURNS_ARGUMENT.get(name, objects.SAME_ITEMS.get(name))
        if name.rpartition(".")[2] in objects.MODULE_WRAPPERS:
            index = 0
        if index is not None and (value := argument(call, "module", index)):
            yield from self.of(value)
        elif name == "builtins.next" and call.args:
            yield from self.items(call.args[0])
        elif name == "builtins.getattr" and len(call.args) > 1:
            yield from self._looked_up(call)
        elif name == "builtins.super" and (cls := program.class_of(program.routine(call))):
            bases = [b for base in cls.bases for b in program.definitions(base)]
            own: list[Origin] = [Instance(call, b) for b in bases if isinstance(b, ast.ClassDef)]
            yield from own or [call]
        elif is_initialize(name) and not (call.args[1:] or argument(call, "optimizers")):
            yield from self._each([argument(call, "models", 0)])
        else:
            for callee in self.callees(call):
                yield from self._result_of(callee, call)

    def _result_of(self, callee: Origin, call: ast.Call) -> Iterable[Origin]:
        if isinstance(callee, ast.ClassDef):
            return [Instance(call, callee)]
        if isinstance(callee, Function | ast.Lambda):
            return self._returned([callee])
        if called := self._methods(callee, "__call__", "forward"):
            return self._returned(called)
        if isinstance(callee, ast.Attribute) and callee is call.func:
            if callee.attr in objects.FLUENT_METHODS or callee.attr in ("copy", "values"):
                return self.of(callee.value)
            if callee.attr in ("get", "pop", "setdefault"):
                return [*self.items(callee.value), *self._each(call.args[1:])]
        return [] if isinstance(callee, ast.Constant | Added) else [call]

    def _looked_up(self, call: ast.Call) -> Iterator[Origin]:
        owner, key, *default = call.args
        yield from self._each(default)
        if (library := self.program.qualified(owner)) in objects.MODULES_OF_ONE_KIND:
            yield f"{library}.Any"
            return
        if isinstance(key, ast.Constant):
            yield from self._attribute(owner, str(key.value), call)
        yield call
        for origin in () if isinstance(key, ast.Constant) else self.of(owner):
            classes = self.program.lineage(origin.cls) if isinstance(origin, Instance) else []
            yield from (s for cls in classes for s in cls.body if isinstance(s, Function))

    def _items(self, node: ast.AST, key: object) -> Iterator[Origin]:
        for container in self.of(node):
            yield from self._item(container, key)

    def _item(self, container: Origin, key: object) -> Iterable[Origin]:
        match container:
            case ast.Tuple(elts) | ast.List(elts) | ast.Set(elts):
                starred = [e.value for e in elts if isinstance(e, ast.Starred)]
                if isinstance(key, int) and not starred and self._keeps_order(container):
                    return self._each(elts[key : key + 1])
                plain = self._each(e for e in elts if not isinstance(e, ast.Starred))
                return [*plain, *(origin for value in starred for origin in self.items(value))]
            case ast.Dict(keys, values):
                return [
                    origin
                    for label, value in zip(keys, values, strict=True)
                    if key is None or not isinstance(label, ast.Constant) or label.value == key
                    for origin in (self.of(value) if label else self.items(value, key))
                ]
            case ast.ListComp(value) | ast.SetComp(value) | ast.GeneratorExp(value):
                return self.of(value)
            case ast.DictComp(value=value) | ast.Yield(value):
                return self._each([value])
            case Added(ast.Call() as call):
                is_one = last_name(call) in objects.ADDS_ITEM
                return self.of(call.args[-1]) if is_one else self.items(call.args[-1], key)
            case Added(target):
                return self.of(target)
            case Row(call):
                return self._column(call, key)
            case ast.Call():
                return self._item_of_result(container, key)
            case Instance(node):
                found = self._methods(container, "__next__", "__iter__", "__getitem__")
                return [Item(node), *self._returned(found)]
            case ast.Constant() | Item():
                return [container]
        return [container] if isinstance(container, str) else [Item(container)]

    def _keeps_order(self, display: ast.expr) -> bool:
        """Whether nothing can rearrange it: a tuple, or a list that ``initialize`` hands back."""
        call = self.program.call_around(display)
        is_handed_back = call is not None and is_initialize(self.program.qualified(call.func))
        return isinstance(display, ast.Tuple) or is_handed_back

    def _item_of_result(self, call: ast.Call, key: object) -> Iterable[Origin]:
        name = next((o for o in self.of(call.func) if isinstance(o, str)), "")
        if name in ("builtins.enumerate", "builtins.zip") or last_name(call) == "items":
            return [Row(call)]
        if is_initialize(name):
            given = [argument(call, "models", 0), argument(call, "optimizers", 1)]
            return self._each(given[key : key + 1] if isinstance(key, int) else given)
        return [Item(call)]

    def _column(self, call: ast.Call, key: object) -> Iterator[Origin]:
        owner = receiver(call) or (call.args[0] if call.args else None)
        columns = [*call.args] if last_name(call) == "zip" else [None, owner]
        for column in columns[key : key + 1] if isinstance(key, int) else columns:
            yield from self.items(column) if column else [INDEX]


def is_property(function: Function) -> bool:
    return any(last_name(d) in ("property", "cached_property") for d in function.decorator_list)


def is_initialize(name: str) -> bool:
    """apex's ``amp.initialize`` returns the models and the optimizers that it is given."""
    return name.partition(".")[0] in ("apex", "amp_shim") and name.endswith(".initialize")
