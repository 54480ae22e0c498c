"""Choose where the scaler is made, so that it exists on every path, with or without amp."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from codemods.migration.native.enabled import OFF, Term, terms_of_test
from codemods.migration.native.wiring import Start, Wiring, check_takes_attributes
from codemods.migration.obstacle import NotPlain
from codemods.program.program import Routine, methods
from codemods.program.scopes import Function, Try
from codemods.program.syntax import (
    calls_under,
    flatten,
    is_literal,
    is_pure,
    is_store,
    last_name,
    position,
)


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
    lacking: list[ast.ClassDef] = []
    for routine, starts in wiring.homes.items():
        users = _users(wiring, routine)
        cls = program.class_of(routine)
        if routine in wiring.on_self and cls and isinstance(routine, Function):
            check_takes_attributes(program, cls)
            target = f"{routine.args.args[0].arg}.{wiring.name}"
            single = _single(wiring, starts, users, routine.body, emptied)
            lacking += [other for other in wiring.classes if cls not in program.lineage(other)]
            if single and routine.name == "__init__":
                yield replace(single, target=target)
            else:
                yield from _in_place(wiring, starts, users, target)
                lacking.append(cls)
        elif wiring.users.get(routine):
            yield from _variable(wiring, starts, users, emptied)
    for cls in dict.fromkeys(lacking):
        if set(program.lineage(cls)[1:]).isdisjoint(lacking):
            yield _default_attribute(wiring, cls)


def _variable(
    wiring: Wiring,
    starts: Sequence[Start],
    users: Sequence[ast.AST],
    emptied: Collection[ast.stmt],
) -> Iterator[Creation]:
    statements = [start.statement for start in starts]
    block = _shared_block(wiring, statements, users)
    if single := _single(wiring, starts, users, block, emptied):
        yield single
        return
    yield from _in_place(wiring, starts, users, wiring.name)
    # A disabled scaler stands in until `initialize` is reached, which it may never be.
    nodes = [*users, *statements]
    first = next(s for s in block if any(wiring.program.contains(s, node) for node in nodes))
    yield Creation(first, wiring.name, OFF, after=False)


def _in_place(
    wiring: Wiring, starts: Sequence[Start], users: Sequence[ast.AST], target: str
) -> Iterator[Creation]:
    for start in starts:
        statement = start.statement
        for loop in wiring.program.loops(statement)[:1]:
            if not any(wiring.program.contains(loop, user) for user in users):
                raise NotPlain(statement, "this sets up in a loop, for several optimizers")
        earlier = [user for user in users if position(user) < position(statement)]
        if earlier and wiring.is_captured:
            raise NotPlain(earlier[0], "this would keep a scaler from before the setup")
        is_used = any(wiring.program.contains(statement, user) for user in users)
        is_last = isinstance(statement, ast.Return)
        yield Creation(statement, target, start.terms, after=not (is_used or is_last))


def _default_attribute(wiring: Wiring, cls: ast.ClassDef) -> Creation:
    """A disabled scaler for the instances that never reach ``initialize``."""
    own = methods([cls], "__init__")
    heirs = methods(wiring.program.descendants(cls), "__init__")
    always_runs = all("__init__" in map(last_name, calls_under(init.body)) for init in heirs)
    if own and always_runs:
        owner: ast.ClassDef | Function = own[0]
        target = f"{own[0].args.args[0].arg}.{wiring.name}"
    else:
        owner, target = cls, wiring.name
    return Creation(owner.body[0], target, OFF, after=ast.get_docstring(owner) is not None)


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
    wiring: Wiring, starts: Sequence[ast.stmt], users: Sequence[ast.AST]
) -> list[ast.stmt]:
    program = wiring.program
    for outer in [starts[0], *program.ancestors(starts[0])] if users else ():
        if isinstance(outer, ast.stmt):
            block = program.block(outer)
            if all(any(program.contains(s, node) for s in block) for node in [*starts, *users]):
                return block
    return program.routine(starts[0]).body


def _single(
    wiring: Wiring,
    starts: Sequence[Start],
    users: Sequence[ast.AST],
    block: list[ast.stmt],
    emptied: Collection[ast.stmt],
) -> Creation | None:
    """One creation below the ``if``s around ``initialize``, with their tests in ``enabled``."""
    program = wiring.program
    start, *others = starts
    statement, terms = start.statement, list(start.terms)
    anchor = statement
    while statement not in block:
        branch = program.parent(statement)
        if isinstance(branch, ast.If) and _is_always_taken(branch, statement, wiring):
            statement = branch
            continue
        if not isinstance(branch, ast.If) or not _can_leave(branch, statement, terms, emptied):
            return None
        holds = statement in branch.body
        terms[:0] = terms_of_test(branch.test, holds, wiring.calls, wiring.runs.answers)
        anchor = statement = branch
    earlier = flatten(block[: block.index(statement)])
    returns = (
        any(isinstance(s, ast.Return) for s in earlier)
        and program.routine(statement) in wiring.on_self
    )
    if others or returns or any(position(user) < position(anchor) for user in users):
        return None
    if any(program.contains(anchor, user) for user in users):
        is_builder = anchor is start.statement and not start.is_direct
        return Creation(anchor, wiring.name, terms, after=False) if is_builder else None
    return Creation(anchor, wiring.name, terms, after=not isinstance(anchor, ast.Return))


def _is_always_taken(branch: ast.If, inner: ast.stmt, wiring: Wiring) -> bool:
    runs = wiring.runs
    return runs.conditions.truth(branch.test, {}, runs.answers) == (inner in branch.body)


def _can_leave(
    branch: ast.If, inner: ast.stmt, terms: Sequence[Term], emptied: Collection[ast.stmt]
) -> bool:
    """Whether the terms still have the same values below the ``if``, and no arm is left empty."""
    if any(term.is_option and not is_literal(term.node) for term in terms):
        return False  # It may only exist in the runs that take this arm.
    read = (node for test in (branch.test, *(t.node for t in terms)) for node in ast.walk(test))
    nodes = [node for arm in (branch.body, branch.orelse) for s in arm for node in ast.walk(s)]
    stored = {last_name(node) for node in nodes if is_store(node)} - {""}
    is_steady = is_pure(branch.test) and stored.isdisjoint(map(last_name, read))
    jumps = any(isinstance(node, ast.Return | ast.Break | ast.Continue) for node in nodes)
    rest = (s for s in branch.body if s not in emptied)
    is_emptied = inner in branch.body and all(
        isinstance(s, ast.Import | ast.ImportFrom | Try) for s in rest
    )
    return is_steady and not jumps and not (is_emptied and branch.orelse)
