"""O1: native autocast, on for the whole process, and corrected where apex cast differently."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from amp_shim import _process
from amp_shim._autocast import autograd, casts, compilers, functions, kernels, operators, table


def activate(device_types: Iterable[str], dtype: torch.dtype, params: Iterable[Tensor]) -> None:
    """Turn the casts on. ``params`` may have backward hooks already, which expect casts too."""
    casts.enable(device_types, dtype)
    for device_type in casts.device_types():
        tables = {"all": table.OPS | table.DEVICE_OPS.get(device_type, {})}
        if dtype is torch.bfloat16:
            tables["bfloat16"] = table.BFLOAT16_OPS.get(device_type, {})
        for name, ops in tables.items():
            install = functools.partial(kernels.install, device_type, ops)
            _process.apply(f"casts/kernels/{device_type}/{name}", install)
    _process.apply("casts/compilers", compilers.install)
    _process.apply("casts/operators", operators.install)
    _process.apply("casts/autograd", autograd.install)
    autograd.cast_existing_hooks(params)
    functions.wrap_registered()


def deactivate() -> None:
    functions.forget_registered()
    _process.undo("casts")
    casts.disable()
