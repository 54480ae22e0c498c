"""Whether ``tensor.to(...)`` changes only the device."""

from __future__ import annotations

import ast

from codemods.program.calls import Calls
from codemods.program.origins import Origin
from codemods.program.program import Program
from codemods.program.syntax import argument

_GIVE_DEVICES = ("builtins.int", "builtins.str", "torch.cuda.current_device", "torch.device")


def only_moves(program: Program, call: ast.Call) -> bool:
    """False if an argument may be a dtype, or a tensor whose dtype is taken."""
    if argument(call, "dtype") or argument(call, "other") or argument(call, "tensor"):
        return False
    unnamed = [*call.args, *(keyword.value for keyword in call.keywords if keyword.arg is None)]
    origins = map(program.cached(Calls).origins.of, unnamed)
    return all(found and all(_is_device(program, o) for o in found) for found in origins)


def _is_device(program: Program, origin: Origin) -> bool:
    match origin:
        case ast.Constant() | ast.JoinedStr() | ast.Attribute(attr="device"):
            return True
        case ast.Call(function):
            return program.qualified(function) in _GIVE_DEVICES
    return False
