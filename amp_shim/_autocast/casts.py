"""O1: autocast that stays on for the whole process, as apex's patched functions did.

The casts are switched with autocast's setters. An autocast block left open would raise the nesting
count, and the weight cache of the script's own blocks would then never be emptied. For the same
reason the cache is off: nothing would empty it when the weights change. See ``weights``.
"""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from amp_shim import _process, _threads, _torch
from amp_shim._process import Change

# The autocast dtype for each device type that is cast. Replaced, never changed in place, so that
# a thread can tell by identity whether it is up to date.
_dtypes: dict[str, torch.dtype] = {}
_followers: weakref.WeakKeyDictionary[threading.Thread, dict[str, torch.dtype]] = (
    weakref.WeakKeyDictionary()
)


class _Thread(threading.local):
    """Autocast is set per thread."""

    def __init__(self) -> None:
        self.following: dict[str, torch.dtype] | None = None
        self.undo = contextlib.ExitStack()


_thread = _Thread()


def enable(device_types: Iterable[str], dtype: torch.dtype) -> None:
    """Cast on these device types from now on, in every thread."""
    added = dict.fromkeys(device_types, dtype)
    if not added.items() <= _dtypes.items():
        _switch({**_dtypes, **added})


def disable() -> None:
    """Undo ``enable``."""
    _switch({})


def device_types() -> Collection[str]:
    """Where casts were enabled, whether or not this thread has them off at the moment."""
    return _dtypes.keys()


def are_on(device_type: str) -> bool:
    """Whether tensors of this device type are being cast at this point of this thread."""
    return device_type in _dtypes and torch.is_autocast_enabled(device_type)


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
    """Within the block, cast only as given: by default not at all. Cheaper than autocast."""

    def __init__(self, casts: Mapping[str, torch.dtype] = MappingProxyType({})) -> None:
        self._casts = casts

    def __enter__(self) -> None:
        self._cached = torch.is_autocast_cache_enabled()
        self._before = [
            (device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
            for device in _dtypes
        ]
        # Autograd's GPU threads inherit the on/off switch, but have a cache setting of their own.
        if self._casts:
            torch.set_autocast_cache_enabled(False)
        for device, _, dtype in self._before:
            torch.set_autocast_enabled(device, device in self._casts)
            torch.set_autocast_dtype(device, self._casts.get(device, dtype))

    def __exit__(self, *exception: object) -> None:
        torch.set_autocast_cache_enabled(self._cached)
        for device, enabled, dtype in self._before:
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)


def follow() -> None:
    """Bring this thread's autocast settings up to date, once for each ``enable`` or ``disable``."""
    if torch.compiler.is_compiling() or _thread.following is _dtypes:
        return
    if _torch.in_backward():  # Autograd's own threads take their settings from the caller.
        return
    # The end of a block puts back the settings of its start. An autocast block has its own say
    # until then, and after inference mode the settings must be made again.
    if _torch.in_autocast_block():
        return
    if not torch.is_inference_mode_enabled():
        _thread.following = _followers[threading.current_thread()] = _dtypes
    undo = _thread.undo
    undo.close()
    for device, dtype in _dtypes.items():
        undo.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
        undo.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_enabled(device, True)
        torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_cache_enabled(False)


def _switch(dtypes: dict[str, torch.dtype]) -> None:
    global _dtypes
    _dtypes = dtypes
    _process.undo("threads")
    follow()
    if dtypes:
        _process.apply("threads/new", functools.partial(_threads.at_start, follow))
    if "cpu" in dtypes:
        _process.apply("casts/data loaders", _leave_data_loaders_uncast)
    if behind := _threads_behind():
        _process.apply("threads/running", functools.partial(_follow_at_next_module, behind))


def _is_behind(thread: threading.Thread) -> bool:
    return thread.is_alive() and _followers.get(thread, {}) != _dtypes


def _threads_behind() -> list[threading.Thread]:
    # A daemon with a class of its own is a library's service, such as tqdm's monitor.
    threads = [t for t in threading.enumerate() if not t.daemon or type(t) is threading.Thread]
    return list(filter(_is_behind, threads))


def _follow_at_next_module(threads: list[threading.Thread], change: Change) -> None:
    """Catch up with each thread that is already running when it next calls a module.

    The hook is global, because one on the model would end up in its pickle and keep it from being
    scripted. It slows every module call a little, so it lasts only while a thread needs it.
    """

    def before_forward(module: object, args: object) -> None:
        if not torch.compiler.is_compiling():
            follow()
            if not any(map(_is_behind, threads)):
                hook.remove()

    hook = register_module_forward_pre_hook(before_forward)
    change.callback(hook.remove)


def _leave_data_loaders_uncast(change: Change) -> None:
    """With the model on the CPU, a data set's own arithmetic would be cast as well."""
    fetch = _torch.LoaderIterator.__next__

    @functools.wraps(fetch)
    def fetch_uncast(iterator: Any) -> Any:
        with Only():
            return fetch(iterator)

    change.replace(_torch.LoaderIterator, "__next__", fetch_uncast)


def _stop_after_fork() -> None:
    """A forked data loader must not preprocess in half precision. CUDA does not survive a fork."""
    if "cpu" in _dtypes:
        _switch({})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_after_fork)
