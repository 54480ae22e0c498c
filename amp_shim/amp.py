"""The names of ``apex.amp``, and ``reset``."""

import sys

from amp_shim._api.checkpoint import load_state_dict, state_dict
from amp_shim._api.handle import init
from amp_shim._api.initialize import initialize, reset
from amp_shim._api.scale_loss import scale_loss
from amp_shim._autocast.casts import disable_casts
from amp_shim._autocast.functions import (
    float_function,
    half_function,
    promote_function,
    register_float_function,
    register_half_function,
    register_promote_function,
)
from amp_shim._scaling.optimizer import master_params
from amp_shim._state import _amp_state

# apex.amp had a submodule `amp` with the same functions, which scripts import by name.
amp = sys.modules[__name__]

__all__ = [
    "_amp_state",
    "amp",
    "disable_casts",
    "float_function",
    "half_function",
    "init",
    "initialize",
    "load_state_dict",
    "master_params",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "reset",
    "scale_loss",
    "state_dict",
]
