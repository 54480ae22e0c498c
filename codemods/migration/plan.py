"""Decide how each group of files leaves apex's amp, natively or on the shim, and plan the edits."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from codemods.findings import Finding, Fix, Options
from codemods.migration.amp.go_native import go_native
from codemods.migration.home import with_computed_imports
from codemods.migration.imports.groups import Group, find_groups
from codemods.migration.imports.to_shim import swap_imports
from codemods.migration.imports.uses import AmpFile
from codemods.migration.obstacle import Obstacle, Obstacles, within_budget
from codemods.migration.patch import Patch
from codemods.program.program import Program
from codemods.program.project import Project


def plan(project: Project, options: Options) -> list[Finding]:
    findings: list[Finding] = []
    native: set[AmpFile] = set()
    fallbacks: list[tuple[Group, list[Finding]]] = []
    for group in find_groups(project):
        if _has_just_gone_to_shim(group, project):
            continue
        outcome = _try_native(group, project, options)
        if isinstance(outcome, list):
            fallbacks.append((group, outcome))
        else:
            is_used = any(use.member for file in group.files for use in file.uses)
            summary = (
                "native torch.amp" if is_used else "dropped an import of amp that nothing called"
            )
            findings += _offer(outcome, summary, group, project, _fallback(group, project, options))
            native.update(group.files)
    for group, reasons in fallbacks:
        group.files = [file for file in group.files if file not in native]
        if any(file.on_apex for file in group.files):
            patch = _to_shim(group, reasons, project, options)
            findings += _offer(patch, "amp_shim in place of apex", group, project)
        elif options.to != "shim":
            findings += reasons
    return findings


def _has_just_gone_to_shim(group: Group, project: Project) -> bool:
    """An earlier round of this run has given the reasons."""
    before = (project.original(file.module.path) for file in group.files)
    is_swapped = any(source and "amp_shim" not in source.text for source in before)
    return is_swapped and not any(file.on_apex for file in group.files)


def _program(group: Group, project: Project) -> Program:
    program = Program(project, [file.module.path for file in group.files])
    for file in group.files:
        program.add(file.module)
    return program


def _try_native(group: Group, project: Project, options: Options) -> Patch | list[Finding]:
    """The native rewrite, or the reasons why there is none."""
    if options.to == "shim":
        return [group.main.module.finding(group.main.first, "APEX002", "--to shim asked for it")]
    program = with_computed_imports(_program(group, project))
    for file in group.files:
        program.add(file.module)
    obstacles = Obstacles()
    with obstacles.caught():
        _check_readable(group, program)
    with obstacles.caught(), within_budget(program, group.main.first):
        patch = go_native(group.files, program, options, obstacles)
    places = ((program.module(obstacle.node), obstacle) for obstacle in obstacles.found)
    return sorted({module.finding(o.node, "APEX002", str(o)) for module, o in places}) or patch


def _fallback(group: Group, project: Project, options: Options) -> Fix:
    if not any(file.on_apex for file in group.files):
        return Fix("", {})
    patch = _to_shim(group, [], project, options)
    return patch.finish("amp_shim in place of apex")._replace(leftovers=patch.leftovers)


def _to_shim(group: Group, reasons: list[Finding], project: Project, options: Options) -> Patch:
    patch = Patch(_program(group, project))
    for file in group.files:
        swap_imports(file, patch)
    patch.notes += reasons
    _report_backward_elsewhere(group, patch)
    if not options.supports(2, 4):
        patch.note(group.main.first, "amp_shim needs torch 2.4 or newer, above --target-torch")
    return patch


def _report_backward_elsewhere(group: Group, patch: Patch) -> None:
    """A library that calls ``scale_loss`` for the script goes on importing apex itself."""
    uses = [use for file in group.files for use in file.uses]
    if any(use.member in ("", "scale_loss") for use in uses):
        return
    for call in (patch.program.call_of(use.node) for use in uses if use.member == "initialize"):
        if call and (call.args[1:] or any(k.arg == "optimizers" for k in call.keywords)):
            patch.unsolved(
                call,
                "no `scale_loss` goes with this optimizer; if a library calls it, the library "
                "still imports apex, so start the script with `python -m amp_shim`",
            )


def _check_readable(group: Group, program: Program) -> None:
    """A file that does not parse may hold a step or a clip that we would leave as it is."""
    for path, text in program.texts.items():
        trains = any(word in text for word in ("apex", "amp.", "step", "grad"))
        if trains and program.project.try_module(path) is None:
            raise Obstacle(
                group.main.first, f"{path.name} is part of this program and does not parse"
            )


def _offer(
    patch: Patch, summary: str, group: Group, project: Project, otherwise: Fix | None = None
) -> Iterator[Finding]:
    fix, own = patch.finish(summary), {file.module.path for file in group.files}
    purposes = {path: purpose for path, purpose in fix.purposes.items() if path not in own}
    fix = fix._replace(otherwise=otherwise, purposes=purposes)
    outside = sorted(set(fix.edits) - project.targets)
    mine = [file for file in group.files if file.module.path in project.targets]
    if outside:
        others = ", ".join(_shown(path, project) for path in outside)
        message = (
            f"apex's amp can only be replaced here together with {others}; "
            "run amp-migrate on a folder that holds them all, and name any that git ignores"
        )
        for file in mine:
            yield file.module.finding(file.first, "APEX001" if file.on_apex else "APEX002", message)
        return
    if fix.edits and mine:
        file = group.main if group.main in mine else mine[0]
        yield file.module.finding(file.first, "APEX001", "uses apex's amp API", fix)
    yield from patch.leftovers


def _shown(path: Path, project: Project) -> str:
    return Path(os.path.relpath(path, project.root)).as_posix()
