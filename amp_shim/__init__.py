"""NVIDIA apex's amp API on PyTorch's own autocast and GradScaler.

The package stands in for both ``apex`` and ``apex.amp``, so either of these gives the whole API::

    import amp_shim as amp
    from amp_shim import amp
"""

import importlib
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from amp_shim import contrib as contrib
    from amp_shim import fp16_utils as fp16_utils
    from amp_shim import multi_tensor_apply as multi_tensor_apply
    from amp_shim import normalization as normalization
    from amp_shim import optimizers as optimizers
    from amp_shim import parallel as parallel
    from amp_shim.launcher import install as install
else:
    _REST_OF_APEX = (
        "contrib fp16_utils multi_tensor_apply normalization optimizers parallel".split()
    )

    def __getattr__(name: str) -> object:
        """Load the launcher and the rest of apex only for a script that uses them."""
        if name == "install":
            return importlib.import_module("amp_shim.launcher").install
        if name in _REST_OF_APEX:
            return importlib.import_module(f"amp_shim.{name}")
        raise AttributeError(f"module 'amp_shim' has no attribute {name!r}")
