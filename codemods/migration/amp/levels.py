"""How the models are cast at O2 and O3.

There apex halved the model, widened its outputs, and ran everything else in float32.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from itertools import chain

from codemods.edits import Code
from codemods.migration.native.enabled import render, terms_of_setup, unparse
from codemods.migration.native.spelling import Spelling
from codemods.migration.patch import Patch
from codemods.program.calls import Calls
from codemods.program.constants import number
from codemods.program.program import closure
from codemods.program.syntax import items
from codemods.torch_api import libraries, precision
from codemods.training.analysis import Training
from codemods.training.half_values import HalfValues
from codemods.training.loop import LEVELS, Setup
from codemods.training.models import Callee
from codemods.training.obstacle import Obstacle

#: On a float16 output these give what they give on its float32 copy, up to one rounding.
_AS_GOOD_IN_HALF = precision.RESHAPES.union(
    precision.NEVER_HALF,
    precision.LOSSES,
    precision.FLOAT_ON_CUDA,
    precision.FLOAT_UNDER_APEX,
    dir(str),
    "abs append cat cpu extend get items kthvalue max mean min pop relu save sort stack".split(),
    "add_scalar isnan set_postfix topk values where".split(),
)
_SAFE_FACTORS = (1e-3, 100.0)


def models_cast_themselves(training: Training, patch: Patch) -> bool:
    """Whether the models get ``autocast_forward``, in place of blocks around their calls."""
    setups = training.setups
    outside = _needs_float32_outputs(training) if any(s.casts_model for s in setups) else None
    if outside or any(setup.halves_model for setup in setups):
        _check_models_are_listed(training)
    if outside:
        _check_models_can_cast_themselves(training)
        patch.note(outside, "at O2 this ran in float32, so at O2 only the model is under autocast")
    return outside is not None


def _needs_float32_outputs(training: Training) -> ast.expr | None:
    """The code around the models, if any, that would compute something else under autocast."""
    casts, ops, calls = training.casts, training.ops, training.calls

    def called(node: ast.expr) -> Iterator[ast.expr]:
        codes = [] if ops.runs_model(node) else calls.may_run(node)
        return (inner for code in codes for inner in calls.body(code))

    outside = closure((node for s in casts.marks for node in casts.cast_parts(s)), called)
    outside = [node for node in outside if not training.runs.is_off(node)]
    for node in outside:
        is_lowered = ops.may_lower(node) and not ops.runs_model(node)
        if is_lowered or ops.name(node) in precision.LOWERED_BY_AUTOCAST:
            return node
    inside = {node for code in casts.forwards for node in calls.body(code)} - set(outside)
    outputs = HalfValues(ops, (node for node in outside if ops.runs_model(node)), casts.widened)
    worse = chain(
        (use for node, use in outputs.uses() if _is_worse_in_half(node, use, outputs, training)),
        _worse_in_place(outputs, training),
        _dtypes_read(outputs, training),
    )
    alive = (use for use in worse if casts.is_alive(use) and not training.runs.is_off(use))
    return next((use for use in alive if use not in inside), None)


def _dtypes_read(half: HalfValues, training: Training) -> Iterator[ast.expr]:
    """What takes its dtype from an output was float32 too."""
    return (node for node in training.program.attributes("dtype") if node.value in half)


def _worse_in_place(half: HalfValues, training: Training) -> Iterator[ast.expr]:
    """The targets of ``output += x`` and of ``total += output``."""
    program = training.program
    for node in half.flow.holders:
        for operand in (node, *program.definitions(node)):
            if isinstance(update := program.parent(operand), ast.AugAssign):
                other = update.value if operand is update.target else update.target
                if _is_worse_arithmetic(update.op, other, operand is update.target, half, training):
                    yield update.target


def _is_worse_arithmetic(
    op: ast.operator, other: ast.expr, is_left: bool, half: HalfValues, training: Training
) -> bool:
    size = number(training.program, other)
    is_product = other in half and isinstance(op, ast.Mult | ast.Div)
    # A script that also runs at O1 has met its other operands in float16 already.
    is_new = not any("O1" in setup.levels for setup in training.setups)
    if is_new and size is None and not (isinstance(op, ast.Div) and is_left):
        return True
    return is_product or bool(size and not _SAFE_FACTORS[0] <= abs(size) <= _SAFE_FACTORS[1])


def _is_worse_in_half(node: ast.expr, use: ast.expr, half: HalfValues, training: Training) -> bool:
    ops = training.ops
    if isinstance(use, ast.BinOp):
        other = use.right if use.left is node else use.left
        return _is_worse_arithmetic(use.op, other, use.left is node, half, training)
    if not isinstance(use, ast.Call):
        return False
    if name := ops.name(use):
        is_torch = name in libraries.HARMLESS_METHODS or bool(training.calls.library(use))
        return is_torch and name not in _AS_GOOD_IN_HALF
    if ops.models.callee(use) is Callee.WEIGHTLESS:
        made = training.calls.origins.of(use.func)
        names = [training.calls.library(origin) for origin in made if isinstance(origin, ast.Call)]
        return not all("loss" in name.lower() and name not in precision.REFUSED for name in names)
    return bool(training.calls.library(use)) and ops.effects.is_unknown(use)


def _check_models_are_listed(training: Training) -> None:
    for node in training.models.given:
        if any(isinstance(o, ast.List | ast.ListComp) for o in training.calls.origins.of(node)):
            raise Obstacle(node, "at this level each of these models is cast", "write the list out")


def _check_models_can_cast_themselves(training: Training) -> None:
    """``autocast_forward`` only reaches ``forward``, and its class cannot be pickled."""
    program, casts = training.program, training.casts
    for node, use in HalfValues(training.ops, casts.half_inputs).uses():
        if (
            training.ops.runs_model(use)
            and training.models.callee(use) is Callee.PART
            and program.routine(use) not in casts.forwards
        ):
            raise Obstacle(node, "at O2 this float16 tensor met float16 weights outside `forward`")
    for node in training.models.flow.exits:
        call = program.call_around(node)
        if call and training.calls.library(call) in ("torch.save", "pickle.dump", "pickle.dumps"):
            reason = "at O2 the model has to return float32, and could then not be pickled whole"
            raise Obstacle(node, reason, "save its `state_dict()`")
    is_always_cast = not any("O1" in setup.levels for setup in training.setups)
    for statement, reasons in casts.marks.items():
        for node in reasons if is_always_cast and casts.is_in_iteration(statement) else ():
            is_forward = training.models.callee(node) is Callee.MODEL
            if not is_forward and training.ops.runs_model(node):
                raise Obstacle(
                    node, "at O2 this part of the model ran in float16 outside `forward`"
                )


def model_wrappers(setup: Setup, casts_forward: bool, spelling: Spelling) -> dict[ast.expr, Code]:
    """The code that each model of a setup is passed through, if any."""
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


def note_level(setup: Setup, patch: Patch) -> None:
    if setup.casts_model and not setup.halves_model:
        levels = (
            "O2 and O3 now keep" if setup.levels == LEVELS else f"{max(setup.levels)} now keeps"
        )
        patch.note(setup.call, f"{levels} the weights in float32, and autocast does the casting")
