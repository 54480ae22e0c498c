"""Rewrite the small members of amp's API: checkpoints, the loss scale, and cast control."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import replace

from codemods.edits import Code, Replace
from codemods.migration.imports.uses import Use
from codemods.migration.native.spelling import Spelling
from codemods.migration.patch import Patch
from codemods.program.program import Program
from codemods.program.syntax import arguments, is_constant, is_literal, is_load, last_name
from codemods.torch_api import precision
from codemods.training.loop import Setup
from codemods.training.obstacle import Obstacle

LOSS_SCALERS = "_amp_state.loss_scalers"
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
        if value and is_literal(value) and is_next and not (setup.loss_scale or setup.init_scale):
            setup = replace(setup, init_scale=value)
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


def rewrite_scaler_use(use: Use, scaler: str, spelling: Spelling) -> None:
    patch = spelling.patch
    call = patch.program.call_of(use.node)
    values = arguments(call) if call else []
    scale = _scale_of(use, patch.program) if use.member == LOSS_SCALERS else None
    if call and use.member == "state_dict" and not values and _is_only_stored(call, patch.program):
        patch.add(Replace(call, f"{scaler}.state_dict()"))
    elif call and use.member == "load_state_dict" and len(values) == 1:
        name = spelling.helper("load_scaler_state", call)
        patch.add(Replace(call, Code(f"{name}({scaler}, {{0}})", (values[0],))))
    elif scale and (isinstance(scale, ast.Call) or is_load(scale)):
        patch.add(Replace(scale, f"{scaler}.get_scale()"))
    else:
        raise Obstacle(use.node, f"this use of `{use.member}` has no native form")


def _is_only_stored(state: ast.Call, program: Program) -> bool:
    """GradScaler's state has other keys, so code that looks into it would fail."""
    keys = (key for m in program.mentioning("loss_scaler0") for key in m.nodes(ast.Constant))
    looks = isinstance(program.parent(state), ast.Subscript | ast.Attribute)
    return not (looks or any(is_constant(key, "loss_scaler0") for key in keys))


def registered_half(uses: Sequence[Use], program: Program) -> frozenset[str]:
    calls = (program.call_of(use.node) for use in uses if use.member == "register_half_function")
    return frozenset(_torch_function(call, program) for call in calls if call)


def rewrite_cast(use: Use, spelling: Spelling) -> None:
    patch, node = spelling.patch, use.node
    program = patch.program
    call = program.call_of(node)
    if use.member in ("float_function", "half_function"):
        is_library = call and any(program.qualified(value) for value in call.args)
        wish = "in_float32" if is_library and use.member == "float_function" else use.member
        patch.add(Replace(node, spelling.helper(wish, node)))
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
