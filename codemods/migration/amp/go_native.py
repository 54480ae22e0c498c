"""Plan the native form of one group, or raise the Obstacle that prevents it."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from dataclasses import replace

from codemods.edits import Replace
from codemods.findings import Options
from codemods.migration.amp import carried, levels, members
from codemods.migration.amp.amp_calls import calls_by_member
from codemods.migration.amp.backwards import read_backward
from codemods.migration.amp.master_params import rewrite_masters
from codemods.migration.amp.master_weights import check_master_weights
from codemods.migration.amp.setups import read_setup, remove_setup
from codemods.migration.imports import unimport
from codemods.migration.imports.uses import AmpFile, Use
from codemods.migration.native.blocks import Blocks
from codemods.migration.native.existing_autocast import check_existing_autocast
from codemods.migration.native.operands import Operands
from codemods.migration.native.regions import Regions
from codemods.migration.native.scalers import Scaler, make_scalers, run_together
from codemods.migration.native.spelling import Spelling
from codemods.migration.patch import Patch
from codemods.program.calls import Calls
from codemods.program.program import Program
from codemods.training import special_operations
from codemods.training.analysis import Training
from codemods.training.obstacle import Obstacle


def go_native(files: Sequence[AmpFile], program: Program, options: Options) -> Patch:
    patch = Patch(program)
    stored = [use.node for file in files for use in file.uses if carried.is_carried(use, program)]
    files = [replace(file, uses=[u for u in file.uses if u.node not in stored]) for file in files]
    patch.add(*(Replace(node, "True") for node in stored))
    answers = {file: unimport.known_answers(file, program) for file in files}
    uses = [use for file in files for use in file.uses if use.member]
    uses += (use for node in stored for use in carried.uses_through(node, program))
    if uses := list(dict.fromkeys(uses)):
        known = dict.fromkeys(stored, True)
        known |= {test: answer for found in answers.values() for test, answer in found.items()}
        _rewrite(uses, known, Spelling(options, patch))
    for file in files:
        unimport.remove_imports(file, answers[file], patch)
    return patch


def _rewrite(uses: list[Use], answers: Mapping[ast.expr, bool], spelling: Spelling) -> None:
    patch, program = spelling.patch, spelling.patch.program
    called = calls_by_member(uses, spelling)
    setups = [read_setup(call, program.cached(Calls)) for call in called["initialize"]]
    setups = [members.take_initial_scale(setup, uses, patch) for setup in setups]
    backwards = [read_backward(call, program) for call in called["scale_loss"]]
    training = Training(program, setups, backwards, answers)
    check_master_weights(training)
    for call in () if training.optimizers else training.casts.plain_backward_passes():
        raise Obstacle(call, "the model trains although amp has no optimizer")

    casts_forward = levels.models_cast_themselves(training, patch)
    emptied = [
        program.statement(setup.call)
        for setup in setups
        if remove_setup(setup, levels.model_wrappers(setup, casts_forward, spelling), patch)
    ]
    regions = Regions(training.casts)
    if not any("O1" in s.levels or (s.casts_model and not casts_forward) for s in setups):
        regions.found = []
    elif not regions.found:
        raise Obstacle(setups[0].call, "no call of this model was found")
    operands = Operands(training.casts, regions.code_under_autocast(), spelling)
    _keep_precision(training, operands, members.registered_half(uses, program), bool(regions.found))

    scalers = make_scalers(training, emptied, spelling)
    owners = {use: _scaler_for(use, scalers) for use in uses if use.member in members.OF_SCALER}
    blocks = Blocks(training, regions, operands, emptied, only_at_o1=casts_forward)
    names = blocks.write_with(scalers)
    for use, scaler in owners.items():
        members.rewrite_scaler_use(use, names[scaler][use.node], spelling)
    for use in uses:
        if use.member in members.CASTS:
            members.rewrite_cast(use, spelling)
    rewrite_masters(called["master_params"], training, spelling)
    for setup in setups:
        levels.note_level(setup, patch)


def _keep_precision(
    training: Training, operands: Operands, registered: frozenset[str], has_blocks: bool
) -> None:
    casts, setups = training.casts, training.setups
    if all(setup.levels == {"O0"} for setup in setups):
        return
    nodes, spelling = operands.nodes, operands.spelling
    special_operations.check_backward_code(casts)
    check_existing_autocast(casts, set(nodes), spelling.patch)
    operands.exempt_refused()
    operands.limit_fills()
    if any("O1" in setup.levels for setup in setups):
        operands.exempt_unlisted(registered)
    if any(setup.casts_model for setup in setups):
        operands.exempt_widened([n for code in casts.forwards for n in casts.calls.body(code)])
    if has_blocks:
        operands.widen_for_consumers()


def _scaler_for(use: Use, scalers: Sequence[Scaler]) -> Scaler:
    """The scaler that a use of amp's state means. That use becomes one of its needs."""
    if not scalers:
        raise Obstacle(use.node, f"`amp.{use.member}` has no native form without an optimizer")
    if any(run_together(a, b) for a in scalers for b in scalers if a is not b):
        raise Obstacle(use.node, f"one `amp.{use.member}` cannot serve several scalers")
    for scaler in scalers[:-1]:
        if scaler.can_reach(use.node):
            break
    else:
        scaler = scalers[-1]
    scaler.needs.append(use.node)
    return scaler
