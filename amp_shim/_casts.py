"""O1: autocast that stays on for the whole process, as apex's patched functions did.

The casts are switched with autocast's setters. An autocast block left open would raise the nesting
count, and the weight cache of the script's own blocks would then never be emptied. For the same
reason the cache is off: nothing would empty it when the weights change.
"""

import contextlib
import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from amp_shim import _torch
from amp_shim._policy import LOW_PRECISION

# The autocast dtype for each device type that is cast. Replaced, never changed in place, so that
# a thread can tell by identity whether it is up to date.
_dtypes: dict[str, torch.dtype] = {}
_undo = contextlib.ExitStack()


class _Thread(threading.local):
    """Autocast is set per thread."""

    def __init__(self) -> None:
        self.following: dict[str, torch.dtype] | None = None
        self.undo = contextlib.ExitStack()


_thread = _Thread()


def enable(device_types: Iterable[str], dtype: torch.dtype) -> None:
    """Cast on these device types from now on, in every thread."""
    global _dtypes
    added = dict.fromkeys(device_types, dtype)
    if any(torch.is_autocast_enabled(device) for device in added.keys() - _dtypes.keys()):
        warnings.warn(
            "amp was initialized inside a torch.autocast block, so its casts will stop where "
            "that block ends. Initialize it outside.",
            stacklevel=4,
        )
    if not _dtypes:
        _follow_in_new_threads()
        _keep_backward_uncast()
        _recast_custom_backward()
        _allow_binary_cross_entropy()
    _dtypes = {**_dtypes, **added}
    follow()


def disable() -> None:
    """Undo ``enable``."""
    global _dtypes
    _dtypes = {}
    _undo.close()
    follow()


def enabled() -> bool:
    return bool(_dtypes)


def active() -> dict[str, torch.dtype]:
    """The device types that are being cast at this point of this thread, with their dtypes."""
    follow()
    return {d: torch.get_autocast_dtype(d) for d in _dtypes if torch.is_autocast_enabled(d)}


@contextlib.contextmanager
def disable_casts() -> Iterator[None]:
    """Turn the O1 casts off for the block, in this thread. At other levels, do nothing."""
    follow()
    with contextlib.ExitStack() as stack:
        for device in _dtypes:
            stack.enter_context(torch.autocast(device, _dtypes[device], enabled=False))
        yield


class Only:
    """Within the block, cast on these device types and on no other. Cheaper than autocast."""

    def __init__(self, device_types: Iterable[str] = ()) -> None:
        self._device_types = device_types

    def __enter__(self) -> None:
        self._before = {device: torch.is_autocast_enabled(device) for device in _dtypes}
        for device in self._before:
            torch.set_autocast_enabled(device, device in self._device_types)

    def __exit__(self, *exception: object) -> None:
        for device, was_enabled in self._before.items():
            torch.set_autocast_enabled(device, was_enabled)


def follow() -> None:
    """Bring this thread's autocast settings up to date, once for each ``enable`` or ``disable``."""
    if torch.compiler.is_compiling() or _thread.following is _dtypes:
        return
    _thread.following = _dtypes
    undo = _thread.undo
    undo.close()
    for device, dtype in _dtypes.items():
        undo.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
        undo.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_enabled(device, True)
        torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_cache_enabled(False)


def _follow_in_new_threads() -> None:
    # A profile function is the one public way to run code at the start of every thread.
    previous = threading.getprofile()

    def on_first_call(frame: Any, event: Any, arg: object) -> None:
        sys.setprofile(previous)
        follow()
        if previous is not None:
            previous(frame, event, arg)

    def restore() -> None:
        if threading.getprofile() is on_first_call:
            threading.setprofile(previous)

    threading.setprofile(on_first_call)
    _undo.callback(restore)


def _pause_after_fork() -> None:
    """A forked data loader preprocesses in float32. Calling a model there resumes the casts."""
    _thread.undo.close()
    _thread.following = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pause_after_fork)


def _keep_backward_uncast() -> None:
    """Under autocast, the backward of a float32 op would run in float16 and overflow."""

    def uncast(run_backward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run_backward)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with Only():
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
            node._amp_shim_casts = [d for d in _dtypes if torch.is_autocast_enabled(d)]

    @functools.wraps(apply)
    def apply_with_casts(node: Any, *args: Any) -> Any:
        if not hasattr(node, "_amp_shim_casts"):
            return apply(node, *args)
        with Only(node._amp_shim_casts):
            return apply(node, *args)

    _undo.callback(replace(_torch.FunctionNode, "__init__", remember))
    _undo.callback(replace(_torch.FunctionNode, "apply", apply_with_casts))


def _allow_binary_cross_entropy() -> None:
    """CUDA autocast refuses this loss outright. apex ran it, if its inputs were float32."""

    def widen(value: Any) -> Any:
        narrow = isinstance(value, Tensor) and value.dtype in LOW_PRECISION
        return value.float() if narrow else value

    def in_float32(*args: Any) -> Any:
        torch.set_autocast_enabled("cuda", False)
        try:
            return torch.ops.aten.binary_cross_entropy(*map(widen, args))
        finally:
            torch.set_autocast_enabled("cuda", True)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        library.impl("binary_cross_entropy", in_float32, "AutocastCUDA")
    _undo.callback(_torch.destroy_library, library)


def replace(owner: Any, name: str, value: object) -> Callable[[], None]:
    """Set an attribute, and return the function that puts things back."""
    if name in vars(owner):
        undo = functools.partial(setattr, owner, name, vars(owner)[name])
    else:
        undo = functools.partial(delattr, owner, name)
    setattr(owner, name, value)
    return undo
