"""Remove the imports of amp from a file that has gone native, with their guards."""

from __future__ import annotations

import ast
import re

from codemods.edits import Unwrap
from codemods.migration.apex import guards
from codemods.migration.apex.uses import AmpFile
from codemods.migration.patch import Patch
from codemods.program.scopes import Try, bound_name
from codemods.program.syntax import is_constant, is_pure, last_name
from codemods.training.obstacle import Obstacle


def known_answers(file: AmpFile) -> dict[ast.expr, bool]:
    """The tests of whether amp is there, which have one answer once it always is."""
    answers = guards.probes(file)
    for use in file.uses:
        if use.member:
            continue
        test = guards.presence(file, use.node)
        if not test:
            raise Obstacle(
                use.node,
                "amp itself is passed on or stored, so its uses cannot all be found",
                "import it where it is used",
            )
        answers.update(test)
    for alias in file.imports:
        for node in guards.stand_ins(file, alias):
            _check_stand_in(file, alias, node, is_tested=bool(answers))
    return answers


def _check_stand_in(file: AmpFile, alias: ast.alias, node: ast.AST, is_tested: bool) -> None:
    guard = guards.guard_of(file, alias)
    statement = file.module.statement(node)
    in_handler = guard and any(statement in handler.body for handler in guard.handlers)
    is_none = isinstance(statement, ast.Assign) and is_constant(statement.value, None)
    is_switch = is_tested and any(
        isinstance(outer, ast.If) for outer in file.module.ancestors(alias)
    )
    if is_switch or not (in_handler or is_none):
        raise Obstacle(
            node,
            f"`{bound_name(alias)}` is sometimes amp and sometimes something else",
            "import it unconditionally and test a flag instead",
        )


def remove_imports(file: AmpFile, answers: dict[ast.expr, bool], patch: Patch) -> None:
    module = file.module
    guards.keep_package(file, patch)
    for alias in file.imports:
        patch.remove(alias)
        name = bound_name(alias)
        for declaration in module.nodes(ast.Global):
            if declaration.names == [name]:
                patch.remove(declaration)
        for node in guards.stand_ins(file, alias):
            statement = module.statement(node)
            if isinstance(statement, ast.Assign) and statement.targets == [node]:
                patch.remove(statement)
    for guard in dict.fromkeys(guards.guard_of(file, alias) for alias in file.imports):
        if guard is not None:
            answers = answers | _remove_guard(file, guard, patch)
    guards.settle(file, answers, patch)


def _remove_guard(file: AmpFile, guard: Try, patch: Patch) -> dict[ast.expr, bool]:
    """Returns the tests of the guard's flag that only served to stop the program."""
    if (
        guards.other_imports(file, guard)
        or guard.finalbody
        or not _only_guards_import(guard, patch)
    ):
        guards.note_flags(file, guard, patch)
        return {}
    if all(map(patch.is_gone, guard.body)) and not guard.orelse and not _has_remarks(file, guard):
        patch.remove(guard)
    else:
        patch.add(Unwrap(guard))
    program = patch.program
    answers: dict[ast.expr, bool] = {}
    for flag in {flag.id: flag for flag in reversed(guards.flags_of(guard))}.values():
        bindings = file.module.bindings(flag.id, flag)
        live = [b for b in bindings if not _in_handler(guard, b, patch)]
        statement = program.statement(live[-1]) if live else None
        is_simple = isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Constant)
        uses = program.references(flag)
        if not is_simple or any(getattr(b, "lineno", 0) > (guard.end_lineno or 0) for b in live):
            guards.note_flags(file, guard, patch)
            continue
        assert isinstance(statement, ast.Assign)
        stops = [u for u in uses if program.module(u) is file.module]
        stops = [use for use in stops if guards.gives_up(program.statement(use))]
        answers.update(dict.fromkeys(stops, is_constant(statement.value, True, 1)))
        is_private = len(stops) == len(uses) and len(program.mentioning(flag.id)) == 1
        if not is_private:
            guards.note_flags(file, guard, patch)
        for binding in live if is_private else live[:-1]:
            owner = program.statement(binding)
            if (
                isinstance(owner, ast.Assign)
                and owner.targets == [binding]
                and is_pure(owner.value)
            ):
                patch.remove(owner)
    return answers


def _has_remarks(file: AmpFile, guard: Try) -> bool:
    """Whether its body has comments other than those that silence a linter about the import."""
    lines = file.module.source.lines[guard.lineno : guard.body[-1].end_lineno]
    return any(re.match(r"\s*#(?!\s*(?:noinspection|pylint|noqa|type:))", line) for line in lines)


def _in_handler(guard: Try, node: ast.AST, patch: Patch) -> bool:
    return any(patch.program.contains(handler, node) for handler in guard.handlers)


def _only_guards_import(guard: Try, patch: Patch) -> bool:
    """Whether its handlers are dead once the import has gone."""
    caught = {last_name(n) for h in guard.handlers for n in (ast.walk(h.type) if h.type else [h])}
    if caught <= {"ImportError", "ModuleNotFoundError"}:
        return True
    return all(
        patch.is_gone(s)
        or patch.is_settled(s)
        or (isinstance(s, ast.Assign) and is_pure(s.value))
        or (isinstance(s, ast.Expr) and last_name(s.value) in ("print", "info"))
        for s in guard.body
    )
