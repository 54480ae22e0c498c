"""Plan the native form of one group, and collect the obstacles that prevent it."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from codemods.edits import Code, Insert, Replace, Unwrap
from codemods.findings import Options
from codemods.migration.amp import carried, members
from codemods.migration.amp.amp_calls import calls_of, unsupported
from codemods.migration.amp.arms import Arms
from codemods.migration.amp.backwards import read_backward
from codemods.migration.amp.master_params import rewrite_masters
from codemods.migration.amp.setups import only_halves, read_setup, remove_setup, with_level
from codemods.migration.imports import unimport
from codemods.migration.imports.uses import AmpFile, Use
from codemods.migration.native import conflicts
from codemods.migration.native.forms import choose_form, write_blocks
from codemods.migration.native.operands import Operands
from codemods.migration.native.plain import Plain
from codemods.migration.native.regions import Regions
from codemods.migration.native.spelling import Spelling
from codemods.migration.obstacle import Obstacle, Obstacles
from codemods.migration.patch import Patch
from codemods.program.calls import Code as Callback
from codemods.program.program import Program
from codemods.program.syntax import arguments, items
from codemods.training.precision import special_operations
from codemods.training.precision.analysis import Training
from codemods.training.precision.casts import is_backward
from codemods.training.precision.setups import Setup


def go_native(
    files: Sequence[AmpFile], program: Program, options: Options, obstacles: Obstacles
) -> Patch:
    """The patch is only of use if there are no obstacles."""
    patch = Patch(program)
    stored = [use.node for file in files for use in file.uses if carried.is_carried(use, program)]
    files = [replace(file, uses=[u for u in file.uses if u.node not in stored]) for file in files]
    patch.add(*(Replace(node, "True") for node in stored))
    uses = [use for file in files for use in file.uses if use.member]
    for node in stored:
        with obstacles.caught():
            uses += carried.uses_through(node, program)
    is_complete = not obstacles.found or not stored
    answers: dict[AmpFile, dict[ast.expr, bool]] = {}
    for file in files:
        with obstacles.caught():
            answers[file] = unimport.known_answers(file, program)
    if is_complete and (uses := list(dict.fromkeys(uses))):
        known = dict.fromkeys(stored, True)
        known |= {test: answer for found in answers.values() for test, answer in found.items()}
        _rewrite(uses, known, Spelling(options, patch), obstacles)
    for file in () if obstacles.found else files:
        unimport.remove_imports(file, answers[file], patch)
    return patch


def _rewrite(
    uses: list[Use], answers: Mapping[ast.expr, bool], spelling: Spelling, obstacles: Obstacles
) -> None:
    patch, program = spelling.patch, spelling.patch.program
    obstacles.found += unsupported(uses, spelling)
    setups = list(_read_setups(uses, spelling, obstacles))
    passes, backwards, state = calls_of("scale_loss", uses, program), [], {}
    for call in passes:
        with obstacles.caught():
            backwards.append(read_backward(call, program))
    for use in uses:
        with obstacles.caught():
            if use.member in members.OF_SCALER:
                state[members.state_use(use, program)] = use.member
            elif use.member in members.CASTS:
                members.rewrite_cast(use, spelling)
    if not setups or len(backwards) < len(passes):
        for node in () if obstacles.found else [*passes, *state][:1]:
            raise Obstacle(node, "no `initialize` with an optimizer goes with this")
        return

    training = Training(program, setups, backwards, answers)
    casts = training.casts
    if not (obstacles.found and casts.span):
        casts.mark_the_rest()
    refused = list(special_operations.refused_calls(casts))
    obstacles.found += _unseen_training(training)
    obstacles.found += conflicts.find_conflicts(casts, refused)
    obstacles.found += conflicts.existing_autocast(casts, patch)
    regions = Regions(casts)
    if obstacles.found:
        return

    operands, registered = Operands(casts, spelling), members.registered_half(uses, program)
    operands.exempt(refused, special_operations.lowered_by_autocast(casts, registered))
    operands.limit_fills()
    operands.widen_for_consumers()
    _write(training, regions, calls_of("master_params", uses, program), state, spelling)


def _write(
    training: Training,
    regions: Regions,
    masters: Sequence[ast.Call],
    state: Mapping[ast.expr, str],
    spelling: Spelling,
) -> None:
    """``state`` are the uses of the loss scale, each with its member of amp."""
    patch, program = spelling.patch, training.program
    checked = {edit.node for edit in patch.edits if isinstance(edit, Insert)}
    removed = [setup for setup in training.setups if remove_setup(setup, {}, patch)]
    emptied = {program.statement(setup.call) for setup in removed} - checked
    arms = Arms(masters, training, is_plain=True)
    merges = list(arms.merges())
    merged: dict[ast.AST, bool] = {merge.branch: merge.keeps_body for merge in merges}
    switches = [(branch, arm) for branch, arm in arms.switches() if branch not in merged]
    merged.update((branch, arm in branch.body) for branch, arm in switches)
    form = choose_form(training, regions, spelling, merged, list(state), emptied)
    if isinstance(form, Plain):
        for branch, arm in switches:
            test = f"{form.scaler.at(arm)}.is_enabled()"
            patch.add(Replace(branch.test, test if arm in branch.body else f"not {test}"))
    else:
        merges = list(Arms(masters, training, is_plain=False).merges())
    write_blocks(regions, form, spelling)
    blocks = (backward.statement for backward in training.backwards)
    patch.add(*(Unwrap(block) for block in blocks if isinstance(block, ast.With)))
    for node, member in state.items():
        members.rewrite_state_use(node, member, form, patch)
    rewrite_masters(masters, merges, training, spelling)


def _read_setups(uses: list[Use], spelling: Spelling, obstacles: Obstacles) -> Iterator[Setup]:
    patch = spelling.patch
    for call in calls_of("initialize", uses, patch.program):
        with obstacles.caught():
            setup = members.take_initial_scale(read_setup(call, spelling), uses, patch)
            if only_halves(setup):
                template = f"{spelling.helper('to_half', call)}({{0}})"
                remove_setup(setup, {m: Code(template, (m,)) for m in items(setup.models)}, patch)
                continue
            with obstacles.caught():
                setup = with_level(setup, spelling)
            yield setup


def _unseen_training(training: Training) -> Iterator[Obstacle]:
    casts, calls = training.casts, training.calls
    for step in casts.steps:
        given = (origin for value in arguments(step) for origin in calls.origins.of(value))
        if any(isinstance(origin, Callback) for origin in given):
            yield Obstacle(step, "apex ran the closure of a step in float32", "call it before")
    for node in (node for routine in casts.drivers for node in calls.body(routine)):
        match node:
            case ast.Attribute(owner, "step", ast.Load()) if not training.program.call_of(node):
                if training.effects.is_optimizer(owner):
                    yield Obstacle(node, "`step` is taken as a value here", "call it directly")
    if training.backwards:
        return
    for setup in (setup for setup in training.setups if setup.optimizers):
        yield Obstacle(setup.call, "no `scale_loss` of the project goes with this optimizer")
    if not any(setup.optimizers for setup in training.setups):
        routines = dict.fromkeys(map(training.program.routine, casts.marks))
        found = (calls.find(node, is_backward) for r in routines for node in calls.body(r))
        for node in dict.fromkeys(filter(None, found)):
            yield Obstacle(
                node, "this trains with no loss scale", "give `initialize` the optimizer"
            )
