"""Remove the imports of amp from a file that has gone native, with their guards."""

from __future__ import annotations

import ast

from codemods.edits import Insert
from codemods.migration.imports import catalogue, folding, guards, probes
from codemods.migration.imports.guards import Guard
from codemods.migration.imports.uses import AmpFile
from codemods.migration.obstacle import Obstacle
from codemods.migration.patch import Patch
from codemods.program.program import Program
from codemods.program.scopes import bound_name
from codemods.program.syntax import is_constant


def known_answers(file: AmpFile, program: Program) -> dict[ast.expr, bool]:
    """The tests of whether amp is there, which have one answer once it always is."""
    answers = probes.for_amp(program, file)
    for use in file.uses:
        if use.member:
            continue
        test = probes.presence(program, use.node)
        if not test:
            raise Obstacle(
                use.node,
                "amp itself is passed on or stored, so its uses cannot all be found",
                "import it where it is used",
            )
        answers.update(test)
    for alias in file.imports:
        for node in _stand_ins(file, alias):
            _check_stand_in(program, alias, node, is_tested=bool(answers))
    for guard in guards.guards_of(program, file.imports):
        if not guards.is_needed(program, guard, file.imports):
            answers |= probes.flag_tests(program, guard)
    return answers


def _stand_ins(file: AmpFile, alias: ast.alias) -> list[ast.AST]:
    """The other bindings of an imported name, leaving out imports of the same thing."""
    bindings = file.module.bindings(bound_name(alias) or "", alias)
    return [node for node in bindings if not isinstance(node, ast.alias)]


def _check_stand_in(program: Program, alias: ast.alias, node: ast.AST, is_tested: bool) -> None:
    guard, statement = guards.guard_of(program, alias), program.statement(node)
    in_handler = guard is not None and statement in guard.fallback
    is_none = isinstance(statement, ast.Assign) and is_constant(statement.value, None)
    is_switch = is_tested and any(isinstance(outer, ast.If) for outer in program.ancestors(alias))
    if is_switch or not (in_handler or is_none):
        raise Obstacle(
            node,
            f"`{bound_name(alias)}` is sometimes amp and sometimes something else",
            "import it unconditionally and test a flag instead",
        )


def remove_imports(file: AmpFile, answers: dict[ast.expr, bool], patch: Patch) -> None:
    program = patch.program
    keep_package(file.shared_imports, patch)
    found = guards.guards_of(program, file.imports)
    kept = [guard for guard in found if guards.keeps_for_other_work(guard, patch)]
    for alias in file.imports:
        if guards.guard_of(program, alias) not in kept:
            _remove_import(file, alias, patch)
    for guard in found:
        is_removed = guard not in kept and not guards.is_needed(program, guard, file.imports)
        if is_removed:
            guards.remove(guard, patch)
        if guard not in kept:
            note_flags(guard, file, patch)
    folding.fold(answers, patch)


def _remove_import(file: AmpFile, alias: ast.alias, patch: Patch) -> None:
    module, name = file.module, bound_name(alias) or ""
    patch.remove(alias)
    for declaration in module.nodes(ast.Global):
        if declaration.names == [name]:
            patch.remove(declaration)
    if guard := guards.guard_of(patch.program, alias):
        guards.drop_stand_ins(guard, name, patch)
    for node in _stand_ins(file, alias):
        statement = module.statement(node)
        if isinstance(statement, ast.Assign) and statement.targets == [node]:
            patch.remove(statement)


def keep_package(imports: list[ast.alias], patch: Patch) -> None:
    """Turn ``import apex.amp`` into ``import apex`` where the rest of apex is still needed."""
    for alias in imports:
        patch.add(Insert(patch.program.statement(alias), "import apex"))
        patch.remove(alias)


def note_flags(guard: Guard, file: AmpFile, patch: Patch) -> None:
    """Tell the user if the flag of a guard chose between mixed precision and float32."""
    program = patch.program
    others = [program.qualified(alias) for alias in guard.imports if alias not in file.imports]
    if others and all(map(catalogue.is_provided, others)):
        return  # APEX004 replaces those, and says what becomes of the guard.
    for flag in guards.flags_of(program, guard)[:1]:
        if all(probes.only_stops(program, read) for read in program.references(flag)):
            continue
        if others:
            message = (
                f"`{flag.id}` now depends on the other imports of this `try` alone; check that no "
                "test of it that is left switches mixed precision off"
            )
        else:
            message = (
                f"what `{flag.id}` guarded now also runs, in mixed precision, on machines that "
                "lacked apex"
            )
        patch.note(guard.node, message)
