"""One half-precision copy of a weight, however often a pass uses it.

Autocast's cache would go stale, because no counter shows a write through ``.data``. So every use
casts the weight afresh, but into the memory that the graph is keeping from the use before. That
memory is held weakly here, and goes with the graph.
"""

import weakref

import torch
from torch import Tensor, nn

from amp_shim import _torch
from amp_shim._policy import LOW_PRECISION

# For a weight's memory, its place in it and a dtype: its version then, and the copy's memory.
_copies: dict[tuple[object, ...], tuple[int, weakref.ref[torch.UntypedStorage]]] = {}


def convert(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """``tensor.to(dtype)``."""
    if dtype not in LOW_PRECISION or tensor.dtype is dtype or not _can_share(tensor):
        return tensor.to(dtype=dtype)  # By keyword, torch finds the overload sooner.
    source = weakref.ref(tensor.untyped_storage())
    key = (source, tensor.storage_offset(), tensor.shape, tensor.stride(), dtype)
    version = _torch.version(tensor)
    # After a write that autograd knows of, the earlier uses must keep the values that they saw.
    earlier = _copies.get(key)
    if earlier and earlier[0] == version and (memory := earlier[1]()) is not None:
        strides = torch.empty_like(tensor, device="meta").stride()
        copy = torch.empty(0, dtype=dtype, device=tensor.device)
        return copy.set_(memory, 0, tensor.shape, strides).copy_(tensor)
    copy = tensor.to(dtype=dtype)
    _copies[key] = version, weakref.ref(copy.untyped_storage())
    return copy


def forget() -> None:
    """End a pass. A graph that outlives it keeps its copies as they are."""
    _copies.clear()


def _can_share(tensor: Tensor) -> bool:
    """Whether this is a matrix of weights, or a view of one, that an ordinary graph may keep."""
    if tensor.ndim < 2:
        return False
    base = _torch.base(tensor)
    trained_by_hand = type(base) is Tensor and base.is_leaf and base.requires_grad
    return (
        (type(base) is nn.Parameter or trained_by_hand)
        and tensor.layout is torch.strided
        and torch.is_grad_enabled()
        and not tensor.is_inference()
        and not _torch.is_tracing()
    )
