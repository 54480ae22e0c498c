"""Rewrite the small members of amp's API: checkpoints, cast control and decorators."""

from __future__ import annotations

import ast

from codemods.edits import Code, Replace
from codemods.migration.apex.uses import Use
from codemods.migration.native.spelling import Spelling
from codemods.migration.patch import Patch
from codemods.program.syntax import arguments, is_constant, last_name
from codemods.training.obstacle import Obstacle

CHECKPOINTS = ("state_dict", "load_state_dict")
CASTS = ("disable_casts", "float_function", "half_function", "register_half_function")

_LOAD_SCALER = '''\
def {name}(scaler, state):
    """Resume the loss scale from a GradScaler's checkpoint, or from one made with apex."""
    if "loss_scaler0" in state:
        old = state["loss_scaler0"]
        state = {"scale": float(old["loss_scale"]), "_growth_tracker": old["unskipped"]}
    scaler.load_state_dict({**scaler.state_dict(), **state})
'''

# torch.amp.custom_fwd is no substitute: it also turns autocast off for the body.
_DECORATOR = '''\
def {name}(function):
    """Cast the floating-point arguments to {dtype} while autocast is on."""

    def cast(value):
        if type(value) in (list, tuple):
            return type(value)(map(cast, value))
        is_float = {torch}.is_tensor(value) and value.is_floating_point()
        return value.to({torch}.{dtype}) if is_float else value

    @{functools}.wraps(function)
    def wrapper(*args, **kwargs):
        if {torch}.is_autocast_enabled({device}):
            args, kwargs = cast(args), {key: cast(value) for key, value in kwargs.items()}
        return function(*args, **kwargs)

    return wrapper
'''


def rewrite_checkpoint(use: Use, scaler: str, spelling: Spelling, patch: Patch) -> None:
    call = patch.program.call_of(use.node)
    values = arguments(call) if call else []
    if call and use.member == "state_dict" and not values:
        patch.add(Replace(call, f"{scaler}.state_dict()"))
    elif call and use.member == "load_state_dict" and len(values) == 1:
        name = patch.define("load_scaler_state", spelling.quoted(_LOAD_SCALER, call), call)
        patch.add(Replace(call, Code(f"{name}({scaler}, {{0}})", (values[0],))))
    else:
        raise Obstacle(use.node, f"this use of `{use.member}` has no native form")


def rewrite_cast(use: Use, spelling: Spelling, patch: Patch) -> None:
    program, node = patch.program, use.node
    call = program.call_of(node)
    if use.member in ("float_function", "half_function"):
        patch.add(Replace(node, _decorator(use, spelling, patch)))
    elif call and use.member == "disable_casts":
        patch.add(Replace(call, spelling.autocast(call, "enabled=False", is_off=True)))
    elif call and isinstance(program.parent(call), ast.Expr) and _is_einsum(call):
        patch.remove(program.statement(call))  # Autocast runs it in fp16 anyway.
    else:
        raise Obstacle(node, "autocast keeps no list to register with", "cast at the call instead")


def _is_einsum(call: ast.Call) -> bool:
    return (
        len(call.args) == 2
        and last_name(call.args[0]) == "torch"
        and is_constant(call.args[1], "einsum")
    )


def _decorator(use: Use, spelling: Spelling, patch: Patch) -> str:
    top = patch.program.module(use.node).tree.body
    first = next(s for s in top if patch.program.contains(s, use.node))
    words = {
        "{dtype}": "float32" if use.member == "float_function" else "float16",
        "{torch}": patch.library("torch", first),
        "{functools}": patch.library("functools", first),
        "{device}": "" if spelling.device == "cuda" else f'"{spelling.device}"',
    }
    code = _DECORATOR
    for placeholder, word in words.items():
        code = code.replace(placeholder, word)
    return patch.define(use.member, spelling.quoted(code, use.node), use.node)
