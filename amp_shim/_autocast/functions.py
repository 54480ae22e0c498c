"""Casts for functions that autocast does not know: the decorators and their register forms."""

import functools
import inspect
import itertools
import warnings
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, TypeVar

import torch
from torch import Tensor

from amp_shim import _process, _torch
from amp_shim._autocast import casts, kernels, weights
from amp_shim._containers import map_items
from amp_shim._process import Change
from amp_shim._state import _amp_state

P = ParamSpec("P")
R = TypeVar("R")
Rule = Literal["half", "float", "promote"]

_DTYPE_NAMES = {
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "Float",
    torch.float64: "Double",
}

_registered: list[tuple[object, str, Rule]] = []
_batches = itertools.count()


def half_function(fn: Callable[P, R]) -> Callable[P, R]:
    """While O1 casts are on, cast the floating arguments of ``fn`` to half precision."""
    return _with_casts(fn, "half")


def float_function(fn: Callable[P, R]) -> Callable[P, R]:
    """While O1 casts are on, cast the floating arguments of ``fn`` to float32.

    An op of PyTorch's or of a C++ extension then runs in float32. In the body of a Python
    function, ops are still cast as usual, as they were in apex; ``disable_casts`` stops that.
    """
    return _with_casts(fn, "float")


def promote_function(fn: Callable[P, R]) -> Callable[P, R]:
    """While O1 casts are on, cast floating arguments of mixed types to the widest of them."""
    return _with_casts(fn, "promote")


def register_half_function(module: object, name: str) -> None:
    """Have the next ``initialize`` at O1 wrap ``module.name`` in ``half_function``."""
    _register(module, name, "half")


def register_float_function(module: object, name: str) -> None:
    """Have the next ``initialize`` at O1 wrap ``module.name`` in ``float_function``."""
    _register(module, name, "float")


def register_promote_function(module: object, name: str) -> None:
    """Have the next ``initialize`` at O1 wrap ``module.name`` in ``promote_function``."""
    _register(module, name, "promote")


def wrap_registered() -> None:
    if _registered:
        _process.apply(f"casts/registered/{next(_batches)}", _wrap_registered)


def _wrap_registered(change: Change) -> None:
    for owner, name, rule in _registered:
        wrapped: Any = _with_casts(getattr(owner, name), rule)
        # On a class, a plain function would be given the instance as one more argument.
        if inspect.isclass(owner) and isinstance(
            inspect.getattr_static(owner, name), (staticmethod, classmethod)
        ):
            wrapped = staticmethod(wrapped)
        change.replace(owner, name, wrapped)
    _registered.clear()


def forget_registered() -> None:
    _registered.clear()


def _register(owner: object, name: str, rule: Rule) -> None:
    if not hasattr(owner, name):
        raise ValueError(f"No function named {name} in module {owner}.")
    if casts.device_types():
        warnings.warn(
            f"register_{rule}_function has no effect on {name} until the next amp.initialize. "
            "Call it before amp.initialize.",
            stacklevel=3,
        )
    _registered.append((owner, name, rule))


def _with_casts(fn: Callable[P, R], rule: Rule) -> Callable[P, R]:
    name = getattr(fn, "__name__", type(fn).__name__)
    # apex could not cast inside compiled code, and autocast would undo the cast just made.
    compiled = _torch.is_compiled(fn)

    @functools.wraps(fn, updated=())
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if targets := _targets(rule, (*args, *kwargs.values())):
            args = _cast(args, targets, name)
            kwargs = map_items(lambda value: _cast(value, targets, name), kwargs)
            if compiled:
                with casts.disable_casts():
                    return fn(*args, **kwargs)
        return fn(*args, **kwargs)

    return wrapper


def _targets(rule: Rule, arguments: tuple[Any, ...]) -> dict[str, torch.dtype]:
    """The dtype that ``rule`` asks for, on each device type where casts are on."""
    active = casts.active()
    if rule == "half" or not active:
        return active
    if rule == "float":
        return dict.fromkeys(active, torch.float32)
    tensors = kernels.floating(arguments)
    return dict.fromkeys(active, kernels.widest(tensors)) if tensors else {}


def _cast(value: Any, targets: dict[str, torch.dtype], name: str) -> Any:
    if isinstance(value, (list, tuple)):
        return map_items(lambda item: _cast(item, targets, name), value)
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        return value
    target = targets.get(value.device.type, value.dtype)
    if target != value.dtype and _amp_state.verbosity == 2:
        print(f"{_DTYPE_NAMES.get(value.dtype, value.dtype)}->{_DTYPE_NAMES[target]} ({name})")
    return weights.convert(value, target)
