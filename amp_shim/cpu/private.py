"""The private PyTorch names that only ``--cpu`` relies on, each with the reason."""

from typing import Any

import torch
from torch.utils import _device
from torch.utils.data._utils import fetch

_AUTOCAST_CUDA = torch._C.DispatchKey.AutocastCUDA

# Every op passes this dispatch key just before its kernel, which it can then still reach.
LAST_KEY = torch._C.DispatchKey.BackendSelect

# These run a data set and its `collate_fn`, in a worker or in the main process.
FETCHERS: list[Any] = [fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher]

# `set_default_device` and `with torch.device(...)` both make one. It acts after any other mode.
DefaultDevice: Any = _device.DeviceContext

# Whatever is about to touch a GPU calls this function of `torch.cuda` first.
START_CUDA = "_lazy_init"

# The method in which DistributedDataParallel refuses a SyncBatchNorm on the CPU.
CHECK_SYNC_BATCH_NORM = "_passing_sync_batchnorm_handle"


def route_to_cuda_autocast(on: bool) -> None:
    """Have this thread's ops reach CUDA's autocast kernels, as those of CUDA tensors do."""
    torch._C._dispatch_tls_set_dispatch_key_included(_AUTOCAST_CUDA, on)


def is_routed_to_cuda_autocast() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(_AUTOCAST_CUDA)


def allow_overrides(library: torch.library.Library) -> None:
    """Let the shim register over these kernels. The public way is newer than PyTorch 2.4."""
    torch.library._impls.difference_update(library._op_impls)
