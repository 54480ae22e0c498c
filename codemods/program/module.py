"""One parsed file: its nodes, their places and what surrounds them."""

from __future__ import annotations

import ast
import io
import tokenize
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TypeVar, cast

from codemods.files.source import Source
from codemods.findings import Finding, Fix, Message, Place
from codemods.program.scopes import Function, Index, Scope

NodeT = TypeVar("NodeT", bound=ast.AST)


class Module:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.path = source.path
        self.tree = source.parse()

    @cached_property
    def index(self) -> Index:
        return Index(self.tree)

    def nodes(self, kind: type[NodeT]) -> list[NodeT]:
        """Every node of exactly this type, in source order."""
        return cast("list[NodeT]", self.index.by_type.get(kind, []))

    def named(self, name: str) -> list[ast.Name | ast.Attribute]:
        """Every variable, and then every attribute, that is spelled ``name``."""
        return self._by_name.get(name, [])

    @property
    def spellings(self) -> Iterable[str]:
        """The name of every variable and attribute, once."""
        return self._by_name.keys()

    @cached_property
    def _by_name(self) -> dict[str, list[ast.Name | ast.Attribute]]:
        found: dict[str, list[ast.Name | ast.Attribute]] = defaultdict(list)
        for variable in self.nodes(ast.Name):
            found[variable.id].append(variable)
        for attribute in self.nodes(ast.Attribute):
            found[attribute.attr].append(attribute)
        return found

    def parent(self, node: ast.AST) -> ast.AST | None:
        return self.index.parents.get(node)

    def call_of(self, node: ast.AST) -> ast.Call | None:
        """The call that has ``node`` as its function."""
        parent = self.parent(node)
        return parent if isinstance(parent, ast.Call) and parent.func is node else None

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes around ``node``, innermost first."""
        parents = self.index.parents
        while node in parents:
            node = parents[node]
            yield node

    def contains(self, outer: ast.AST, node: ast.AST) -> bool:
        return outer is node or outer in self.ancestors(node)

    def statement(self, node: ast.AST) -> ast.stmt:
        """The innermost statement that is or holds ``node``."""
        while not isinstance(node, ast.stmt):
            node = self.index.parents[node]
        return node

    def block(self, statement: ast.stmt) -> list[ast.stmt]:
        """The list of statements that ``statement`` is a member of."""
        parent = self.index.parents[statement]
        blocks = (getattr(parent, name, []) for name in ("body", "orelse", "finalbody"))
        return next(block for block in blocks if statement in block)

    def function(self, node: ast.AST) -> Function | None:
        """The innermost ``def`` whose body holds ``node``."""
        scope: Scope | None = self.scope(node)
        while scope is not None and not isinstance(scope.node, Function):
            scope = scope.parent
        return cast("Function", scope.node) if scope else None

    def scope(self, node: ast.AST) -> Scope:
        """The scope in which ``node`` runs."""
        return self.index.scopes[node]

    def bindings(self, name: str, at: ast.AST) -> list[ast.AST]:
        """Every node that binds the variable that ``name`` means at ``at``."""
        owner = self.scope(at).owner(name)
        return owner.bindings.get(name, []) if owner else []

    def text(self, node: ast.expr | ast.stmt) -> str:
        """The code of a node as its author wrote it."""
        (first, start), (last, end) = self.span(node)
        lines = self.source.lines[first - 1 : last]
        lines[-1] = lines[-1][:end]
        return "".join(lines)[start:]

    @cached_property
    def comments(self) -> dict[tuple[int, int], str]:
        """Each comment by its line and column."""
        tokens = tokenize.generate_tokens(io.StringIO(self.source.text, newline=None).readline)
        return {token.start: token.string for token in tokens if token.type == tokenize.COMMENT}

    def span(self, node: ast.expr | ast.stmt) -> tuple[tuple[int, int], tuple[int, int]]:
        """Start and end as (line, column), the column in characters from 0."""
        assert node.end_lineno is not None
        assert node.end_col_offset is not None
        return (
            (node.lineno, self.source.column(node.lineno, node.col_offset)),
            (node.end_lineno, self.source.column(node.end_lineno, node.end_col_offset)),
        )

    def place(self, node: ast.AST) -> Place:
        return Place(self.path, getattr(node, "lineno", 1))

    def finding(
        self, node: ast.AST, code: str, message: Message, fix: Fix | None = None
    ) -> Finding:
        line, offset = getattr(node, "lineno", 1), getattr(node, "col_offset", 0)
        return Finding(self.path, line, self.source.column(line, offset) + 1, code, message, fix)
