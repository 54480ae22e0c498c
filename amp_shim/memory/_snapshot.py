"""The state of the program as a block found it, which is put back while the block runs again.

So the second run draws the same numbers and sees the same settings, and what it counts, collects
or adds to a buffer is undone afterwards.
"""

import contextlib
import operator
import random
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import cuda, cudnn

from amp_shim._containers import map_items
from amp_shim.memory import _places, _private
from amp_shim.memory._places import Access
from amp_shim.memory._reach import Reach
from amp_shim.memory._tensors import detached, is_ordinary, unexpanded

_LARGEST_COPY_BYTES = 64 * 2**20
_LONGEST_VECTOR = 2**14
# Code cannot write to a trained weight without naming one of these.
_WAYS_PAST_AUTOGRAD = {"data", "detach", "no_grad", "set_grad_enabled", "init"}
# What scripts set for the forward pass alone, and which changes the kernels that it runs.
_SWITCHES = [
    (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    (lambda: cudnn.enabled, lambda on: cudnn.set_flags(on)),
    (torch.get_default_dtype, torch.set_default_dtype),
]

# Autograd has a thread for each GPU, and DataParallel's replicas share their attributes.
_rewinding = threading.RLock()


class Snapshot:
    def __init__(self, reach: Reach) -> None:
        holders = [*reach.holders, *_global_generators(reach)]
        weights = [tensor for tensor in reach.tensors if isinstance(tensor, nn.Parameter)]
        targets = [(_places.access(type(each)), each) for each in holders]
        targets += [
            (_places.VARIABLES, (namespace, list(reach.variables[key])))
            for key, namespace in reach.namespaces.items()
        ]
        targets += [(_places.SWITCH, pair) for pair in _SWITCHES]
        targets += [(_places.FILLED, reach.empty), (_places.REQUIRES_GRAD, weights)]
        self._places = [(access, target, access.read(target)) for access, target in targets]

        # No counter shows a write through `.data`.
        self.names_data = "data" in reach.names
        writes_weights = not _WAYS_PAST_AUTOGRAD.isdisjoint(reach.names) or any(
            vars(module).get("max_norm") for module in reach.modules
        )
        self._tensors = [
            (tensor, _private.version(tensor), tensor.requires_grad, _copy(tensor, writes_weights))
            for tensor in reach.tensors
        ]
        self._uncopied: list[tuple[Tensor, int]] = []

    def trim(self) -> None:
        """Once the block has run, let go of what it did not change and of all graphs.

        A graph holds its snapshots. One that held last step's output would keep every step alive.
        """
        stand_ins = {}
        for tensor, version, required_grad, copy in self._tensors:
            if tensor.grad_fn is not None:
                stand_ins[id(tensor)] = (
                    copy[1].requires_grad_(required_grad).clone() if copy else detached(tensor)
                )
            elif copy and self._may_have_changed(tensor, version, copy):
                self._places.append((_places.VALUES, tensor, copy))
            elif isinstance(tensor, nn.Parameter) or _private.version(tensor) != version:
                self._uncopied.append((tensor, version))
        self._tensors = []

        for _, _, state in self._places if stand_ins else ():
            state[:] = (_replaced(each, stand_ins) for each in state)

    def _may_have_changed(self, tensor: Tensor, version: int, copy: list[Tensor]) -> bool:
        if _is_statistic(tensor):
            return True
        if _private.version(tensor) != version or not tensor.is_set_to(copy[0]):
            return True
        return self.names_data and not torch.equal(unexpanded(copy[0]), copy[1])

    def is_stale(self) -> bool:
        """Whether a tensor that cannot be put back has been written to, as by an optimizer."""
        return any(_private.version(tensor) != version for tensor, version in self._uncopied)

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        # A block that calls `autograd.grad` is recomputed before it has been trimmed.
        untrimmed = [(_places.VALUES, tensor, copy) for tensor, _, _, copy in self._tensors if copy]
        places = self._places + untrimmed
        with _rewinding:
            present = [access.read(target) for access, target, _ in places]
            try:
                for (access, target, past), now in zip(places, present, strict=True):
                    _put(access, target, past, now)
                yield
            finally:
                for (access, target, past), now in zip(places, present, strict=True):
                    _put(access, target, now, past if access is _places.VALUES else None)


def _put(access: Access, target: Any, state: list[Any], known: list[Any] | None) -> None:
    current = access.read(target) if known is None else known
    if len(current) != len(state) or not all(map(operator.is_, current, state)):
        access.write(target, state)


def _replaced(value: Any, stand_ins: dict[int, Tensor]) -> Any:
    if isinstance(value, tuple):  # Any other container is a place of its own.
        return map_items(lambda item: _replaced(item, stand_ins), value)
    return stand_ins.get(id(value), value)


def _is_statistic(tensor: Tensor) -> bool:
    """No counter shows what batch norm does to its vectors, and they cost little to keep."""
    longest = min(_LONGEST_VECTOR, max(tensor.shape, default=1))
    return not tensor.requires_grad and tensor.numel() <= longest


def _copy(tensor: Tensor, writes_weights: bool) -> list[Tensor] | None:
    if not is_ordinary(tensor) or tensor.is_inference() or tensor.nbytes > _LARGEST_COPY_BYTES:
        return None
    if isinstance(tensor, nn.Parameter):
        wanted = writes_weights or _is_statistic(tensor)
    else:  # Of activations, only a running sum of losses is written to in place.
        wanted = not tensor.requires_grad or tensor.numel() == 1
    return _places.VALUES.read(tensor) if wanted else None


def _global_generators(reach: Reach) -> list[object]:
    """Unless the block names them, they may be another thread's, which must not draw twice."""
    if "random" not in reach.names and threading.active_count() > 1:
        return []
    methods = [random.random, getattr(sys.modules.get("numpy.random"), "rand", None)]
    return [method.__self__ for method in methods if hasattr(method, "__self__")]  # type: ignore[union-attr]
