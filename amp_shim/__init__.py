"""NVIDIA apex's amp API on PyTorch's own autocast and GradScaler.

The package stands in for both ``apex`` and ``apex.amp``, so either of these gives the whole API::

    import amp_shim as amp
    from amp_shim import amp
"""

from amp_shim import _requirements  # noqa: F401

# isort: split
from amp_shim import amp
from amp_shim.amp import (
    _amp_state,
    disable_casts,
    float_function,
    half_function,
    init,
    initialize,
    load_state_dict,
    master_params,
    promote_function,
    register_float_function,
    register_half_function,
    register_promote_function,
    reset,
    scale_loss,
    state_dict,
)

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
