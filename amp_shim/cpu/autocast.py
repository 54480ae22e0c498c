"""CUDA's autocast, for tensors on the CPU.

Switching it on and off, and the ops that it refuses, are torch's own. Its kernels would pass over
a tensor that is not on a GPU, so each is replaced by one that makes the same casts.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp_shim import _torch
from amp_shim._autocast import kernels
from amp_shim._process import Change
from amp_shim.cpu import lists, private

_KEY = _torch.AUTOCAST_KEYS["cuda"]

Rule = Callable[[tuple[Any, ...], dict[str, Any]], torch.dtype | None]


def install(change: Change) -> None:
    # The one op by name is cast like its list, but registered outside the header.
    rules: list[tuple[list[str], Rule]] = [
        (lists.LOWER_PRECISION_FP, lambda *_: torch.get_autocast_dtype("cuda")),
        ([*lists.FP32, "linalg_matrix_sqrth"], lambda *_: torch.float32),
        (lists.FP32_SET_OPT_DTYPE + lists.DIFFERENT_REDISPATCH_SIGNATURE, _float_unless_given),
        (lists.PROMOTE, _widest),
    ]
    # Which ops and overloads are cast is for the running release to say.
    casts = {
        op: rule
        for names, rule in rules
        for name in names
        for op in _torch.overloads(name)
        if _torch.has_kernel(op, _KEY)
    }
    # On a GPU these lead to cuDNN, which autocast gives float16 whatever it was asked for.
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        casts.update(dict.fromkeys(_torch.overloads(name), lambda *_: torch.float16))
    casting = {op: functools.partial(_cast_arguments, rule) for op, rule in casts.items()}
    private.allow_overrides(kernels.register("cuda", casting, change))

    # A scaler for the CPU refuses a new scale that claims to be on the GPU, but takes a number.
    update = torch.amp.GradScaler.update

    def update_with_number(scaler: torch.amp.GradScaler, new_scale: Any = None) -> None:
        update(scaler, new_scale.item() if isinstance(new_scale, Tensor) else new_scale)

    change.replace(torch.amp.GradScaler, "update", update_with_number)


def _is_eligible(tensor: Tensor) -> bool:
    return tensor.dtype is not torch.float64


def _float_unless_given(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.dtype | None:
    is_given = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    return None if is_given else torch.float32


def _widest(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.dtype:
    dtype = torch.get_autocast_dtype("cuda")
    for tensor in filter(_is_eligible, kernels.floating(args)):
        if torch.float32 in (dtype, tensor.dtype):
            dtype = torch.float32
        elif tensor.dtype is not dtype:
            raise RuntimeError("Unexpected floating ScalarType in at::autocast::prioritize")
    return dtype


def _cast_arguments(rule: Rule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    dtype = rule(args, kwargs)
    return args if dtype is None else kernels.converted(args, dtype, _convert)


def _convert(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if not _is_eligible(tensor):
        return tensor
    is_weight = tensor.requires_grad and tensor.is_leaf and tensor.layout is torch.strided
    if not (is_weight and dtype is torch.get_autocast_dtype("cuda")):
        return tensor.to(dtype)
    # Autocast's cache of weights can go stale, and a check must show that. It has no API, so
    # the CPU's autocast fetches the copy, for an op that returns its input.
    before = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    torch.set_autocast_enabled("cpu", True)
    torch.set_autocast_dtype("cpu", dtype)
    try:
        return torch.prelu(tensor, torch.ones(1, dtype=dtype))
    finally:
        torch.set_autocast_enabled("cpu", before[0])
        torch.set_autocast_dtype("cpu", before[1])
