"""Which names each scope binds, and where."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef
Comprehension: TypeAlias = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


@dataclass(eq=False)
class Scope:
    node: ast.Module | ast.ClassDef | Function | ast.Lambda | Comprehension
    parent: Scope | None
    #: For each name, the nodes that bind it: a stored Name, arg, alias, def, class or handler.
    bindings: dict[str, list[ast.AST]] = field(default_factory=lambda: defaultdict(list))
    #: Names declared ``global`` or ``nonlocal`` here, with the scope that really holds them.
    redirects: dict[str, Scope] = field(default_factory=dict)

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
        # A stack, since generated code nests deeper than Python's recursion limit.
        stack: list[tuple[ast.AST, Scope]] = [(tree, self.top)]
        while stack:
            node, scope = stack.pop()
            self.scopes[node] = scope
            self.by_type[type(node)].append(node)
            self._bind(node, scope)
            stack.extend(reversed(list(self._children(node, scope))))

    def _children(self, node: ast.AST, scope: Scope) -> Iterator[tuple[ast.AST, Scope]]:
        inner = scope
        if isinstance(node, _OPENS_SCOPE):
            inner = self.opened[node] = Scope(node, scope)
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, _SHARED):
                self.parents[child] = node
                yield child, self._scope_of(child, node, scope, inner)

    def _scope_of(self, child: ast.AST, node: ast.AST, scope: Scope, inner: Scope) -> Scope:
        """Decorators, bases, defaults and a first iterable run outside the scope that they open."""
        if isinstance(node, ast.arguments):
            return self.opened[self.parents[node]] if isinstance(child, ast.arg) else scope
        if isinstance(node, ast.arg):
            return scope.parent or scope
        if isinstance(node, ast.comprehension):
            first = getattr(self.parents[node], "generators", [None])[0]
            return (scope.parent or scope) if child is node.iter and node is first else scope
        if isinstance(node, ast.Lambda):
            return inner if child is node.body else scope
        if isinstance(node, ast.ClassDef | Function):
            return inner if isinstance(child, ast.stmt) else scope
        return inner

    def _bind(self, node: ast.AST, scope: Scope) -> None:
        if isinstance(node, ast.Global):
            if scope is not self.top:
                scope.redirects.update(dict.fromkeys(node.names, self.top))
        elif isinstance(node, ast.Nonlocal):
            outer = scope.parent or self.top
            scope.redirects.update({name: outer.owner(name) or outer for name in node.names})
        elif name := bound_name(node):
            if isinstance(self.parents.get(node), ast.NamedExpr):
                while isinstance(scope.node, Comprehension) and scope.parent:
                    scope = scope.parent
            scope.redirects.get(name, scope).bindings[name].append(node)


_OPENS_SCOPE = ast.ClassDef | Function | ast.Lambda | Comprehension
# The parser makes one instance of each of these, so they have no single parent.
_SHARED = (ast.expr_context, ast.operator, ast.boolop, ast.unaryop, ast.cmpop)
_NAMED = ast.ClassDef | Function | ast.ExceptHandler | ast.MatchAs | ast.MatchStar


def bound_name(node: ast.AST) -> str | None:
    """The name that a node binds, if it binds one. A star import binds ``*``."""
    if isinstance(node, ast.Name):
        return None if isinstance(node.ctx, ast.Load) else node.id
    if isinstance(node, ast.arg):
        return node.arg
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    return node.name if isinstance(node, _NAMED) else None
