"""Stands between a module and its callers, and decides for each call what is done with it."""

import contextlib
import functools
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from amp_shim import _torch
from amp_shim.memory import _blocks, _private, _report
from amp_shim.memory._arguments import Copies
from amp_shim.memory._obstacles import uses_transforms
from amp_shim.memory._offload import Offloading, avoid_fragmentation
from amp_shim.memory._reach import Reach
from amp_shim.memory._recompute import LeaveAlone, Recomputation

Call = Callable[..., Any]


class _Pass:
    """The outermost call of a module, and all the calls within it."""

    def __init__(self) -> None:
        self.called: set[object] = set()
        self.copies = Copies()
        # The names of blocks, in order, by their class and the reason to leave them alone.
        self.outcomes: dict[tuple[type, str | None], dict[str, None]] = defaultdict(dict)


class _Thread(threading.local):
    current: _Pass | None = None
    in_block = False


_thread = _Thread()
# The kinds that a pass has called more than once.
_reused: set[object] = set()
# For blocks that the script calls itself: the kinds called since the last backward pass.
_called_by_script: set[object] = set()
_uses_transforms: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


def intercept(plain: Call) -> Call:
    """Wrap the method through which modules are called."""

    def as_block(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        outer, _thread.in_block = _thread.in_block, True
        try:
            return plain(block, *args, **kwargs)
        finally:
            _thread.in_block = outer

    @functools.wraps(plain)
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _thread.in_block or not torch.is_grad_enabled():
            return plain(module, *args, **kwargs)
        if _private.compiler_is_on() or _torch.is_tracing() or _torch.in_backward():
            return plain(module, *args, **kwargs)
        if _thread.current is None:
            return outermost(module, args, kwargs)
        return within(_thread.current, _thread.current.called, module, args, kwargs)

    def outermost(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return as_block(model, *args, **kwargs)
        current = _thread.current = _Pass()
        try:
            with _offloading(model):
                return within(current, _called_since_backward(args), model, args, kwargs)
        finally:
            _thread.current = None
            for (cls, reason), names in current.outcomes.items():
                _report.tell_outcome(cls, reason, list(names))

    def within(
        current: _Pass,
        called: set[object],
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        name, recomputation = _name_if_block(module, called), None
        if name is not None:
            try:
                if _is_checkpointed(module):
                    raise LeaveAlone("the program checkpoints it already")
                recomputation = Recomputation(
                    name, module, as_block, (args, kwargs), current.copies
                )
                current.outcomes[type(module), None][name] = None
            except LeaveAlone as leave:
                if leave.args:
                    current.outcomes[type(module), str(leave)][name] = None
        if recomputation is not None:
            return recomputation.run()
        return (plain if name is None else as_block)(module, *args, **kwargs)

    _private.hide_from_compiler(call)
    return call


def _name_if_block(module: nn.Module, called: set[object]) -> str | None:
    if (candidate := _blocks.candidate(module)) is None:
        return None
    if not candidate.is_block:
        if candidate.kind in called:
            _reused.add(candidate.kind)
        called.add(candidate.kind)
    return candidate.name if candidate.is_block or candidate.kind in _reused else None


def _called_since_backward(args: tuple[Any, ...]) -> set[object]:
    """A module that takes activations is part of a larger model, which the script runs."""
    for arg in args:
        if isinstance(arg, Tensor) and arg.grad_fn is not None:
            arg.grad_fn.register_prehook(lambda _: _called_by_script.clear())
            return _called_by_script
    return set()


def _is_checkpointed(block: nn.Module) -> bool:
    """That checkpoint's second run is in the backward pass, and must save the same tensors."""
    if vars(block).get("gradient_checkpointing"):  # transformers does it inside the block.
        return True
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals is not vars(checkpoint):
        frame = frame.f_back
    return frame is not None


def _offloading(model: nn.Module) -> AbstractContextManager[object]:
    if not torch.cuda.is_initialized():
        return contextlib.nullcontext()
    avoid_fragmentation()
    if type(model) not in _uses_transforms:
        _uses_transforms[type(model)] = uses_transforms(Reach(model))
    if _uses_transforms[type(model)] or _has_hooks_for_saved_tensors():
        _report.say("uses no host memory under torch.func or other hooks for saved tensors.")
        return contextlib.nullcontext()
    return Offloading()


def _has_hooks_for_saved_tensors() -> bool:
    """The program's own would be overruled by ours. torch only tells by refusing to forbid them."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("in use"):
            return False
    except RuntimeError:
        return True
