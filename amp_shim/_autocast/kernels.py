"""Autocast kernels for the ops in the table. They take the place of PyTorch's own."""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from amp_shim import _torch
from amp_shim._autocast import weights
from amp_shim._autocast.table import Cast
from amp_shim._policy import LOW_PRECISION
from amp_shim._process import Change


def install(device_type: str, ops: Mapping[str, Cast], change: Change) -> None:
    if (key := _torch.AUTOCAST_KEYS.get(device_type)) is None:
        return
    library = torch.library.Library("aten", "IMPL")
    change.callback(_torch.destroy_library, library)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        for name, cast in ops.items():
            for op in _torch.overloads(name):
                if cast is Cast.NONE:
                    library.impl(op, torch.library.fallthrough_kernel, key)
                elif not _is_cast_natively(op, cast, key):
                    library.impl(op, _kernel(op, cast, device_type), key)


def _is_cast_natively(op: Any, cast: Cast, key: str) -> bool:
    """With one tensor argument there are no types to reconcile, and PyTorch's kernel is faster."""
    return cast is Cast.FLOAT and _torch.tensor_arguments(op) == 1 and _torch.has_kernel(op, key)


def _kernel(op: Any, cast: Cast, device_type: str) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        torch.set_autocast_enabled(device_type, False)
        try:
            if cast is Cast.ATTENTION:
                args = _attention_arguments(device_type, *args)
            elif (dtype := _dtype(cast, device_type, args, kwargs)) is not None:
                args = _converted(args, dtype)
            return op(*args, **kwargs)
        finally:
            torch.set_autocast_enabled(device_type, True)

    return kernel


def _dtype(
    cast: Cast, device_type: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> torch.dtype | None:
    """The dtype to give the floating arguments, or None to leave them."""
    tensors, out = list(floating(args)), kwargs.get("out")
    if not tensors or kwargs.get("dtype") in LOW_PRECISION:
        return None
    if cast is Cast.TARGET or (cast is Cast.HALF and out is not None):
        target: Tensor = args[0] if out is None else out
        return target.dtype if target.is_floating_point() else None
    if out is not None:
        return widest(floating([*tensors, out]))
    # Like autocast, leave a computation that is wholly in float64 alone.
    if all(tensor.dtype is torch.float64 for tensor in tensors):
        return None
    if cast is Cast.FLOAT:
        return torch.float32
    # Few sparse kernels take half precision, and apex did not cast torch.spmm, which is mm.
    if cast is Cast.HALF and all(tensor.layout is torch.strided for tensor in tensors):
        return torch.get_autocast_dtype(device_type)
    return widest(tensors)


def _attention_arguments(device_type: str, *args: Any) -> tuple[Any, ...]:
    """A float32 mask is usual beside half-precision queries, and must not widen them."""
    dtype = widest(args[:3])
    mask = args[3] if len(args) > 3 else None
    # The CPU's kernels take such a mask as it is. CUDA's need it in the type of the queries.
    if device_type == "cpu" and mask is not None and mask.dtype is torch.float32:
        return (*_converted(args[:3], dtype), *args[3:])
    return _converted(args, dtype)


def floating(values: Iterable[Any]) -> Iterator[Tensor]:
    """The floating-point tensors among ``values`` and in its lists."""
    for value in values:
        if isinstance(value, Tensor):
            if value.is_floating_point():
                yield value
        elif isinstance(value, (list, tuple)):
            yield from floating(value)


def widest(tensors: Iterable[Tensor]) -> torch.dtype:
    return functools.reduce(torch.promote_types, {tensor.dtype for tensor in tensors})


def _converted(values: Iterable[Any], dtype: torch.dtype) -> tuple[Any, ...]:
    converted = []
    for value in values:
        if isinstance(value, Tensor):
            if value.dtype is not dtype and value.is_floating_point():
                value = weights.convert(value, dtype)
        elif isinstance(value, list):
            value = list(_converted(value, dtype))
        converted.append(value)
    return tuple(converted)
