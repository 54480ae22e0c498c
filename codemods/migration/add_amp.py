"""Give mixed precision to a training loop that runs in float32."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from pathlib import Path

from codemods.findings import Finding, Fix, Options
from codemods.migration.float32 import bfloat16, loops
from codemods.migration.home import with_computed_imports
from codemods.migration.native.conflicts import find_conflicts
from codemods.migration.native.forms import choose_form, write_blocks
from codemods.migration.native.general import General
from codemods.migration.native.operands import Operands
from codemods.migration.native.regions import Regions
from codemods.migration.native.spelling import Spelling
from codemods.migration.obstacle import Obstacle, within_budget
from codemods.migration.patch import Patch
from codemods.program.program import Program
from codemods.program.project import Project
from codemods.training.precision import special_operations
from codemods.training.precision.analysis import Training

CODE = "ADD001"


def plan_additions(project: Project, seeds: Sequence[Path], options: Options) -> Iterator[Finding]:
    """One finding for each program: with the fix, or with the reason why there is none."""
    done: set[Path] = set()
    for path in seeds:
        program = Program(project, [path])
        found = [] if path in done else loops.backward_calls(program)
        own = [call for call in found if program.module(call).path == path]
        if not own or loops.has_mixed_precision(program):
            continue
        program = with_computed_imports(program)
        found = loops.backward_calls(program)
        done.update(program.module(call).path for call in found)
        try:
            with within_budget(program, own[0]):
                patch = _add(program, found, options)
            fix = patch.finish(f"{options.dtype} mixed precision")
            if not project.targets.issuperset(fix.edits):
                raise Obstacle(own[0], "this needs edits to files that were not given")
        except Obstacle as obstacle:
            message = f"mixed precision was not added: {obstacle.reason}"
            yield program.module(obstacle.node).finding(obstacle.node, CODE, message)
        else:
            fix = fix._replace(otherwise=Fix("", {}, reason_code=CODE))
            yield program.module(own[0]).finding(own[0], CODE, "trains in float32", fix)


def _add(program: Program, calls: Sequence[ast.Call], options: Options) -> Patch:
    patch = Patch(program)
    spelling = Spelling(options, patch, options.dtype)
    is_scaled = options.dtype == "float16"  # bfloat16 has the range of float32.
    if is_scaled and spelling.is_old and spelling.device != "cuda":
        raise Obstacle(calls[0], "before torch 2.3, GradScaler only works on CUDA")
    if not (is_scaled or options.supports(1, 10)):
        raise Obstacle(calls[0], "before torch 1.10, autocast has no bfloat16")
    if options.dtype == "bfloat16" and spelling.device == "cuda":
        bfloat16.check_on_cuda(program)
    training = Training(program, *loops.describe(program, calls, is_scaled), {})
    casts = training.casts
    casts.mark_the_rest()
    refused = list(special_operations.refused_calls(casts))
    if is_scaled:
        loops.check_scaling(training)
    for obstacle in find_conflicts(casts, refused):
        raise obstacle
    regions, operands = Regions(casts), Operands(casts, spelling)
    operands.exempt(refused)
    if is_scaled:
        operands.limit_fills()
        operands.widen(filter(casts.is_alive, special_operations.beyond_range(casts.half)))
    operands.widen_for_consumers()
    form = choose_form(training, regions, spelling, {}) if is_scaled else None
    if isinstance(form, General):
        loops.check_optimizer_is_at_hand(training)
    write_blocks(regions, form, spelling)
    return patch
