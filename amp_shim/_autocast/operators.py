"""The few casts that are made by wrapping a Python name, because no autocast kernel can."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from amp_shim import _torch
from amp_shim._autocast import casts, functions, table
from amp_shim._policy import LOW_PRECISION
from amp_shim._process import Change


def install(change: Change) -> None:
    def wrap(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
        original = getattr(owner, name)
        wrapped = functools.wraps(original)(wrapper(original))
        # So that a model which holds the function pickles it under its usual name.
        wrapped.__module__ = "torch" if owner is Tensor else owner.__name__
        wrapped.__qualname__ = f"Tensor.{name}" if owner is Tensor else name
        if owner is not Tensor:
            change.callback(_torch.script_as(wrapped, original))
        change.replace(owner, name, wrapped)

    _torch.keep_methods_compilable()
    for name in table.PROMOTED_FUNCTIONS:
        change.callback(_torch.keep_compilable, getattr(torch, name))
        wrap(torch, name, _promoting_function)
        wrap(Tensor, name, _promoting_function)
    for name in table.PROMOTED_OPERATORS:
        wrap(Tensor, name, _promoting_operator)
    for name in table.FLOAT_FUNCTIONALS:
        wrap(nn.functional, name, functions.float_function)
    wrap(Tensor, "__ipow__", _widening_power)
    wrap(Tensor, "cpu", _widening_transfer)


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.dtype in LOW_PRECISION and casts.are_on(tensor.device.type)


def _promoted(left: Tensor, right: Tensor, augmented: bool = False) -> tuple[Tensor, Tensor]:
    """Widen an operand only where PyTorch's own promotion would not."""
    if right.dtype is torch.float32 and (augmented or right.ndim == 0) and _is_narrow(left):
        return left.float(), right
    if left.dtype is torch.float32 and left.ndim == 0 and _is_narrow(right):
        return left, right.float()
    return left, right


def _promoting_operator(operator: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    augmented = operator.__name__.startswith("__i")

    def promoting(self: Tensor, other: Any) -> Any:
        if isinstance(other, Tensor) and other.dtype is not self.dtype:
            self, other = _promoted(self, other, augmented)
        return operator(self, other)

    return promoting


def _promoting_function(function: Callable[..., Any]) -> Callable[..., Any]:
    def promoting(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and isinstance(args[0], Tensor) and isinstance(args[1], Tensor):
            args = _promoted(args[0], args[1])
        return function(*args, **kwargs)

    return promoting


def _widening_power(power: Callable[[Tensor, Any], Any]) -> Callable[[Tensor, Any], Any]:
    def widening(self: Tensor, exponent: Any) -> Any:
        return power(self.float() if _is_narrow(self) else self, exponent)

    return widening


def _widening_transfer(cpu: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Scripts sum their metrics on the host, where a float16 total stops growing at 2048."""

    def widening(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        moved = cpu(self, *args, **kwargs)
        return moved.float() if _is_narrow(self) else moved

    return widening
