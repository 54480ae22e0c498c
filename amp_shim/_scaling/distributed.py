"""What the shim needs to know about other ranks.

It communicates only as a DDP wrapper is made, and over that wrapper's group. A collective on the
default group would hang a script in which only some ranks train, and would mix up the ranks of a
model-parallel one.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from amp_shim import _process
from amp_shim._policy import LOW_PRECISION
from amp_shim._process import Change
from amp_shim._scaling import pairs
from amp_shim._state import _amp_state

# torch's wrapper decides at each forward pass that records a graph whether backward will reduce.
# None stands for a wrapper that has made no such decision, and reads its switch during backward.
_wrappers: weakref.WeakKeyDictionary[DistributedDataParallel, bool | None] = (
    weakref.WeakKeyDictionary()
)


def has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def is_first_rank() -> bool:
    return not has_peers() or dist.get_rank() == 0


def watch(models: Iterable[nn.Module]) -> None:
    """Keep track of DDP wrappers, which scripts make after ``initialize`` and never show it."""
    _process.apply("distributed", _wrap_ddp)
    for model in models:
        for module in model.modules():
            if isinstance(module, DistributedDataParallel):
                track(module)


def track(wrapper: DistributedDataParallel) -> None:
    _wrappers.setdefault(wrapper, None)


@torch.no_grad()
def share_masters(wrapper: DistributedDataParallel) -> None:
    """Follow a wrapper's broadcast of the rounded weights with one of their masters."""
    if not (hasattr(_amp_state, "opt_properties") and _amp_state.opt_properties.master_weights):
        return
    group, ignored = wrapper.process_group, getattr(wrapper, "parameters_to_ignore", ())
    # Every half-precision weight is sent, since ranks may differ in which of them they train.
    for name, weight in wrapper.module.named_parameters():
        if weight.dtype in LOW_PRECISION and name not in ignored:
            values = torch.empty(weight.shape, dtype=torch.float32, device=weight.device)
            if (pair := pairs.find(weight)) is not None:
                pair.follow_layout()
            values.copy_(weight if pair is None else pair.precise_values())
            dist.broadcast(values, dist.get_global_rank(group, 0), group)
            if pair is not None:
                pair.master.copy_(values)
                pair.loaded, pair.out_of_date, pair.shared = None, True, True


def leaves_unreduced(weights: Iterable[Tensor]) -> bool:
    """Whether a backward pass over ``weights`` is under ``no_sync``."""
    paused = [
        wrapper
        for wrapper, reduces in list(_wrappers.items())
        if not (wrapper.require_backward_grad_sync if reduces is None else reduces)
    ]
    if not paused:
        return False
    ids = set(map(id, weights))
    return any(id(param) in ids for wrapper in paused for param in wrapper.parameters())


def _wrap_ddp(change: Change) -> None:
    construct = DistributedDataParallel.__init__
    run: Callable[..., Any] = DistributedDataParallel.forward

    @functools.wraps(construct)
    def __init__(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        share_masters(self)

    @functools.wraps(run)
    def forward(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            _wrappers[self] = self.require_backward_grad_sync
        return run(self, *args, **kwargs)

    change.replace(DistributedDataParallel, "__init__", __init__)
    change.replace(DistributedDataParallel, "forward", forward)
