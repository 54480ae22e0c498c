"""Write one program's mixed precision, in a plain form if one fits, or else the general one."""

from __future__ import annotations

import ast
from collections.abc import Collection, Mapping, Sequence

from codemods.edits import Insert, Replace, Wrap
from codemods.migration.loop import plain_steps
from codemods.migration.native.general import General
from codemods.migration.native.plain import Plain
from codemods.migration.native.regions import Region, Regions
from codemods.migration.native.spelling import Spelling
from codemods.migration.obstacle import NotPlain, Obstacle
from codemods.program.syntax import position
from codemods.training.precision.analysis import Training

Form = Plain | General


def choose_form(
    training: Training,
    regions: Regions,
    spelling: Spelling,
    merged: Mapping[ast.AST, bool],
    state: Sequence[ast.expr] = (),
    emptied: Collection[ast.stmt] = (),
) -> Form:
    try:
        steps = plain_steps(training, merged)
        return Plain(training, steps, regions.found, state, emptied, spelling)
    except NotPlain as cause:
        return General(training, regions.found, state, cause, spelling)


def write_blocks(regions: Regions, form: Form | None, spelling: Spelling) -> None:
    """Write the form's calls too. With no form there is no scale, and the blocks are always on."""
    patch, casts = spelling.patch, regions.casts
    losses = [backward.loss for backward in casts.backwards]
    hoisted: dict[ast.expr, str] = {}
    for region in regions.found:
        options = ["cache_enabled=False"] * regions.needs_cache_off(region)
        if options and not spelling.options.supports(1, 10):
            raise Obstacle(region.first, "before torch 1.10, autocast would use stale weights here")
        first = region.first
        autocast = form.autocast(region, *options) if form else spelling.autocast(first, *options)
        if autocast is None:
            continue
        patch.explain(first, "runs a model, which now needs autocast")
        if region.hoisted:
            hoisted |= _hoist(region, autocast, losses, spelling)
        else:
            patch.add(Wrap(first, region.statements[-1], autocast))
    for value in (value for value in hoisted if not (form and value in losses)):
        patch.add(Replace(value, hoisted[value]))
    if form:
        form.write(hoisted)
    if spelling.device == "cpu" and casts.program.mentioning("cuda"):
        patch.note(
            casts.runs.setups[0].call,
            "this project names CUDA, but with --device-type cpu the new code casts only on the "
            "CPU, and trains in float32 on a GPU; leave that option out unless you train on a CPU",
        )


def _hoist(
    region: Region, autocast: str, losses: Sequence[ast.expr], spelling: Spelling
) -> dict[ast.expr, str]:
    """Compute arguments under autocast, ahead of a statement that must stay outside."""
    patch, program = spelling.patch, spelling.patch.program
    values, names = sorted(region.hoisted, key=position), {}
    for index, value in enumerate(values):
        if any(e.node is not value and program.contains(value, e.node) for e in patch.edits):
            reason = "this argument runs a forward pass that needs more than autocast"
            raise Obstacle(value, reason, "compute it in a statement of its own")
        wishes = ["loss", "total_loss"] if value in losses else [f"result{index or ''}"]
        names[value] = patch.fresh_name(wishes, region.first)
    module = program.module(region.first)
    texts = (module.text(v) if v.lineno == v.end_lineno else ast.unparse(v) for v in values)
    lines = (f"\n    {names[value]} = {text}" for value, text in zip(values, texts, strict=True))
    patch.add(Insert(region.first, f"with {autocast}:{''.join(lines)}"))
    return names
