"""Makes compiled code cast as eager code does. Neither compiler knows of the shim's kernels."""

import sys

import torch

from amp_shim import _torch
from amp_shim._process import Change


def install(change: Change) -> None:
    # TorchScript has lists of its own, and after a few calls it derives a backward pass that
    # assumes the usual dtypes. With a depth of 0, it runs each op as it stands.
    change.callback(_torch.set_script_fusion, _torch.set_script_fusion([("STATIC", 0)]))
    change.callback(_torch.set_script_autocast, _torch.set_script_autocast(False))

    # torch.compile stores a graph with its casts, under a key that a native run has too.
    for setting in _torch.graph_cache_settings():
        change.replace(setting, _torch.FORCED_VALUE, False)
    _forget_compiled_code()
    change.callback(_forget_compiled_code)


def _forget_compiled_code() -> None:
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
