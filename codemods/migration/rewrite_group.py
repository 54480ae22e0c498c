"""Plan the native form of one group, or raise the Obstacle that prevents it."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence

from codemods.findings import Options
from codemods.migration import hazards
from codemods.migration.apex import members, unimport
from codemods.migration.apex.backwards import Backward, read_backward
from codemods.migration.apex.masters import rewrite_masters
from codemods.migration.apex.setups import Setup, note_level, read_setup, remove_setup
from codemods.migration.apex.uses import AmpFile, Use
from codemods.migration.forwards import Forwards
from codemods.migration.gradients import Gradients
from codemods.migration.inference import rewrite_inference
from codemods.migration.native.spelling import Spelling
from codemods.migration.operations import Operations
from codemods.migration.patch import Patch
from codemods.migration.regions import Regions
from codemods.migration.switch import Switch
from codemods.migration.training import Unit, note_other_optimizers, trace
from codemods.migration.unit_rewrite import UnitRewrite
from codemods.program.calls import Calls
from codemods.program.program import Program
from codemods.program.syntax import last_name
from codemods.training.obstacle import Obstacle

_CALLED = ("initialize", "scale_loss", "master_params")


def go_native(files: Sequence[AmpFile], program: Program, options: Options) -> Patch:
    patch = Patch(program)
    answers = {file: unimport.known_answers(file) for file in files}
    if uses := [use for file in files for use in file.uses if use.member]:
        known = {test: answer for found in answers.values() for test, answer in found.items()}
        _rewrite(uses, known, Spelling(options, patch))
    for file in files:
        unimport.remove_imports(file, answers[file], patch)
    return patch


def _rewrite(uses: Sequence[Use], answers: Mapping[ast.expr, bool], spelling: Spelling) -> None:
    patch, program = spelling.patch, spelling.patch.program
    called = _calls_by_member(uses, spelling)
    hazards.check_private_state(program)

    calls = program.cached(Calls)
    setups = [read_setup(call, calls) for call in called["initialize"]]
    backwards = [read_backward(call, program) for call in called["scale_loss"]]
    switch = Switch(calls, called["initialize"], answers)
    if not (backwards or any(setup.optimizers for setup in setups)):
        _refuse_members_of_training(uses)
        rewrite_inference(setups, switch, spelling)
    else:
        _rewrite_training(uses, setups, backwards, switch, spelling)
    for use in uses:
        if use.member in members.CASTS:
            members.rewrite_cast(use, spelling, patch)


def _refuse_members_of_training(uses: Sequence[Use]) -> None:
    for use in uses:
        if use.member in ("master_params", *members.CHECKPOINTS):
            raise Obstacle(use.node, f"`amp.{use.member}` has no native form without an optimizer")


def _rewrite_training(
    uses: Sequence[Use],
    setups: Sequence[Setup],
    backwards: Sequence[Backward],
    switch: Switch,
    spelling: Spelling,
) -> None:
    patch, program, calls = spelling.patch, switch.program, switch.calls
    for setup in setups:
        if setup.optimizers is None:
            reason = "this `initialize` has no optimizer, in a program that also trains with amp"
            raise Obstacle(setup.call, reason, "delete it and run its model under torch.autocast")
    units = trace(setups, backwards, switch)
    ops = Operations(calls, setups)
    reads = [Gradients(unit, units, ops, switch).plan(patch) for unit in units]
    regions = Regions(Forwards(units, ops, switch))
    if any(setup.levels != {"O0"} for setup in setups):
        hazards.check_casts(regions, switch, patch)
    checkpoints = [use for use in uses if use.member in members.CHECKPOINTS]
    if checkpoints and len(units) > 1:
        raise Obstacle(checkpoints[0].node, "one saved state cannot serve several scalers")

    emptied = [program.statement(setup.call) for setup in setups if remove_setup(setup, patch)]
    routines = [routine for found in reads for routine in found.timeline.routines]
    around = [*routines, *regions.marks, *regions.arguments, *(use.node for use in uses)]
    for unit, found in zip(units, reads, strict=True):
        name = patch.shared_name(_scaler_names(unit, len(units) > 1), around)
        UnitRewrite(found, regions, spelling).run(name, checkpoints, emptied)
    masters = (program.call_of(use.node) for use in uses if use.member == "master_params")
    rewrite_masters(list(filter(None, masters)), backwards, ops, spelling)
    for setup in setups:
        note_level(setup, patch)
    note_other_optimizers(units, patch)


def _calls_by_member(uses: Sequence[Use], spelling: Spelling) -> dict[str, list[ast.Call]]:
    called: dict[str, list[ast.Call]] = {member: [] for member in _CALLED}
    for use in uses:
        call = spelling.patch.program.call_of(use.node)
        if call and use.member in called:
            called[use.member].append(call)
        elif use.member in called:
            raise Obstacle(
                use.node, f"`amp.{use.member}` is passed on or stored", "call it directly"
            )
        elif use.member not in (*members.CHECKPOINTS, *members.CASTS):
            raise Obstacle(use.node, f"`amp.{use.member}` has no native form")
    if not called["initialize"]:
        raise Obstacle(uses[0].node, "the `initialize` that goes with this is not in the project")
    if spelling.is_old and spelling.device != "cuda":
        raise Obstacle(uses[0].node, "before torch 2.3, GradScaler only works on CUDA")
    return called


def _scaler_names(unit: Unit, is_one_of_several: bool) -> list[str]:
    if not is_one_of_several:
        return ["scaler", "grad_scaler", "amp_scaler"]
    optimizer = last_name(next(iter(unit.members))) or "optimizer"  # `scaler_d` for `optimizer_d`.
    derived = re.sub(r"(?i)opt(?:im(?:i[sz]er)?)?", "scaler", optimizer, count=1)
    return [derived, f"{optimizer}_scaler"]
