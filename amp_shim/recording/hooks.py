"""Connects the recorder to torch and to apex's API. The process ends with the hooks in place."""

import contextlib
import functools
import os
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim import Optimizer

import amp_shim
from amp_shim import _torch, amp
from amp_shim.fp16_utils import FP16_Optimizer
from amp_shim.recording import repeatability
from amp_shim.recording.recorder import Recorder

_MARK = "_amp_shim_recorded"


def install(settings: dict[str, Any]) -> None:
    repeatability.seed_generators(settings["seed"] + int(os.environ.get("RANK") or 0))
    repeatability.choose_deterministic_kernels()
    dropout = functional.dropout
    _wrap(functional, "dropout", repeatability.dropout_in_float32)
    _torch.script_as(functional.dropout, dropout)
    recorder = Recorder(settings)
    _wrap(torch.autograd, "backward", recorder.backward)
    _wrap(torch.autocast, "__enter__", recorder.modules.enter_autocast)
    _wrap(Optimizer, "__init__", functools.partial(_wrap_step, recorder.update))
    _wrap(torch.amp.GradScaler, "__init__", functools.partial(_wrap_step, recorder.attempt))
    scales = _Scales(recorder, settings["scale"])
    _wrap(torch.amp.GradScaler, "scale", scales.native)
    for wrapper in (FP16_Optimizer, amp_shim.optimizers.FP16_Optimizer):
        _wrap(wrapper, "step", recorder.attempt)
        _wrap(wrapper, "backward", scales.fp16_optimizer)
    _wrap(amp, "scale_loss", contextlib.contextmanager(scales.apex))
    if settings["float32"]:
        _wrap(amp, "initialize", _initialize_in_float32)
    amp_shim.scale_loss, amp_shim.initialize = amp.scale_loss, amp.initialize
    _wrap(torch.serialization, "save", _announce_write)
    torch.save = torch.serialization.save


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Replace a function or a method, once, with one that calls ``around(original, ...)``."""
    original = getattr(owner, name)
    if getattr(original, _MARK, None) == around:
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(wrapper, _MARK, around)
    setattr(owner, name, wrapper)


def _wrap_step(
    around: Callable[..., Any], init: Callable[..., None], owner: object, /, *args: Any, **kw: Any
) -> None:
    """Wrap ``step`` in the new object's own class, since an override may never call the base's."""
    _wrap(type(owner), "step", around)
    init(owner, *args, **kw)


def _initialize_in_float32(
    initialize: Callable[..., Any], models: Any, optimizers: Any = None, *_: Any, **options: Any
) -> Any:
    return initialize(models, optimizers, opt_level="O0", num_losses=options.get("num_losses", 1))


def _announce_write(save: Callable[..., None], obj: object, f: Any, *args: Any, **kw: Any) -> None:
    """torch opens the file in C++, which the guard's audit hook does not see."""
    if isinstance(f, str | os.PathLike):
        sys.audit("torch.save", f)
    save(obj, f, *args, **kw)


class _Scales:
    """Tells the recorder each loss scale. With ``start``, no dynamic scale begins above that."""

    def __init__(self, recorder: Recorder, start: float | None) -> None:
        self._recorder = recorder
        self._start = start
        self._scalers: list[object] = []
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()

    def native(self, scale: Callable[..., Any], scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        is_the_shims = sys._getframe(2).f_globals.get("__name__", "").startswith("amp_shim.")
        if is_the_shims or not scaler.is_enabled():
            return scale(scaler, outputs)
        if start := self._lower_start(scaler, scaler.get_scale()):
            scaler.load_state_dict({**scaler.state_dict(), "scale": start})
        scaled = scale(scaler, outputs)
        for loss in scaled if isinstance(scaled, list | tuple) else [scaled]:
            self._recorder.mark_scaled(loss, scaler.get_scale())
        return scaled

    def apex(
        self,
        scale_loss: Callable[..., Any],
        loss: Tensor,
        optimizers: Any,
        loss_id: int = 0,
        *args: Any,
        **kwargs: Any,
    ) -> Iterator[Tensor]:
        scalers = getattr(amp._amp_state, "loss_scalers", [])
        for scaler in scalers:
            if scaler.dynamic and (start := self._lower_start(scaler, scaler.loss_scale())):
                scaler._loss_scale = start
        with scale_loss(loss, optimizers, loss_id, *args, **kwargs) as scaled:
            if scalers and scaled is not loss:
                self._recorder.mark_scaled(scaled, scalers[loss_id].loss_scale())
                for each in optimizers if isinstance(optimizers, list | tuple) else [optimizers]:
                    self._watch_for_skips(each)
            yield scaled

    def fp16_optimizer(
        self,
        backward: Callable[..., None],
        optimizer: FP16_Optimizer,
        loss: Tensor,
        *a: Any,
        **k: Any,
    ) -> None:
        if optimizer.dynamic_loss_scale and (
            start := self._lower_start(optimizer, optimizer.loss_scale)
        ):
            optimizer.loss_scale = start
        self._recorder.mark_scaled(loss, optimizer.loss_scale)
        backward(optimizer, loss, *a, **k)

    def _lower_start(self, scaler: object, scale: float) -> float | None:
        """The scale to give a scaler, if this is its first use and its own is too high."""
        if self._start is None or any(scaler is known for known in self._scalers):
            return None
        self._scalers.append(scaler)
        return self._start if self._start < scale else None

    def _watch_for_skips(self, optimizer: Any) -> None:
        """amp skips a step in a method of the instance, so the class's ``step`` never runs."""
        if optimizer in self._optimizers or not hasattr(optimizer, "step"):
            return
        self._optimizers.add(optimizer)
        step = optimizer.step

        # LR schedulers need a bound method, and look for their own mark among its attributes.
        @functools.wraps(getattr(step, "__func__", step))
        def method(_: object, /, *args: Any, **kwargs: Any) -> Any:
            return self._recorder.attempt(step, *args, **kwargs)

        optimizer.step = types.MethodType(method, optimizer)
