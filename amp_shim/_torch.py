"""Every private PyTorch name that the core relies on, each with the reason.

When a PyTorch release breaks the shim, look here first.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.modules.batchnorm import _BatchNorm

# The only base that all batch norms share, SyncBatchNorm and third-party ones included.
BatchNorm = _BatchNorm

# The multi-tensor kernels have no public names. One launch replaces one for each parameter.
foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm

# `Tensor.backward`, `autograd.backward` and `autograd.grad` all end in this function. Wrapping
# the public three instead would miss a script's `from torch.autograd import grad`.
BACKWARD_ENGINE = [
    (torch.autograd, "_engine_run_backward"),
    (torch.autograd.graph, "_engine_run_backward"),
]

# The class of an `autograd.Function`'s `ctx`: made during forward, and `apply` runs backward.
FunctionNode = BackwardCFunction

# DataParallel calls this method to make the shallow copy of a module that runs on each GPU.
REPLICATE = "_replicate_for_data_parallel"


def is_torch_function(node: FunctionNode) -> bool:
    """Whether PyTorch itself defines the ``autograd.Function`` behind ``node``."""
    function: type = node._forward_cls  # type: ignore[attr-defined]
    return function.__module__.startswith("torch.")


def in_backward() -> bool:
    """Whether autograd is running this thread's code, which no public function tells."""
    return torch._C._current_graph_task_id() != -1


def sparse_values(tensor: Tensor) -> Tensor:
    """A view of the stored values. The public ``values()`` refuses uncoalesced tensors."""
    return tensor._values()


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """Counters that rise with each in-place write, except one made through ``.data``."""
    return [tensor._version for tensor in tensors]


def mark_stepped(optimizer: Any) -> None:
    """Keep LR schedulers from taking a skipped step for a missing ``optimizer.step()``."""
    optimizer._opt_called = True


def ensure_state_dict_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    """Register ``hook`` unless it is there. The public method is newer than PyTorch 2.4."""
    if hook not in module._state_dict_hooks.values():
        # Through the base class, because scripted modules block the method yet run the hooks.
        nn.Module._register_state_dict_hook(module, hook)


def destroy_library(library: torch.library.Library) -> None:
    """Remove a library's kernels now. The public way is to wait for the garbage collector."""
    library._destroy()
