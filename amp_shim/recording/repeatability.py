"""Makes two runs of a script draw the same numbers and round in the same way."""

import contextlib
import importlib
import os
import random
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils import deterministic

from amp_shim._policy import LOW_PRECISION


def seed_generators(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    with contextlib.suppress(ImportError):
        importlib.import_module("numpy.random").seed(seed)


def choose_deterministic_kernels() -> None:
    """A GPU's fastest kernels round differently in each run, and training amplifies that."""

    def choose(module: object, args: object) -> None:
        torch.backends.cudnn.benchmark = False
        if not torch.are_deterministic_algorithms_enabled():
            torch.set_deterministic_debug_mode("warn")

    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # Otherwise that mode puts NaN in `torch.empty`, and a script that runs would stop running.
    deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    # At each module call, since a script makes its own choice after it has imported torch.
    register_module_forward_pre_hook(choose)


def dropout_in_float32(
    dropout: Callable[..., Tensor],
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> Tensor:
    """CUDA's fused dropout draws another mask for each dtype, and O2 and autocast differ in it."""
    is_fused = isinstance(input, Tensor) and input.is_cuda and training and not inplace
    if is_fused and input.dtype in LOW_PRECISION:
        return dropout(input.float(), p).to(input.dtype)
    return dropout(input, p, training, inplace)
