"""Tensors that are saved outside the blocks wait in host memory for the backward pass."""

import functools
import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from amp_shim import _torch
from amp_shim.memory import _private, _report
from amp_shim.memory._host import free_on_host
from amp_shim.memory._tensors import is_ordinary

_SMALLEST_BYTES = 128 * 2**10
# Pinned memory cannot be swapped out, and data loaders and other ranks need room too.
_SPARE_BYTES = 2 * 2**30

# torch keeps the pinned blocks that it has made, by size, and hands them out again.
_blocks_made: Counter[int] = Counter()
_blocks_in_use: Counter[int] = Counter()


@functools.cache
def avoid_fragmentation() -> None:
    """Gradients would settle in the gaps that each recomputed block leaves, and split them up."""
    is_set = any(name.endswith("_ALLOC_CONF") for name in os.environ)
    if sys.platform == "linux" and torch.version.cuda and not is_set:
        _private.set_allocator_settings("expandable_segments:True")


class _Parked:
    """The bytes of a storage, for all the saved tensors that are views of it."""

    def __init__(self, tensor: Tensor, block: int) -> None:
        storage = tensor.untyped_storage()
        self._original, self._device = StorageWeakRef(storage), tensor.device
        self._fetched: torch.UntypedStorage | None = None
        self._host = torch.empty(
            storage.nbytes(), dtype=torch.uint8, device="cpu", pin_memory=not tensor.is_cpu
        )
        self._host.copy_(tensor.new_empty(0, dtype=torch.uint8).set_(storage), non_blocking=True)
        _blocks_in_use[block] += 1
        _blocks_made[block] = max(_blocks_made[block], _blocks_in_use[block])
        weakref.finalize(self, _blocks_in_use.subtract, [block])

    def fetch(self) -> torch.UntypedStorage:
        # If the program still holds the tensor, a second copy would only take room.
        if (original := _torch.storage(self._original)) is not None:
            return original
        if self._fetched is None:
            self._fetched = self._host.to(self._device, non_blocking=True).untyped_storage()
        return self._fetched


class Offloading(torch.autograd.graph.saved_tensors_hooks):
    """For one pass. ``save_on_cpu`` would move weights too, and a tensor once for each use."""

    def __init__(self, device_type: str = "cuda") -> None:
        parked: weakref.WeakValueDictionary[Hashable, _Parked] = weakref.WeakValueDictionary()

        def pack(tensor: Tensor) -> Callable[[], Tensor]:
            if tensor.device.type == device_type and _is_worth_moving(tensor):
                stream = None if tensor.is_cpu else torch.cuda.current_stream(tensor.device)
                key = StorageWeakRef(tensor.untyped_storage()), _private.version(tensor), stream
                if storage := parked.get(key) or _park(tensor):
                    parked[key] = storage
                    return _moved(tensor, storage)
            # A node that held its own output would never be freed.
            kept = tensor if tensor.grad_fn is None else tensor.detach()
            version = _private.version(tensor)
            return lambda: _unchanged(kept, version)

        super().__init__(pack, lambda unpack: unpack())


def _is_worth_moving(tensor: Tensor) -> bool:
    if not is_ordinary(tensor) or tensor.nbytes < _SMALLEST_BYTES:
        return False
    base = _torch.base(tensor)
    is_weight = isinstance(base, torch.nn.Parameter) or (base.is_leaf and base.requires_grad)
    # A small part of a storage, such as a batch of the data set, frees nothing by going.
    is_part = 4 * tensor.nbytes < tensor.untyped_storage().nbytes()
    return not (is_weight or is_part or tensor.is_conj() or tensor.is_neg())


def _park(tensor: Tensor) -> _Parked | None:
    block = 1 << (tensor.untyped_storage().nbytes() - 1).bit_length()
    if (
        _blocks_in_use[block] >= _blocks_made[block]
        and (free_on_host() or 0) < block + _SPARE_BYTES
    ):
        _report.say("leaves some activations on the GPU, as no host memory is known to be free.")
        return None
    _report.say("keeps the activations that it does not recompute in host memory.")
    return _Parked(tensor, block)


def _moved(tensor: Tensor, storage: _Parked) -> Callable[[], Tensor]:
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    # This shares the tensor's count of writes, and none of its memory.
    witness, version = tensor.detach(), _private.version(tensor)
    witness.data = tensor.new_empty(0)
    return lambda: _unchanged(witness, version).new_empty(0).set_(storage.fetch(), *layout)


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """Autograd makes this check itself, but not for a tensor that goes through hooks."""
    if _private.version(tensor) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: it is at version {_private.version(tensor)}; expected version {version}."
        )
    return tensor
