"""Where new code may stand, which names it may use, and how a message shows it."""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Sequence

from codemods.edits import Code, Edit, Insert, Replace
from codemods.program.module import Module
from codemods.program.scopes import bound_name
from codemods.program.syntax import expressions, is_pure

_SIMPLE = ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr | ast.Return


def can_precede(module: Module, node: ast.expr) -> bool:
    """Whether a statement put before that of ``node`` runs once before it, in the same scope."""
    statement = module.statement(node)
    if module.scope(node) is not module.scope(statement):
        return False
    if any(isinstance(inner, ast.NamedExpr) for inner in expressions(statement)):
        return False
    if isinstance(statement, ast.If):
        return not module.text(statement).startswith("elif")
    return isinstance(statement, _SIMPLE | ast.For)


def is_conditional(module: Module, node: ast.expr) -> bool:
    """Whether its statement can run without evaluating it."""
    around = itertools.takewhile(lambda n: not isinstance(n, ast.stmt), module.ancestors(node))
    return any(isinstance(outer, ast.IfExp | ast.BoolOp) for outer in around)


def can_hoist(module: Module, node: ast.expr) -> bool:
    """Whether ``node`` may be evaluated before its statement with no change in meaning."""
    if not can_precede(module, node) or is_conditional(module, node):
        return False
    start = node.lineno, node.col_offset
    return not any(
        isinstance(other, ast.Call) and (other.end_lineno or 0, other.end_col_offset or 0) <= start
        for other in expressions(module.statement(node))
        if module.scope(other) is module.scope(node)
    )


def is_inert(node: ast.expr) -> bool:
    """Whether it can be evaluated twice, at no cost, for the same tensor or views of it."""
    if isinstance(node, ast.Subscript):  # An index may be a mask, which gives a copy each time.
        axes = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        basic = all(isinstance(a, ast.Constant | ast.Slice) and is_pure(a) for a in axes)
        return basic and is_inert(node.value)
    return is_inert(node.value) if isinstance(node, ast.Attribute) else isinstance(node, ast.Name)


def unused_name(module: Module, at: ast.AST, *choices: str, taken: Sequence[str] = ()) -> str:
    """The first of ``choices``, or else a numbered one, that the code around does not use."""
    around = module.function(at) or module.tree
    used = {n.id if isinstance(n, ast.Name) else bound_name(n) for n in ast.walk(around)}
    numbered = (f"{choices[0]}_{number}" for number in itertools.count(2))
    return next(n for n in itertools.chain(choices, numbered) if n not in used and n not in taken)


def literal(node: ast.expr) -> str:
    """A short expression as part of a template."""
    return ast.unparse(node).replace("{", "{{").replace("}", "}}")


def preview(edits: Sequence[Edit]) -> str:
    """The new code on one line, for a message. The last edit must hold all inner ones."""
    replaced = {edit.node: edit for edit in edits if isinstance(edit, Replace)}
    shown = [edit for edit in edits if isinstance(edit, Insert) or edit is edits[-1]]
    texts = (_rendered(edit, replaced) for edit in shown if isinstance(edit, Insert | Replace))
    return "; ".join(ast.unparse(node) for text in texts for node in ast.parse(text).body)


def _rendered(edit: Insert | Replace, replaced: dict[ast.expr | ast.stmt, Replace]) -> str:
    if not isinstance(edit.code, Code):
        return edit.code
    others = {node: other for node, other in replaced.items() if other is not edit}

    def text(part: ast.expr) -> str:
        inner = {
            id(node): ast.parse(_rendered(others[node], others), mode="eval").body
            for node in ast.walk(part)
            if isinstance(node, ast.expr) and node in others
        }
        return f"({ast.unparse(copy.deepcopy(part, inner))})"

    return edit.code.template.format(*map(text, edit.code.parts))
