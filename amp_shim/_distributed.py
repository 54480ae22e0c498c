"""What the shim needs to know about other ranks. It never communicates with them itself.

A collective on the default group would hang a script in which only some ranks train, and would
mix up the ranks of a model-parallel one.
"""

import contextlib
import weakref
from collections.abc import Iterable

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

_wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
_undo = contextlib.ExitStack()


def has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def is_first_rank() -> bool:
    return not has_peers() or dist.get_rank() == 0


def watch(models: Iterable[nn.Module]) -> None:
    """Keep track of DDP wrappers, which scripts make after ``initialize`` and never show it."""

    def note(module: nn.Module, *_: object) -> None:
        if isinstance(module, DistributedDataParallel):
            _wrappers.add(module)

    _undo.close()
    _undo.callback(register_module_module_registration_hook(note).remove)
    for model in models:
        for module in model.modules():
            note(module)


def unwatch() -> None:
    _undo.close()
    _wrappers.clear()


def left_unreduced(weights: Iterable[Tensor]) -> bool:
    """Whether the backward pass that just ran over ``weights`` was under ``no_sync``."""
    # The second flag remembers a forward pass under no_sync after that block has ended.
    paused = [
        wrapper
        for wrapper in _wrappers
        if not getattr(wrapper, "require_backward_grad_sync", True)
        or not getattr(wrapper, "require_forward_param_sync", True)
    ]
    if not paused:
        return False
    ids = set(map(id, weights))
    return any(id(param) in ids for wrapper in paused for param in wrapper.parameters())
