"""Small questions about one node that need no names resolved."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias
from weakref import WeakKeyDictionary

from codemods.program.scopes import Function

Loop: TypeAlias = ast.For | ast.AsyncFor | ast.While

_expressions: WeakKeyDictionary[ast.stmt, list[ast.expr]] = WeakKeyDictionary()

_WITHOUT_BLOCKS = ast.Assign | ast.Expr | ast.AugAssign | ast.Return | Function | ast.ClassDef
_PURE_CALLS = frozenset(
    """bool cast dim format get getattr hasattr int is_available isinstance len lower size
    startswith str upper""".split()
)


def last_name(node: ast.AST | None) -> str:
    """``c`` for ``a.b.c`` and for ``a.b.c()``; empty for anything that ends in no name."""
    if isinstance(node, ast.Call):
        node = node.func
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def root(node: ast.expr) -> ast.expr:
    """``a`` for ``a.b[0].c()``."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Starred | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node


def receiver(call: ast.Call) -> ast.expr | None:
    return call.func.value if isinstance(call.func, ast.Attribute) else None


def arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def argument(call: ast.Call, name: str, index: int | None = None) -> ast.expr | None:
    """What a call passes for a parameter, by keyword or at a position."""
    if index is not None and index < len(call.args):
        return call.args[index]
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def items(node: ast.expr | None) -> list[ast.expr]:
    """The items of a list or tuple that is written out, or else the one expression."""
    if node is None:
        return []
    return node.elts if isinstance(node, ast.List | ast.Tuple) else [node]


def same(left: ast.AST, right: ast.AST) -> bool:
    """Whether two expressions are spelled alike, be they read or assigned to."""
    return ast.unparse(left) == ast.unparse(right)


def is_constant(node: ast.AST | None, *values: object) -> bool:
    return isinstance(node, ast.Constant) and any(
        type(node.value) is type(value) and node.value == value for value in values
    )


def is_literal(node: ast.expr) -> bool:
    """Whether it is made of constants alone, as ``2**20`` is."""
    return not any(isinstance(inner, ast.Name) for inner in ast.walk(node))


def is_pure(node: ast.expr) -> bool:
    """Whether evaluating it twice, or not at all, changes nothing."""
    return not any(
        isinstance(inner, ast.NamedExpr | ast.Await | ast.Yield | ast.YieldFrom)
        or (isinstance(inner, ast.Call) and last_name(inner) not in _PURE_CALLS)
        for inner in ast.walk(node)
    )


def blocks(statement: ast.stmt) -> list[list[ast.stmt]]:
    """The blocks that run as part of a statement. A function's body is not among them."""
    if isinstance(statement, _WITHOUT_BLOCKS):
        return []
    arms = [*getattr(statement, "handlers", []), *getattr(statement, "cases", [])]
    own = [getattr(statement, name, []) for name in ("orelse", "finalbody")]
    return [b for b in (getattr(statement, "body", []), *(arm.body for arm in arms), *own) if b]


def flatten(statements: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """Statements and those nested in them, in source order."""
    stack = list(statements)[::-1]  # Not by recursion: each `elif` is one level deeper.
    while stack:
        statement = stack.pop()
        yield statement
        for block in reversed(blocks(statement)):
            stack += reversed(block)


def statements_under(node: ast.AST) -> Iterator[ast.stmt]:
    """Like ``flatten`` of its body, and into functions and classes too."""
    for statement in flatten(getattr(node, "body", [])):
        yield statement
        if isinstance(statement, Function | ast.ClassDef):
            yield from statements_under(statement)


def expressions(statement: ast.stmt) -> Sequence[ast.expr]:
    """The expressions of a statement outside its blocks, operands before their operations."""
    if statement not in _expressions:
        found, pending = [], list(ast.iter_child_nodes(statement))
        while pending:
            node = pending.pop()
            if not isinstance(node, ast.stmt):
                pending.extend(ast.iter_child_nodes(node))
                if isinstance(node, ast.expr):
                    found.append(node)
        _expressions[statement] = found[::-1]
    return _expressions[statement]


def calls(statement: ast.stmt) -> list[ast.Call]:
    return [node for node in expressions(statement) if isinstance(node, ast.Call)]


def calls_under(statements: Iterable[ast.stmt]) -> list[ast.Call]:
    return [call for statement in flatten(statements) for call in calls(statement)]


def position(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def parts(node: ast.AST) -> list[ast.expr]:
    """Every expression in a node, the node included."""
    return [inner for inner in ast.walk(node) if isinstance(inner, ast.expr)]


def is_load(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Load)


def is_store(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)
