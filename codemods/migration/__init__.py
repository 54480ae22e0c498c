"""Decide how each group of files leaves apex's amp, natively or on the shim, and plan the edits."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from codemods.analysis.program import Program
from codemods.analysis.project import Project
from codemods.migration.groups import Group, find_groups
from codemods.migration.native import go_native
from codemods.migration.obstacle import Obstacle
from codemods.migration.patch import Patch
from codemods.migration.requirements import requirement_notes
from codemods.migration.to_shim import swap_imports
from codemods.model import Finding, Options


def plan(project: Project, options: Options) -> list[Finding]:
    return [found for group in find_groups(project) for found in _plan(group, project, options)]


def _plan(group: Group, project: Project, options: Options) -> Iterator[Finding]:
    program = Program(project, group.paths)
    for file in group.files:
        program.add(file.module)
    mine = [file for file in group.files if file.module.path in project.targets]
    lead = next((file for file in mine if file.on_apex), mine[0])
    if options.to == "shim":
        reason = lead.module.finding(lead.first, "APEX002", "--to shim asked for it")
    else:
        try:
            _check_readable(group, program)
            patch = go_native(group.files, program, options)
        except Obstacle as obstacle:
            reason = program.module(obstacle.node).finding(obstacle.node, "APEX002", str(obstacle))
        else:
            yield from _offer(patch, "native torch.amp", group, project)
            return
    if not any(file.on_apex for file in group.files):
        yield from [reason] if options.to != "shim" else []
        return
    patch = Patch(program)
    for file in group.files:
        swap_imports(file, patch)
    patch.notes.append(reason)
    if not options.supports(2, 4):
        patch.note(lead.first, "amp_shim needs torch 2.4 or newer, which is above --target-torch")
    yield from _offer(patch, "amp_shim in place of apex", group, project)


def _check_readable(group: Group, program: Program) -> None:
    """A file that does not parse may hold a step or a clip that we would leave as it is."""
    for path in program.paths:
        trains = re.search(r"apex|amp\.|\.step\(|\.grad\b|clip_grad", program.text(path))
        if trains and program.project.try_module(path) is None:
            raise Obstacle(
                group.files[0].first, f"{path.name} is part of this program and does not parse"
            )


def _offer(patch: Patch, summary: str, group: Group, project: Project) -> Iterator[Finding]:
    patch.notes += requirement_notes(project.root, group.files[0].module.path)
    fix = patch.finish(summary)
    outside = sorted(set(fix.edits) - project.targets)
    mine = [file for file in group.files if file.module.path in project.targets]
    if outside:
        others = ", ".join(_shown(path, project) for path in outside)
        message = f"apex's amp can only be replaced here together with {others}; run amp-migrate on their folder"
        yield from (
            file.module.finding(file.first, "APEX001", message) for file in mine if file.on_apex
        )
        return
    if fix.edits:
        lead = next(
            (file for file in mine if any(use.member == "initialize" for use in file.uses)), mine[0]
        )
        yield lead.module.finding(lead.first, "APEX001", "uses apex's amp API", fix)
    yield from patch.leftovers


def _shown(path: Path, project: Project) -> str:
    return Path(os.path.relpath(path, project.root)).as_posix()
