"""Choose where a scaler is made, so that it exists on every path, with or without amp."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from codemods.analysis.program import Routine
from codemods.analysis.scopes import Function
from codemods.analysis.syntax import flatten, is_pure, is_store, last_name, position
from codemods.migration.enabled import Term, terms_of_test
from codemods.migration.wiring import Origin, Wiring

_OFF = (Term(ast.Constant(False)),)


@dataclass(frozen=True)
class Creation:
    """``target = GradScaler(enabled=all(terms))``, beside a statement."""

    statement: ast.stmt
    target: str
    terms: Sequence[Term]
    after: bool = True


def creations(wiring: Wiring, emptied: Collection[ast.stmt]) -> Iterator[Creation]:
    """``emptied`` are the calls of ``initialize`` that leave no statement behind."""
    program = wiring.program
    owners = []
    for routine, origins in wiring.homes.items():
        users = _users(wiring, routine)
        on_self = isinstance(routine, Function) and routine in wiring.on_self
        if not (users or on_self or routine in wiring.users):
            continue
        target = (
            f"{routine.args.args[0].arg}.{wiring.name}"
            if isinstance(routine, Function) and on_self
            else wiring.name
        )
        block = (
            routine.body
            if on_self
            else _shared_block(wiring, [o.statement for o in origins], users)
        )
        is_constructor = getattr(routine, "name", "") == "__init__"
        single = (
            _single(wiring, origins, users, block, emptied)
            if is_constructor or not on_self
            else None
        )
        if single:
            yield Creation(single.statement, target, single.terms, single.after)
        else:
            # A disabled scaler stands in until `initialize` is reached, which it may never be.
            for origin in origins:
                is_used = any(program.contains(origin.statement, user) for user in users)
                is_last = isinstance(origin.statement, ast.Return)
                yield Creation(origin.statement, target, origin.terms, not (is_used or is_last))
            if not on_self:
                nodes = [*users, *(origin.statement for origin in origins)]
                first = next(s for s in block if any(program.contains(s, node) for node in nodes))
                yield Creation(first, target, _OFF, after=False)
        if on_self and (cls := program.class_of(routine)):
            bases = [c for c in wiring.classes if cls not in program.lineage(c)]
            owners += [*bases, *([] if single else [cls])]
    for cls in dict.fromkeys(owners):
        if not set(program.lineage(cls)[1:]) & set(owners):
            has_docstring = ast.get_docstring(cls) is not None
            yield Creation(cls.body[0], wiring.name, _OFF, after=has_docstring)


def _users(wiring: Wiring, routine: Routine) -> list[ast.AST]:
    """The nodes of a routine at which the scaler must exist. Defining a function is none."""
    program = wiring.program
    own = [node for node in wiring.users.get(routine, []) if not isinstance(node, Function)]
    for function in wiring.above(wiring.at):
        if isinstance(function, Function):
            mentions = [*wiring.calls.callers(function), *program.references(function)]
            own += [node for node in mentions if program.routine(node) is routine]
    return own


def _shared_block(
    wiring: Wiring, origins: Sequence[ast.stmt], users: Sequence[ast.AST]
) -> list[ast.stmt]:
    program = wiring.program
    for outer in [origins[0], *program.ancestors(origins[0])] if users else ():
        if isinstance(outer, ast.stmt):
            block = program.block(outer)
            if all(any(program.contains(s, node) for s in block) for node in [*origins, *users]):
                return block
    return program.routine(origins[0]).body


def _single(
    wiring: Wiring,
    origins: Sequence[Origin],
    users: Sequence[ast.AST],
    block: list[ast.stmt],
    emptied: Collection[ast.stmt],
) -> Creation | None:
    """One creation below the ``if``s around ``initialize``, with their tests in ``enabled``."""
    program = wiring.program
    origin, *others = origins
    statement, terms = origin.statement, list(origin.terms)
    while statement not in block:
        branch = program.parent(statement)
        if not isinstance(branch, ast.If) or not _can_leave(branch, statement, emptied):
            return None
        holds = statement in branch.body
        terms[:0] = terms_of_test(branch.test, holds, wiring.calls, wiring.switch.answers)
        statement = branch
    earlier = flatten(block[: block.index(statement)])
    returns = (
        any(isinstance(s, ast.Return) for s in earlier)
        and program.routine(statement) in wiring.on_self
    )
    if others or returns or any(position(user) < position(statement) for user in users):
        return None
    if any(program.contains(statement, user) for user in users):
        is_builder = statement is origin.statement and not origin.is_direct
        return Creation(statement, "", terms, after=False) if is_builder else None
    return Creation(statement, "", terms, after=not isinstance(statement, ast.Return))


def _can_leave(branch: ast.If, inner: ast.stmt, emptied: Collection[ast.stmt]) -> bool:
    """Whether the test still gives the same answer below the ``if``, and no arm is left empty."""
    nodes = [node for arm in (branch.body, branch.orelse) for s in arm for node in ast.walk(s)]
    stored = {last_name(node) for node in nodes if is_store(node)} - {""}
    is_steady = is_pure(branch.test) and stored.isdisjoint(map(last_name, ast.walk(branch.test)))
    jumps = any(isinstance(node, ast.Return | ast.Break | ast.Continue) for node in nodes)
    rest = (s for s in branch.body if s not in emptied)
    is_emptied = inner in branch.body and all(
        isinstance(s, ast.Import | ast.ImportFrom | ast.Try) for s in rest
    )
    return is_steady and not jumps and not (is_emptied and branch.orelse)
