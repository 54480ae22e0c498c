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
    initialize,
    load_state_dict,
    master_params,
    promote_function,
    register_float_function,
    register_half_function,
    register_promote_function,
    scale_loss,
    state_dict,
)
from amp_shim.amp import init as init
from amp_shim.amp import reset as reset

# Without `init` and `reset`: a star import would replace a script's `from torch.nn import init`.
__all__ = [
    "_amp_state",
    "amp",
    "disable_casts",
    "float_function",
    "half_function",
    "initialize",
    "load_state_dict",
    "master_params",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "scale_loss",
    "state_dict",
]
