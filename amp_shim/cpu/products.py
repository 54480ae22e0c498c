"""Matrix products and convolutions in half precision, at the speed of float32.

Few CPUs have fast kernels for them. Like a GPU's tensor cores, these multiply and add in float32,
and round the result once. They run below autograd, which saves the same tensors as on a GPU.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from amp_shim import _torch
from amp_shim._autocast import kernels
from amp_shim._policy import LOW_PRECISION
from amp_shim._process import Change
from amp_shim.cpu import private

_OPS = "mm addmm bmm baddbmm convolution convolution_backward".split()


def install(change: Change) -> None:
    library = torch.library.Library("aten", "IMPL")
    change.callback(_torch.destroy_library, library)
    for name in _OPS:
        op = getattr(torch.ops.aten, name).default
        library.impl(op, functools.partial(_kernel, op), private.LAST_KEY.name, with_keyset=True)


def _kernel(op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    run = functools.partial(op.redispatch, keys.remove(private.LAST_KEY), **kwargs)
    dtype, *others = {tensor.dtype for tensor in kernels.floating(args)} or [None]
    if others or dtype not in LOW_PRECISION:  # Mixed types are for torch to refuse.
        return run(*args)
    result = run(*kernels.converted(args, torch.float32, Tensor.to))
    if isinstance(result, Tensor):
        return result.to(dtype)
    return tuple(gradient if gradient is None else gradient.to(dtype) for gradient in result)
