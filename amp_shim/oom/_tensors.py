"""Finds tensors: in containers, and in the autograd graphs that keep activations alive."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

# torch has no public way to visit nested containers, or to list what a graph has saved.
from torch.utils._pytree import tree_leaves

_RAW_SAVED = "_raw_saved_"


def tensors_in(container: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(container) if isinstance(leaf, Tensor)]


def storages(tensors: Iterable[Tensor], device: torch.device) -> dict[int, int]:
    """Bytes by address, so that views and tied weights count once."""
    sizes = {}
    for tensor in tensors:
        if tensor.device != device:
            continue
        for part in (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,):
            try:
                storage = part.untyped_storage()
                sizes[storage.data_ptr()] = storage.nbytes()
            except RuntimeError:  # A wrapper subclass, whose inner tensors are found separately.
                continue
    return sizes


def saved_for_backward(nodes: Iterable[Any], may_unpack: bool) -> Iterator[Tensor]:
    """What the nodes have saved.

    Older torch can only unpack a saved tensor, which in a checkpointed block would run the
    block again, or fetch it from the host. ``may_unpack`` says that neither can happen.
    """
    for node in nodes:
        for name in dir(node):
            if name.startswith(_RAW_SAVED):
                try:
                    yield from _read_saved(node, name, may_unpack)
                except RuntimeError:  # Backward has freed it already.
                    continue


def _read_saved(node: Any, name: str, may_unpack: bool) -> list[Tensor]:
    raw = getattr(node, name)
    slots = raw if isinstance(raw, tuple) else (raw,)
    if all(hasattr(slot, "data") for slot in slots):
        return tensors_in([slot.data for slot in slots])
    if not may_unpack:
        return []
    if isinstance(node, torch.autograd.function.FunctionCtx):
        return tensors_in(node.saved_tensors)  # type: ignore[attr-defined]
    return tensors_in(getattr(node, name.removeprefix("_raw")))
