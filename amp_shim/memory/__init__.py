"""``--save-memory``: recompute a model's repeated blocks, and keep the rest in host memory.

torch's checkpointing does the first, and its hooks for saved tensors the second. This package
chooses the blocks, and sees to it that running one twice leaves no trace.
"""

import functools

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from amp_shim.memory import _calls, _private, _report
from amp_shim.memory._host import free_on_host
from amp_shim.memory._recompute import RecomputationError

__all__ = ["RecomputationError", "free_on_host", "install", "is_installed"]


@functools.cache
def install() -> None:
    """Save memory in every model of this process from now on. Calling it again is harmless."""
    setattr(nn.Module, _private.CALL, _calls.intercept(getattr(nn.Module, _private.CALL)))
    register_optimizer_step_post_hook(_after_update)


def is_installed() -> bool:
    return install.cache_info().currsize > 0


def _after_update(*_: object) -> None:
    if not torch.compiler.is_compiling():
        _report.tell_if_no_blocks()
