"""Which names each scope binds, and where."""

from __future__ import annotations

import ast
import sys
from collections import defaultdict
from typing import Any, TypeAlias, get_args

from codemods.files import limits

Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef
Comprehension: TypeAlias = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
if sys.version_info >= (3, 11):
    Try: TypeAlias = ast.Try | ast.TryStar
else:
    Try: TypeAlias = ast.Try


class Scope:
    def __init__(
        self,
        node: ast.Module | ast.ClassDef | Function | ast.Lambda | Comprehension,
        parent: Scope | None,
    ) -> None:
        self.node = node
        self.parent = parent
        #: For each name, the nodes that bind it: a stored Name, arg, alias, def, class or handler.
        self.bindings: dict[str, list[ast.AST]] = defaultdict(list)
        #: Names declared ``global`` or ``nonlocal`` here, with the scope that really holds them.
        self.redirects: dict[str, Scope] = {}

    def owner(self, name: str) -> Scope | None:
        """The scope whose variable ``name`` means here; None for a builtin or an unbound name."""
        scope: Scope | None = self
        while scope is not None:
            if name in scope.redirects:
                return scope.redirects[name]
            if name in scope.bindings and (scope is self or not scope.is_class):
                return scope
            scope = scope.parent
        return None

    @property
    def is_class(self) -> bool:
        return isinstance(self.node, ast.ClassDef)


class Index:
    """One walk over a tree: every node in source order, with its parent and its scope."""

    def __init__(self, tree: ast.Module) -> None:
        self.top = Scope(tree, None)
        self.parents: dict[ast.AST, ast.AST] = {}
        self.scopes: dict[ast.AST, Scope] = {}
        self.opened: dict[ast.AST, Scope] = {tree: self.top}
        self.by_type: dict[type[ast.AST], list[ast.AST]] = defaultdict(list)
        with limits.room_to_recurse():
            self._visit(tree, None, self.top)
        del self.parents[tree]

    def _visit(self, node: Any, parent: Any, scope: Scope) -> None:
        """Runs for every node, hence the tests of exact types and a copy of ``children``'s loop."""
        kind = type(node)
        self.parents[node] = parent
        self.scopes[node] = scope
        self.by_type[kind].append(node)
        if kind is ast.Name:
            if type(node.ctx) is not ast.Load:
                self._bind(node, node.id, scope)
        elif kind is ast.Attribute:
            self._visit(node.value, node, scope)
        elif kind is ast.Constant:
            pass
        elif kind is ast.Call:
            self._visit(node.func, node, scope)
            for child in node.args + node.keywords:
                self._visit(child, node, scope)
        elif kind is ast.alias or (kind is ast.arg and node.annotation is None):
            self._bind(node, bound_name(node) or "", scope)
        elif kind in _SCOPED:
            self._visit_scoped(node, scope)
        else:
            for name in _CHILD_FIELDS[kind]:
                value = getattr(node, name)
                if type(value) is list:
                    for child in value:
                        if isinstance(child, ast.AST):
                            self._visit(child, node, scope)
                elif isinstance(value, ast.AST):
                    self._visit(value, node, scope)

    def _visit_scoped(self, node: ast.AST, scope: Scope) -> None:
        """A node that binds a name, or whose children may run in another scope."""
        if isinstance(node, ast.Global):
            if scope is not self.top:
                scope.redirects.update(dict.fromkeys(node.names, self.top))
        elif isinstance(node, ast.Nonlocal):
            outer = scope.parent or self.top
            scope.redirects.update({name: outer.owner(name) or outer for name in node.names})
        elif name := bound_name(node):
            self._bind(node, name, scope)
        inner = scope
        if isinstance(node, _OPENS_SCOPE):
            inner = self.opened[node] = Scope(node, scope)
        for field_name in _CHILD_FIELDS[type(node)]:
            if (value := getattr(node, field_name)) and not isinstance(value, str):
                home = self._scope_of(node, field_name, scope, inner)
                for child in value if isinstance(value, list) else [value]:
                    if isinstance(child, ast.AST):
                        self._visit(child, node, home)

    def _scope_of(self, node: ast.AST, field_name: str, scope: Scope, inner: Scope) -> Scope:
        """Decorators, bases, defaults and a first iterable run outside the scope that they open."""
        if isinstance(node, ast.arguments):
            return scope if field_name.endswith("defaults") else self.opened[self.parents[node]]
        if isinstance(node, ast.arg):
            return scope.parent or scope
        if isinstance(node, ast.comprehension):
            first = getattr(self.parents[node], "generators", [None])[0]
            return (scope.parent or scope) if field_name == "iter" and node is first else scope
        return inner if field_name == "body" or isinstance(node, Comprehension) else scope

    def _bind(self, node: ast.AST, name: str, scope: Scope) -> None:
        if type(self.parents[node]) is ast.NamedExpr:
            while isinstance(scope.node, Comprehension) and scope.parent:
                scope = scope.parent
        scope.redirects.get(name, scope).bindings[name].append(node)


# The parser makes one instance of each context and operator, so they have no single parent. The
# other fields hold text in every kind of node.
_WITHOUT_CHILDREN = {"ctx", "op", "ops", "arg", "asname", "attr", "id", "kind", "type_comment"}
_CHILD_FIELDS = {
    kind: [name for name in kind._fields if name not in _WITHOUT_CHILDREN]
    for kind in vars(ast).values()
    if isinstance(kind, type) and issubclass(kind, ast.AST)
}
_OPENS_SCOPE = ast.ClassDef | Function | ast.Lambda | Comprehension
_NAMED = ast.ClassDef | Function | ast.ExceptHandler | ast.MatchAs | ast.MatchStar
_SCOPED = frozenset(
    get_args(_OPENS_SCOPE | _NAMED | ast.Global | ast.Nonlocal)
    + get_args(ast.arguments | ast.arg | ast.comprehension)
)


def children(node: ast.AST) -> list[ast.AST]:
    """A quicker ``ast.iter_child_nodes``, which leaves out contexts and operators."""
    found = []
    for name in _CHILD_FIELDS[type(node)]:
        value = getattr(node, name, None)
        if type(value) is list:
            found += [child for child in value if isinstance(child, ast.AST)]
        elif isinstance(value, ast.AST):
            found.append(value)
    return found


def bound_name(node: ast.AST) -> str | None:
    """The name that a node binds, if it binds one. A star import binds ``*``."""
    if isinstance(node, ast.Name):
        return None if isinstance(node.ctx, ast.Load) else node.id
    if isinstance(node, ast.arg):
        return node.arg
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    return node.name if isinstance(node, _NAMED) else None
