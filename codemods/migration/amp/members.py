"""Rewrite the small members of amp's API: checkpoints, the loss scale, and cast control."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import replace

from codemods.edits import Replace
from codemods.migration.imports.uses import Use
from codemods.migration.native.forms import Form
from codemods.migration.native.spelling import Spelling
from codemods.migration.obstacle import Obstacle
from codemods.migration.patch import Patch
from codemods.program.program import Program
from codemods.program.syntax import arguments, is_constant, is_literal, is_load, last_name
from codemods.torch_api import precision
from codemods.training.precision.setups import Setup

LOSS_SCALERS = "_amp_state.loss_scalers"
_BOUNDS = {"min_loss_scale", "max_loss_scale"}
#: These become calls of the scaler.
OF_SCALER = ("state_dict", "load_state_dict", LOSS_SCALERS)
CASTS = (
    "disable_casts",
    "float_function",
    "half_function",
    "register_float_function",
    "register_half_function",
)


def take_initial_scale(setup: Setup, uses: list[Use], patch: Patch) -> Setup:
    """Turn ``loss_scalers[0]._loss_scale = 2**20``, right after a setup, into an option of it."""
    program = patch.program
    statement = program.statement(setup.call)
    block = program.block(statement)
    for use in [use for use in uses if use.member == LOSS_SCALERS]:
        scale, owner = _scale_of(use, program), program.statement(use.node)
        value = program.assigned(scale) if scale and owner in block else None
        between = block[block.index(statement) + 1 : block.index(owner)] if value else []
        is_next = owner.lineno > statement.lineno and all(
            isinstance(s, ast.Expr) and last_name(s.value) in ("print", "info") for s in between
        )
        if value and is_literal(value) and is_next and setup.scaling.keys() <= _BOUNDS:
            setup = replace(setup, scaling={**setup.scaling, "init_scale": value})
            uses.remove(use)
            patch.remove(owner)
    return setup


def _scale_of(use: Use, program: Program) -> ast.expr | None:
    """The ``._loss_scale`` or ``.loss_scale()`` of the first loss, around a use."""
    item = program.parent(use.node)
    if not (isinstance(item, ast.Subscript) and is_constant(item.slice, 0)):
        return None
    match attribute := program.parent(item):
        case ast.Attribute(attr="_loss_scale"):
            return attribute
        case ast.Attribute(attr="loss_scale"):
            return program.call_of(attribute)
    return None


def state_use(use: Use, program: Program) -> ast.expr:
    """The whole expression that saves, loads or reads the loss scale."""
    call = program.call_of(use.node)
    if call and len(arguments(call)) == (use.member == "load_state_dict"):
        return call
    scale = _scale_of(use, program) if use.member == LOSS_SCALERS else None
    if scale and (isinstance(scale, ast.Call) or is_load(scale)):
        return scale
    raise Obstacle(use.node, f"this use of `{use.member}` has no native form", "remove it")


def rewrite_state_use(node: ast.expr, member: str, form: Form, patch: Patch) -> None:
    if member == "load_state_dict" and isinstance(node, ast.Call):
        form.load_state(node, arguments(node)[0])
    else:
        method = "state_dict" if member == "state_dict" else "get_scale"
        patch.add(Replace(node, f"{form.scale_holder(node)}.{method}()"))


def registered_half(uses: Sequence[Use], program: Program) -> frozenset[str]:
    calls = (program.call_of(use.node) for use in uses if use.member == "register_half_function")
    return frozenset(_torch_function(call, program) for call in calls if call)


def rewrite_cast(use: Use, spelling: Spelling) -> None:
    patch, node = spelling.patch, use.node
    program = patch.program
    call = program.call_of(node)
    if use.member in ("float_function", "half_function"):
        patch.add(Replace(node, spelling.helper(use.member, node)))
    elif call and use.member == "disable_casts":
        patch.add(Replace(call, spelling.autocast_off(call)))
    elif call and isinstance(program.parent(call), ast.Expr) and _is_redundant(use, call, spelling):
        patch.remove(program.statement(call))
    else:
        raise Obstacle(node, "autocast keeps no list to register with", "cast at the call instead")


def _is_redundant(use: Use, call: ast.Call, spelling: Spelling) -> bool:
    """Whether autocast does by itself what a registration asks for."""
    name = _torch_function(call, spelling.patch.program)
    if use.member == "register_half_function":
        return name in precision.LOWERED | {"einsum"}
    return name in precision.LOSSES | precision.FLOAT_ON_CUDA


def _torch_function(call: ast.Call, program: Program) -> str:
    match call.args:
        case [owner, ast.Constant(str() as name)]:
            return name if program.qualified(owner) in ("torch", "torch.nn.functional") else ""
    return ""
