"""Plan the native form of one group, or raise the Obstacle that prevents it."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from dataclasses import replace

from codemods.edits import Code, Replace
from codemods.findings import Options
from codemods.migration.apex import carried, levels, members, unimport
from codemods.migration.apex.backwards import read_backward
from codemods.migration.apex.masters import rewrite_masters
from codemods.migration.apex.setups import read_setup, remove_setup
from codemods.migration.apex.uses import AmpFile, Use
from codemods.migration.native.blocks import Blocks
from codemods.migration.native.enabled import render, terms_of_setup, unparse
from codemods.migration.native.existing_autocast import check_existing_autocast
from codemods.migration.native.operands import Operands
from codemods.migration.native.regions import Regions
from codemods.migration.native.scalers import Scaler, make_scalers, run_together
from codemods.migration.native.spelling import Spelling
from codemods.migration.patch import Patch
from codemods.program.calls import Calls
from codemods.program.program import Program
from codemods.program.syntax import is_constant, items, last_name
from codemods.training import special_operations
from codemods.training.analysis import Training
from codemods.training.loop import Setup
from codemods.training.obstacle import Obstacle

_CALLED = ("initialize", "scale_loss", "master_params")
_PRIVATE = ("_amp_stash", "_lazy_init_maybe_master_weights")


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
    called = _calls_by_member(uses, spelling)
    _check_private_names(program)
    _check_other_passes(called["scale_loss"], program)
    setups = [read_setup(call, program.cached(Calls)) for call in called["initialize"]]
    setups = [members.take_initial_scale(setup, uses, patch) for setup in setups]
    backwards = [read_backward(call, program) for call in called["scale_loss"]]
    training = Training(program, setups, backwards, answers)
    levels.check_master_weights(training)
    for call in () if training.optimizers else training.casts.plain_backward_passes():
        raise Obstacle(call, "the model trains although amp has no optimizer")

    is_cast = any(setup.casts_model for setup in setups)
    outside = levels.needs_float32_outputs(training) if is_cast else None
    casts_forward = outside is not None
    if outside or any(setup.halves_model for setup in setups):
        levels.check_models_are_listed(training)
    if outside:
        levels.check_models_can_cast_themselves(training)
        patch.note(outside, "at O2 this ran in float32, so at O2 only the model is under autocast")
    emptied = [
        program.statement(setup.call)
        for setup in setups
        if remove_setup(setup, _wrappers(setup, casts_forward, spelling), patch)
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


def _calls_by_member(uses: Sequence[Use], spelling: Spelling) -> dict[str, list[ast.Call]]:
    called: dict[str, list[ast.Call]] = {member: [] for member in _CALLED}
    for use in uses:
        call = spelling.patch.program.call_of(use.node)
        if call and use.member in called:
            called[use.member].append(call)
        elif use.member in called:
            reason = f"`amp.{use.member}` is passed on or stored"
            raise Obstacle(use.node, reason, "call it directly")
        elif use.member not in (*members.OF_SCALER, *members.CASTS):
            raise Obstacle(use.node, f"`amp.{use.member}` has no native form")
    if not called["initialize"]:
        raise Obstacle(uses[0].node, "the `initialize` that goes with this is not in the project")
    if spelling.is_old and spelling.device != "cuda":
        raise Obstacle(uses[0].node, "before torch 2.3, GradScaler only works on CUDA")
    return called


def _check_private_names(program: Program) -> None:
    for name in _PRIVATE:
        for module in program.mentioning(name):
            nodes: list[ast.expr] = [*module.nodes(ast.Attribute), *module.nodes(ast.Constant)]
            for node in nodes:
                if last_name(node) == name or (
                    is_constant(node, name) and not _is_idle(node, program)
                ):
                    raise Obstacle(node, f"`{name}` is private to apex, and has no native form")


def _check_other_passes(known: Sequence[ast.Call], program: Program) -> None:
    """amp may also reach a file in a way that we do not follow."""
    calls = program.cached(Calls)
    for node in program.attributes("scale_loss"):
        call, owner = program.call_of(node), node.value
        is_undefined = isinstance(owner, ast.Name) and not program.resolve(owner)
        if call and call not in known and not (is_undefined or calls.targets(call)):
            raise Obstacle(call, "this may be amp's `scale_loss`", "import amp in this file")


def _is_idle(node: ast.expr, program: Program) -> bool:
    """Whether the statement of a node only prints, or is an ``if`` that does nothing."""
    match program.statement(node):
        case ast.Expr(ast.Call(ast.Name("print"))) | ast.If(body=[ast.Pass()], orelse=[]):
            return True
    return False


def _wrappers(setup: Setup, casts_forward: bool, spelling: Spelling) -> dict[ast.expr, Code]:
    model = "{0}.half()" if setup.halves_model else "{0}"
    if not (setup.casts_model and casts_forward):
        return {node: Code(model, (node,)) for node in items(setup.models) if setup.halves_model}
    quote = spelling.quote(setup.call)
    terms = terms_of_setup(setup, spelling.patch.program.cached(Calls))
    tests = [render([term for term in terms if term.kind != "not O0"], quote)]
    if setup.level and not setup.levels <= {"O2", "O3"}:
        tests.append(
            f"({unparse(setup.level, quote)}) in " + spelling.quoted('("O2", "O3")', setup.call)
        )
    enabled = " and ".join(filter(None, tests))
    enabled = enabled and ", enabled=" + unparse(ast.parse(enabled, mode="eval").body, quote)
    option = enabled.replace("{", "{{").replace("}", "}}")
    helper = spelling.helper("autocast_forward", setup.call)
    return {node: Code(f"{helper}({model}{option})", (node,)) for node in items(setup.models)}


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
