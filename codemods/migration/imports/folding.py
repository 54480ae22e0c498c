"""Put in the answers of tests that can have only one, and drop the code that they rule out."""

from __future__ import annotations

import ast
from collections.abc import Mapping

from codemods.edits import Code, Replace, Unwrap
from codemods.migration.imports import guards
from codemods.migration.patch import Patch
from codemods.program.conditions import positive, simplified
from codemods.program.program import Program
from codemods.program.syntax import is_constant, is_pure, same

_JUMPS = ast.Return | ast.Raise | ast.Continue | ast.Break


def fold(answers: Mapping[ast.expr, bool], patch: Patch) -> None:
    program = patch.program
    answers = dict(_compared(program, test, answer) for test, answer in answers.items())
    for test in answers:
        whole = test
        while is_tested(program, whole) and (
            isinstance(parent := program.parent(whole), ast.BoolOp) or _is_not(parent)
        ):
            assert isinstance(parent, ast.expr)
            whole = parent
        parent = program.parent(whole)
        if parent is None or patch.is_settled(whole):
            continue
        new = simplified(whole, answers)
        if is_tested(program, whole):
            if not patch.is_settled(parent):
                _put(whole, parent, ast.Constant(True) if _is_tautology(new) else new, patch)
        elif isinstance(parent, ast.BoolOp) and whole is test:
            _drop_operands(parent, answers, patch)
        elif isinstance(new, ast.UnaryOp | ast.Constant):
            patch.add(Replace(whole, _code(new)))


def _compared(program: Program, test: ast.expr, answer: bool) -> tuple[ast.expr, bool]:
    """The answer for the whole of ``flag is False`` and its kin."""
    match parent := program.parent(test):
        case ast.Compare(_, [ast.Is() | ast.Eq()], [ast.Constant(bool(other))]):
            return parent, answer == other
        case ast.Compare(_, [ast.IsNot() | ast.NotEq()], [ast.Constant(bool(other))]):
            return parent, answer != other
    return test, answer


def is_tested(program: Program, node: ast.expr) -> bool:
    """Whether only its truth matters."""
    parent = program.parent(node)
    if isinstance(parent, ast.BoolOp):
        return is_tested(program, parent)
    is_cast = isinstance(parent, ast.Call) and program.qualified(parent.func) == "builtins.bool"
    return getattr(parent, "test", None) is node or _is_not(parent) or is_cast


def _is_not(node: ast.AST | None) -> bool:
    return isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)


def _is_tautology(node: ast.expr) -> bool:
    match node:
        case ast.BoolOp(ast.Or(), [left, right]) if is_pure(node):
            (first, holds), (second, also_holds) = positive(left), positive(right)
            return same(first, second) and holds != also_holds
    return False


def _drop_operands(chain: ast.BoolOp, answers: Mapping[ast.expr, bool], patch: Patch) -> None:
    """For an ``and`` or an ``or`` whose value is used: ``True and x`` is ``x``.

    ``x and True`` becomes ``bool(x)``, which gives False for any other false value.
    """
    if patch.is_settled(chain):
        return
    decisive = isinstance(chain.op, ast.Or)
    kept: list[ast.expr] = []
    for value in chain.values:
        if value not in answers:
            kept.append(value)
        elif answers[value] == decisive or value is chain.values[-1]:
            kept.append(ast.Constant(answers[value]))
            break
    is_cast = len(kept) > 1 and not decisive and is_constant(kept[-1], True)
    kept = kept[:-1] if is_cast else kept
    code = _code(ast.BoolOp(chain.op, kept))
    patch.add(Replace(chain, code._replace(template=f"bool({code.template})") if is_cast else code))


def _put(old: ast.expr, parent: ast.AST, new: ast.expr, patch: Patch) -> None:
    is_decided = isinstance(new, ast.Constant) and getattr(parent, "test", None) is old
    holds = is_constant(new, True)
    if is_decided and isinstance(parent, ast.If):
        _keep_one_arm(parent, holds, patch)
    elif is_decided and isinstance(parent, ast.IfExp):
        patch.add(Replace(parent, Code("{0}", (parent.body if holds else parent.orelse,))))
    elif is_decided and holds and isinstance(parent, ast.Assert):
        patch.remove(parent)
    else:
        patch.add(Replace(old, _code(new)))


def _keep_one_arm(branch: ast.If, holds: bool, patch: Patch) -> None:
    program = patch.program
    kept, dropped = (branch.body, branch.orelse) if holds else (branch.orelse, branch.body)
    if command := guards.command_in(program, dropped):
        patch.add(Replace(branch.test, repr(holds)))
        patch.note(command, "this ran only where apex was missing, and now never does")
    elif not kept:
        patch.remove(branch)
    else:
        patch.add(Unwrap(branch, "body" if holds else "orelse"))
        block = program.block(branch)
        for unreachable in block[block.index(branch) + 1 :] if isinstance(kept[-1], _JUMPS) else ():
            patch.remove(unreachable)


def _code(node: ast.expr) -> Code:
    """The operands that come from the source keep their text."""
    kept: list[ast.expr] = []

    def template(inner: ast.expr, is_operand: bool = True) -> str:
        if hasattr(inner, "lineno"):
            kept.append(inner)
            return f"{{{len(kept) - 1}}}"
        if isinstance(inner, ast.UnaryOp):
            return f"not {template(inner.operand)}"
        if not isinstance(inner, ast.BoolOp):
            return ast.unparse(inner)
        text = (" or " if isinstance(inner.op, ast.Or) else " and ").join(
            map(template, inner.values)
        )
        return f"({text})" if is_operand else text

    return Code(template(node, is_operand=False), tuple(kept))
