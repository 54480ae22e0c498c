"""Answer the tests for apex that a migration left in the other files of its program."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.findings import Finding
from codemods.migration.imports import folding, guards, probes
from codemods.migration.imports.tied import TiedImports, tied_imports
from codemods.migration.patch import Patch
from codemods.program.module import Module
from codemods.program.names import within
from codemods.program.program import Program

_STAYS = (
    "the program still uses other parts of apex, so this test for apex stays; check that it "
    "does not switch mixed precision off"
)


def answer(program: Program, code: str) -> Iterator[Finding]:
    modules = program.mentioning("apex")
    found = [tied for module in modules for tied in tied_imports(program, module)]
    needs_apex = not all(tied.is_probe or tied.has_fallback for tied in found)
    needs_apex |= any(_names_apex(program, module) for module in modules)
    for module in modules:
        answers = probes.in_module(program, module)
        guarded = [tied for tied in found if tied.module is module and _asks_for_apex(tied)]
        places = [*answers, *(tied.imports[0].statement for tied in guarded)]
        if not places or module.path not in program.project.targets:
            continue
        if needs_apex:
            yield from (module.finding(place, "APEX003", _STAYS) for place in places)
        elif (patch := _answered(program, answers, guarded)).edits:
            fix = patch.finish("removed a test for apex, which the program no longer needs")
            yield module.finding(places[0], code, "apex is no longer needed", fix)


def _names_apex(program: Program, module: Module) -> bool:
    """Whether it asks for apex by a string, as ``import_module`` and some trainers take."""
    known = probes.in_module(program, module)
    return any(
        isinstance(text.value, str)
        and within(text.value, "apex")
        and (call := program.call_around(text)) is not None
        and not (call in known or program.parent(call) in known)
        for text in module.nodes(ast.Constant)
    )


def _asks_for_apex(tied: TiedImports) -> bool:
    return tied.is_probe and all(item.dotted == "apex" for item in tied.imports)


def _answered(program: Program, answers: dict[ast.expr, bool], guarded: list[TiedImports]) -> Patch:
    patch = Patch(program)
    for tied in guarded:
        aliases = [item.alias for item in tied.imports]
        for guard in tied.guards:
            if guards.is_needed(program, guard, aliases):
                continue
            if not guards.other_work(program, guard.fallback):
                for alias in guard.imports:
                    patch.remove(alias)
                guards.remove(guard, patch)
    folding.fold(answers, patch)
    return patch
