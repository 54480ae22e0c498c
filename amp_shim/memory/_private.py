"""The private PyTorch names that ``--save-memory`` relies on, each with the reason."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_frames: Any = torch._C._dynamo.eval_frame

# Every call of a module ends in this method. A global hook cannot wrap a call, and a wrapper on
# the instance would end up in its pickle and be shared by DataParallel's replicas.
CALL = "_call_impl"

_FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")

# A module's registries that a forward pass never reads, such as its backward hooks.
IDLE_REGISTRIES = frozenset(vars(nn.Module())) - {
    "_parameters",
    "_buffers",
    "_modules",
    *_FORWARD_HOOKS,
}


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """No public function lists them."""
    return [hook for name in _FORWARD_HOOKS for hook in getattr(module, name).values()]


def global_forward_hooks() -> list[object]:
    return [getattr(nn.modules.module, f"_global{name}") for name in _FORWARD_HOOKS]


def is_replica(module: nn.Module) -> bool:
    """Whether DataParallel made this copy, to run it in a thread beside the others."""
    return "_is_replica" in vars(module)


def version(tensor: Tensor) -> int:
    """Rises with each in-place write, except one through ``.data`` or by batch norm's kernel."""
    return 0 if tensor.is_inference() else tensor._version


def set_allocator_settings(settings: str) -> None:
    """The public way is an environment variable, which torch may have read already."""
    newer = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    (newer or torch.cuda.memory._set_allocator_settings)(settings)


def hide_from_compiler(function: Callable[..., Any]) -> None:
    """Have ``torch.compile`` start at the functions that this one calls, as for torch's own.

    It would otherwise compile the one function anew for each module, and soon give up.
    """
    if hasattr(_frames, "skip_code"):  # Before PyTorch 2.7.
        _frames.skip_code(function.__code__)
    else:
        strategy = _frames._FrameExecStrategy(
            _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT
        )
        _frames.set_code_exec_strategy(function.__code__, strategy)


def compiler_is_on() -> bool:
    """True anywhere under ``torch.compile``. ``is_compiling`` is false between its graphs."""
    callback = _frames.set_eval_frame(None)
    _frames.set_eval_frame(callback)
    return callback is not None


hide_from_compiler(compiler_is_on)
