"""Parameters in the form that a multi-tensor kernel takes: lists, on one device, in float32."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

State = Mapping[Tensor, dict[str, Any]]

# Bounds each list of temporaries to about 128 MiB, where one batch would need a copy of the model.
BATCH_ELEMENTS = 2**25


def widen(dtype: torch.dtype) -> torch.dtype:
    """The dtype to compute in. Like apex's kernels, we store in half but never compute in it."""
    return torch.promote_types(dtype, torch.float32)


def gradients(params: Iterable[Tensor]) -> list[Tensor]:
    return [param.grad for param in params if param.grad is not None]


def norms(tensors: list[Tensor], order: float = 2) -> Tensor:
    """A vector with the norm of each tensor, computed without a host sync."""
    return torch.stack(torch._foreach_norm(tensors, order))


class Batch:
    """Some parameters of one device and dtype. Half tensors appear as float32 copies."""

    def __init__(self, params: list[Tensor], state: State) -> None:
        self.params = params
        self._state = state
        self._dtype = widen(params[0].dtype)
        self._copies: list[tuple[Tensor, Tensor]] = []
        # Through .data, as in apex, so that a retained graph can still run backward.
        self.weights = [self._writable(param.data) for param in params]
        self.grads = [grad.to(self._dtype) for grad in gradients(params)]

    def state(self, key: str, dtype: torch.dtype | None = None) -> list[Tensor]:
        """Each parameter's state tensor ``key``, which starts as zeros of ``dtype`` or its own."""
        for param in self.params:
            if self._state[param].get(key) is None:
                self._state[param][key] = torch.zeros_like(param, dtype=dtype)
        return [self._writable(self._state[param][key]) for param in self.params]

    def write_back(self) -> None:
        for stored, copy in self._copies:
            stored.copy_(copy)

    def _writable(self, stored: Tensor) -> Tensor:
        if stored.dtype == self._dtype:
            return stored
        copy = stored.to(self._dtype)
        self._copies.append((stored, copy))
        return copy


def batches(params: list[Tensor], state: State) -> Iterator[Batch]:
    """Split ``params``, which all have gradients. Each batch is written back after its turn."""
    for chunk in chunks(params, BATCH_ELEMENTS):
        batch = Batch(chunk, state)
        yield batch
        batch.write_back()


def chunks(tensors: Iterable[Tensor], elements: int) -> Iterator[list[Tensor]]:
    """Lists of one device and dtype, each closed as soon as it holds ``elements`` elements."""
    by_kind = defaultdict(list)
    for tensor in tensors:
        by_kind[tensor.device, tensor.dtype].append(tensor)
    for alike in by_kind.values():
        start = size = 0
        for end, tensor in enumerate(alike, start=1):
            size += tensor.numel()
            if size >= elements or end == len(alike):
                yield alike[start:end]
                start, size = end, 0


def gradient_norms(params: list[Tensor], order: float = 2) -> dict[Tensor, Tensor]:
    """The norm of each parameter's gradient, in float32 or wider."""
    result: dict[Tensor, Tensor] = {}
    for chunk in chunks(params, BATCH_ELEMENTS):
        grads = [grad.to(widen(grad.dtype)) for grad in gradients(chunk)]
        result.update(zip(chunk, torch._foreach_norm(grads, order), strict=True))
    return result
