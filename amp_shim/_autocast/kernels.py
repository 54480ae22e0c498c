"""Autocast kernels for the ops in the table. They take the place of PyTorch's own."""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from amp_shim import _torch
from amp_shim._autocast import weights
from amp_shim._autocast.table import Cast
from amp_shim._policy import LOW_PRECISION
from amp_shim._process import Change

# Given an op's positional and keyword arguments, the positional ones to call it with.
CastArguments = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Any, ...]]

_ONLY_DOUBLE, _ONLY_DENSE = {torch.float64}, {torch.strided}


def install(device_type: str, ops: Mapping[str, Cast], change: Change) -> None:
    if (key := _torch.AUTOCAST_KEYS.get(device_type)) is None:
        return
    casts = {
        op: None if cast is Cast.NONE else functools.partial(_cast_arguments, cast, device_type)
        for name, cast in ops.items()
        for op in _torch.overloads(name)
        if not _is_cast_natively(op, cast, key)
    }
    register(device_type, casts, change)


def register(
    device_type: str, casts: Mapping[Any, CastArguments | None], change: Change
) -> torch.library.Library:
    """Give each op an autocast kernel that makes these casts. With None, autocast passes it by."""
    library = torch.library.Library("aten", "IMPL")
    change.callback(_torch.destroy_library, library)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        for op, cast in casts.items():
            kernel = _kernel(op, cast, device_type) if cast else torch.library.fallthrough_kernel
            library.impl(op, kernel, _torch.AUTOCAST_KEYS[device_type])
    return library


def _is_cast_natively(op: Any, cast: Cast, key: str) -> bool:
    """With one tensor argument there are no types to reconcile, and PyTorch's kernel is faster."""
    return cast is Cast.FLOAT and _torch.tensor_arguments(op) == 1 and _torch.has_kernel(op, key)


def _kernel(op: Any, cast: CastArguments, device_type: str) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        torch.set_autocast_enabled(device_type, False)
        try:
            return op(*cast(args, kwargs), **kwargs)
        finally:
            torch.set_autocast_enabled(device_type, True)

    return kernel


def _cast_arguments(
    cast: Cast, device_type: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    if cast is Cast.ATTENTION:
        return _attention_arguments(device_type, *args)
    dtype = _dtype(cast, device_type, args, kwargs)
    return args if dtype is None else converted(args, dtype)


def _dtype(
    cast: Cast, device_type: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> torch.dtype | None:
    """The dtype to give the floating arguments, or None to leave them."""
    tensors, out = floating(args), kwargs.get("out")
    if not tensors or kwargs.get("dtype") in LOW_PRECISION:
        return None
    if cast is Cast.TARGET or (cast is Cast.HALF and out is not None):
        target: Tensor = args[0] if out is None else out
        return target.dtype if target.is_floating_point() else None
    if out is not None:
        return widest(floating([*tensors, out]))
    # Like autocast, leave a computation that is wholly in float64 alone.
    if {tensor.dtype for tensor in tensors} == _ONLY_DOUBLE:
        return None
    if cast is Cast.FLOAT:
        return torch.float32
    # Few sparse kernels take half precision, and apex did not cast torch.spmm, which is mm.
    if cast is Cast.HALF and {tensor.layout for tensor in tensors} == _ONLY_DENSE:
        return torch.get_autocast_dtype(device_type)
    return widest(tensors)


def _attention_arguments(device_type: str, *args: Any) -> tuple[Any, ...]:
    """A float32 mask is usual beside half-precision queries, and must not widen them."""
    dtype = widest(args[:3])
    mask = args[3] if len(args) > 3 else None
    # The CPU's kernels take such a mask as it is. CUDA's need it in the type of the queries.
    if device_type == "cpu" and mask is not None and mask.dtype is torch.float32:
        return (*converted(args[:3], dtype), *args[3:])
    return converted(args, dtype)


def floating(values: Iterable[Any]) -> list[Tensor]:
    """The floating-point tensors among ``values`` and in its lists."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            if value.dtype.is_floating_point:
                found.append(value)
        elif isinstance(value, (list, tuple)):
            found += floating(value)
    return found


def widest(tensors: Iterable[Tensor]) -> torch.dtype:
    return functools.reduce(torch.promote_types, {tensor.dtype for tensor in tensors})


def converted(
    values: Iterable[Any],
    dtype: torch.dtype,
    convert: Callable[[Tensor, torch.dtype], Tensor] = weights.convert,
) -> tuple[Any, ...]:
    results = []
    for value in values:
        if isinstance(value, Tensor):
            if value.dtype is not dtype and value.dtype.is_floating_point:
                value = convert(value, dtype)
        elif isinstance(value, list):
            value = list(converted(value, dtype, convert))
        results.append(value)
    return tuple(results)
