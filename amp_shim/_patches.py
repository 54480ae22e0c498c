"""Changes to PyTorch, while O1 casts are on, where plain autocast would break an apex script."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp_shim import _casts, _torch
from amp_shim._containers import map_items

_undo = contextlib.ExitStack()


def install() -> None:
    uninstall()
    _keep_backward_uncast()
    _recast_custom_backward()
    if "cuda" in _casts.device_types():
        # CUDA autocast refuses this loss outright. apex ran it, if its inputs were float32.
        _add_rule("cuda", "binary_cross_entropy", "default", torch.float32)
    if "cpu" in _casts.device_types():
        # CPU autocast casts an LSTM only after oneDNN has been chosen for it, and on most
        # processors oneDNN has no half-precision LSTM.
        _add_rule("cpu", "lstm", "input", None)


def uninstall() -> None:
    _undo.close()


def replace(owner: Any, name: str, value: object) -> Callable[[], None]:
    """Set an attribute, and return the function that puts things back."""
    if name in vars(owner):
        undo = functools.partial(setattr, owner, name, vars(owner)[name])
    else:
        undo = functools.partial(delattr, owner, name)
    setattr(owner, name, value)
    return undo


def _keep_backward_uncast() -> None:
    """Under autocast, the backward of a float32 op would run in float16 and overflow."""

    def uncast(run_backward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run_backward)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with _casts.Only():
                return run_backward(*args, **kwargs)

        return wrapper

    for module, name in _torch.BACKWARD_ENGINE:
        _undo.callback(replace(module, name, uncast(getattr(module, name))))


def _recast_custom_backward() -> None:
    """Run a Function's backward with the casts of its forward, like ``torch.amp.custom_bwd``.

    Functions written for apex multiply float16 gradients by float32 weights and expect a cast.
    """
    apply: Callable[..., Any] = _torch.FunctionNode.apply

    def remember(node: Any) -> None:
        if not _torch.is_torch_function(node):
            node._amp_shim_casts = _casts.active()

    @functools.wraps(apply)
    def apply_with_casts(node: Any, *args: Any) -> Any:
        if not hasattr(node, "_amp_shim_casts"):
            return apply(node, *args)
        with _casts.Only(node._amp_shim_casts):
            return apply(node, *args)

    _undo.callback(replace(_torch.FunctionNode, "__init__", remember))
    _undo.callback(replace(_torch.FunctionNode, "apply", apply_with_casts))


def _add_rule(device_type: str, name: str, overload: str, dtype: torch.dtype | None) -> None:
    """Have autocast run an op in ``dtype``, or for None in its own half precision."""
    op = getattr(getattr(torch.ops.aten, name), overload)

    def cast(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return map_items(cast, value)
        eligible = value.is_floating_point() and value.dtype != torch.float64
        return value.to(dtype or torch.get_autocast_dtype(device_type)) if eligible else value

    def kernel(*args: Any) -> Any:
        torch.set_autocast_enabled(device_type, False)
        try:
            return op(*cast(args))
        finally:
            torch.set_autocast_enabled(device_type, True)

    library = torch.library.Library("aten", "IMPL")
    _undo.callback(_torch.destroy_library, library)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        library.impl(op, kernel, f"Autocast{device_type.upper()}")
