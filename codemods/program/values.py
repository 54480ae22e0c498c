"""Follow one object forward, through variables, attributes, containers, calls and returns."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from typing import TypeAlias

from codemods.program.binding import PARTIAL
from codemods.program.calls import Calls
from codemods.program.origins import is_property
from codemods.program.scopes import Function
from codemods.program.syntax import is_load, is_store, last_name

#: The keys that lead from a container down to the object. None stands for any key.
Keys: TypeAlias = tuple[object, ...]
_Step: TypeAlias = tuple[ast.AST, Keys]

_MAX_NESTING = 4
_INSPECTIONS = (ast.Assert, ast.Compare, ast.Expr, ast.FormattedValue, ast.If, ast.UnaryOp)


class Flow:
    """Where an object may be. The order of statements is ignored, so this errs towards more.

    ``derive`` gives the expression that stands for the same object as one that holds it, such as
    ``model.cuda()`` for ``model``. If ``is_nested``, a holder may also be a container of such
    objects, so whatever is taken out of it is a holder too. It is followed no further than
    where it ``ends``.
    """

    def __init__(
        self,
        calls: Calls,
        derive: Callable[[ast.expr], ast.expr | None] = lambda node: None,
        is_nested: bool = False,
        ends: Callable[[ast.expr], bool] = lambda node: False,
    ) -> None:
        self.is_nested, self.ends = is_nested, ends
        self.calls, self.program, self.derive = calls, calls.program, derive
        #: The expressions that may be the object, in the order found.
        self.holders: dict[ast.expr, None] = {}
        #: Those among them that rest on no more than the name of an attribute or a method.
        self.doubtful: set[ast.expr] = set()
        #: The expressions that may be a list, tuple or dict with the object directly in it.
        self.containers: set[ast.expr] = set()
        #: The holders and the containers together, in the order found.
        self.reached: list[ast.expr] = []
        #: Expressions that take the object, or a container of it, out of sight.
        self.exits: list[ast.expr] = []
        self._seen: dict[_Step, bool] = {}
        self._guessing = False

    def add(self, node: ast.AST, keys: Keys = (), doubtful: bool = False) -> None:
        """Start from an expression, an assignment's target or a parameter."""
        pending = [(node, keys, doubtful)]
        while pending:
            node, keys, doubtful = pending.pop()
            if len(keys) > _MAX_NESTING or self._seen.get((node, keys)) in (False, doubtful):
                continue
            self._seen[node, keys] = doubtful
            if isinstance(node, ast.expr) and not is_store(node):
                is_new = node not in self.holders and node not in self.containers
                if is_new and (not keys or (len(keys) == 1 and not doubtful)):
                    self.reached.append(node)
                if not keys:
                    self.holders[node] = None
                    (self.doubtful.add if doubtful else self.doubtful.discard)(node)
                elif len(keys) == 1 and not doubtful:
                    self.containers.add(node)
                steps = iter(()) if self.ends(node) else self._used(node, keys)
            else:
                steps = self._stored(node, keys)
            self._guessing = False
            pending += [(new, new_keys, doubtful or self._guessing) for new, new_keys in steps]

    def _stored(self, target: ast.AST, keys: Keys) -> Iterator[_Step]:
        if isinstance(target, ast.Name | ast.arg):
            yield from ((node, keys) for node in self.program.references(target))
        elif isinstance(target, ast.Tuple | ast.List) and (keys or self.is_nested):
            starred = any(isinstance(item, ast.Starred) for item in target.elts)
            for index, item in enumerate(target.elts):
                if isinstance(item, ast.Starred):
                    yield item.value, (None, *keys[1:])
                elif starred or not keys or keys[0] in (None, index):
                    yield item, keys[1:]
        elif isinstance(target, ast.Attribute):
            yield from self._field(target, keys)
        elif isinstance(target, ast.Subscript):
            yield from self._put(target.value, (_key(target.slice), *keys))

    def _put(self, container: ast.expr, keys: Keys) -> Iterator[_Step]:
        if isinstance(container, ast.Attribute):
            yield from self._field(container, keys)
        elif isinstance(container, ast.Subscript):
            yield from self._put(container.value, (_key(container.slice), *keys))
        else:
            yield from ((binding, keys) for binding in self.program.definitions(container))

    def _field(self, store: ast.Attribute, keys: Keys) -> Iterator[_Step]:
        program = self.program
        nodes = program.attributes(store.attr)
        yield from ((binding, keys) for binding in program.definitions(store))
        # With one assignment in the whole program, the name alone says which attribute it is.
        is_unique = list(filter(is_store, nodes)) == [store]
        made = set(self.calls.origins.of(store.value))
        owners = [kin for cls in self._classes(store.value) for kin in program.family(cls)]
        for node in filter(is_load, nodes):
            classes = self._classes(node.value)
            if not (owners and classes) or any(cls in owners for cls in classes):
                is_same = made == set(self.calls.origins.of(node.value)) and made
                self._guessing = not ((owners and classes) or is_unique or is_same)
                yield node, keys

    def _classes(self, owner: ast.expr) -> list[ast.ClassDef]:
        cls = self.program.instance_of(owner)
        return [cls] if cls else self.calls.classes(owner)

    def _used(self, node: ast.expr, keys: Keys) -> Iterator[_Step]:
        parent = self.program.parent(node)
        if not keys and (derived := self.derive(node)):
            yield derived, keys
        elif call := self.program.call_around(node):
            yield from self._passed(node, call, keys)
        elif isinstance(parent, ast.Assign):
            yield from ((target, keys) for target in parent.targets)
        elif isinstance(parent, ast.AnnAssign | ast.NamedExpr | ast.AugAssign):
            yield parent.target, keys
        elif isinstance(parent, ast.For | ast.comprehension):
            if (keys or self.is_nested) and node is parent.iter:
                yield parent.target, keys[1:]
        elif isinstance(parent, ast.Return):
            yield from self._returned(node, keys)
        elif isinstance(parent, ast.Yield):
            yield from self._returned(node, (None, *keys))
        elif isinstance(parent, ast.expr) and not isinstance(parent, _INSPECTIONS):
            yield from self._operand(node, parent, keys)
        elif not isinstance(parent, (*_INSPECTIONS, ast.While)):
            self.exits.append(node)

    def _operand(self, node: ast.expr, parent: ast.expr, keys: Keys) -> Iterator[_Step]:
        if isinstance(parent, ast.Tuple | ast.List):
            starred = any(isinstance(item, ast.Starred) for item in parent.elts)
            yield parent, (None if starred else parent.elts.index(node), *keys)
        elif isinstance(parent, ast.Dict) and node in parent.values:
            label = parent.keys[parent.values.index(node)]
            yield parent, (_key(label), *keys) if label else keys
        elif isinstance(parent, ast.ListComp | ast.GeneratorExp | ast.DictComp):
            yield parent, (None, *keys)
        elif isinstance(parent, ast.BoolOp | ast.IfExp):
            if node is not getattr(parent, "test", None):
                yield parent, keys
        elif isinstance(parent, ast.Subscript):
            if keys and node is parent.value and isinstance(parent.ctx, ast.Load):
                key = _key(parent.slice)
                if isinstance(parent.slice, ast.Slice):
                    yield parent, (None, *keys[1:])
                elif None in (key, keys[0]) or key == keys[0]:
                    yield parent, keys[1:]
        elif isinstance(parent, ast.Attribute):
            if keys and (call := self.program.call_of(parent)):
                yield from _container_method(call, keys)
        elif isinstance(parent, ast.BinOp):
            if keys and not isinstance(parent.op, ast.Mod):
                yield parent, (None, *keys[1:])
        elif not isinstance(parent, ast.Call):
            self.exits.append(node)

    def _passed(self, node: ast.expr, call: ast.Call, keys: Keys) -> Iterator[_Step]:
        name, parent = last_name(call), self.program.parent(node)
        library = self.program.qualified(call.func)
        is_builtin = library.startswith("builtins.")
        targets = self.calls.targets(call)
        if library == PARTIAL and call.args:
            targets = [f for f in self.calls.origins.of(call.args[0]) if isinstance(f, Function)]
        if library == "typing.cast":
            yield call, keys
        elif targets:
            self._guessing = self.calls.is_guess(call)
            for function in targets:
                bound = self.calls.bind(call, function)
                yield from ((parameter, keys) for parameter in bound if bound[parameter] is node)
                if node not in bound.values() or self._guessing:
                    self.exits.append(node)
        elif name in ("append", "extend") and isinstance(call.func, ast.Attribute):
            yield from self._put(call.func.value, (None, *keys[name == "extend" :]))
        elif is_builtin and name == "dict" and isinstance(parent, ast.keyword):
            yield call, (parent.arg, *keys) if parent.arg else keys
        elif is_builtin and keys and name in ("list", "tuple", "reversed", "iter"):
            yield call, (None, *keys[1:])
        elif (
            is_builtin
            and (keys or self.is_nested)
            and name in ("zip", "enumerate")
            and node in call.args
        ):
            yield call, (None, call.args.index(node) + (name == "enumerate"), *keys[1:])
        else:
            self.exits.append(node)

    def _returned(self, node: ast.expr, keys: Keys) -> Iterator[_Step]:
        function = self.program.routine(node)
        assert isinstance(function, Function)
        if is_property(function):
            for read in self.program.attributes(function.name):
                if function in self.calls.may_run(read):
                    yield read, keys
            return
        callers = self.calls.callers(function)
        if not callers or self.calls.escapes(function):
            self.exits.append(node)
        for call in callers:
            self._guessing = self.calls.is_guess(call)
            yield call, keys


def _container_method(call: ast.Call, keys: Keys) -> Iterator[_Step]:
    name = last_name(call)
    if name in ("values", "copy"):
        yield call, keys if name == "copy" else (None, *keys[1:])
    elif name == "items":
        yield call, (None, 1, *keys[1:])
    elif name in ("get", "pop"):
        key = _key(call.args[0]) if call.args else None
        if None in (key, keys[0]) or key == keys[0]:
            yield call, keys[1:]


def _key(node: ast.expr) -> object:
    return node.value if isinstance(node, ast.Constant) else None
