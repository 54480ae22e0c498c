"""Lets ``torch.load`` read what a GPU saved, and map what it reads to a GPU."""

from typing import Any

import torch

from amp_shim._process import Change
from amp_shim.cpu import gpu

# torch asks for a storage's device in this order, and its own answer for CUDA comes at 20.
_PRIORITY = 19


def install(change: Change) -> None:
    def restore(storage: Any, location: str) -> Any:
        return storage if gpu.is_meant(location) else None

    torch.serialization.register_package(_PRIORITY, lambda _: None, restore)
    # For `map_location=lambda storage, _: storage.cuda(rank)`.
    change.replace(torch.UntypedStorage, "cuda", lambda storage, *_, **__: storage)
