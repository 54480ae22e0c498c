"""Connects the recorder to torch and to apex's API. The process ends with the hooks in place."""

import contextlib
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

import amp_shim
from amp_shim import _torch, amp, cpu
from amp_shim.fp16_utils import FP16_Optimizer
from amp_shim.recording import operations, repeatability
from amp_shim.recording.operations import Scale
from amp_shim.recording.recorder import Recorder

_MARK = "_amp_shim_recorded"
_PARTS_OF_A_LEVEL = ("cast_model_type", "keep_batchnorm_fp32", "master_weights")


def install(settings: dict[str, Any]) -> None:
    # Unlike is_available, this leaves the script time to set CUDA_VISIBLE_DEVICES.
    if settings["cpu"] and not torch.cuda.device_count():
        cpu.install()
    repeatability.seed_generators(settings["seed"] + int(os.environ.get("RANK") or 0))
    repeatability.choose_deterministic_kernels()
    dropout = functional.dropout
    _wrap(functional, "dropout", repeatability.dropout_in_float32)
    _torch.script_as(functional.dropout, dropout)
    recorder = Recorder(settings)
    _wrap(torch.autograd, "backward", recorder.backward)
    _wrap(torch.autocast, "__enter__", recorder.modules.enter_autocast)
    for maker in ("__init__", "__setstate__"):
        _wrap(nn.Module, maker, recorder.modules.add)
    _wrap(LRScheduler, "__init__", recorder.updates.add_scheduler)
    for kind in ("norm", "value"):
        name = f"clip_grad_{kind}_"
        _wrap(nn.utils.clip_grad, name, functools.partial(recorder.clip, kind))
        setattr(nn.utils, name, getattr(nn.utils.clip_grad, name))
    steps, scales = _Steps(recorder), _Scales(settings["scale"])
    _wrap(Optimizer, "__init__", steps.new_optimizer)
    _wrap(Optimizer, "__setattr__", steps.set_attribute)
    _wrap(torch.amp.GradScaler, "__init__", steps.new_scaler)
    _wrap(torch.amp.GradScaler, "scale", scales.native)
    _wrap(torch.amp.GradScaler, "get_scale", scales.get_native)
    for wrapper in (FP16_Optimizer, amp_shim.optimizers.FP16_Optimizer):
        _wrap(wrapper, "step", steps.of_wrapper)
        _wrap(wrapper, "backward", scales.fp16_optimizer)
    _wrap(amp, "scale_loss", contextlib.contextmanager(scales.apex))
    _wrap(amp, "scale_loss", steps.scale_loss)
    _wrap(amp, "initialize", functools.partial(_initialize, recorder, settings["as_o1"]))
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


def _initialize(
    recorder: Recorder, as_o1: bool, initialize: Callable[..., Any], /, *args: Any, **kw: Any
) -> Any:
    options = inspect.signature(initialize).bind(*args, **kw).arguments
    if options.get("enabled", True) and options.get("opt_level") in ("O2", "O3"):
        recorder.facts.add("half weights")
        if as_o1:
            options.update(dict.fromkeys(_PARTS_OF_A_LEVEL), opt_level="O1")
    return initialize(**options)


def _announce_write(save: Callable[..., None], obj: object, f: Any, *args: Any, **kw: Any) -> None:
    """torch opens the file in C++, which the mirror's audit hook does not see."""
    if isinstance(f, str | os.PathLike):
        sys.audit("torch.save", f)
    save(obj, f, *args, **kw)


class _Steps:
    """Finds each step, and each call that may skip one."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def new_optimizer(
        self, init: Callable[..., None], new: Optimizer, /, *a: Any, **k: Any
    ) -> None:
        # In the object's own class, since an override may never call the base's.
        _wrap(type(new), "step", self._recorder.update)
        init(new, *a, **k)
        self._recorder.overflows.add(new)

    def new_scaler(self, init: Callable[..., None], new: object, /, *a: Any, **k: Any) -> None:
        _wrap(type(new), "step", self._of_scaler)
        init(new, *a, **k)

    def _of_scaler(
        self, step: Callable[..., Any], scaler: object, optimizer: object, *a: Any, **k: Any
    ) -> Any:
        return self._recorder.attempt(optimizer, step, scaler, optimizer, *a, **k)

    def of_wrapper(self, step: Callable[..., Any], wrapper: object, *a: Any, **k: Any) -> Any:
        return self._recorder.attempt(wrapper, step, wrapper, *a, **k)

    def set_attribute(self, put: Callable[..., None], owner: object, name: str, value: Any) -> None:
        """amp and mixed_precision.py skip in a ``step`` that they give the instance."""
        put(owner, name, self._watched(owner, value) if name == "step" else value)

    def scale_loss(
        self, scale_loss: Callable[..., Any], loss: Tensor, optimizers: Any, *a: Any, **k: Any
    ) -> Any:
        for each in optimizers if isinstance(optimizers, list | tuple) else [optimizers]:
            if hasattr(each, "step") and not isinstance(each, Optimizer):  # Such as LARC.
                each.step = self._watched(each, each.step)
        return scale_loss(loss, optimizers, *a, **k)

    def _watched(self, optimizer: object, step: Callable[..., Any]) -> Callable[..., Any]:
        function = getattr(step, "__func__", step)
        if getattr(function, _MARK, None) is function:
            return step

        # LR schedulers need a bound method, and look for their own mark among its attributes.
        @functools.wraps(function)
        def method(owner: object, /, *args: Any, **kwargs: Any) -> Any:
            return self._recorder.attempt(owner, step, *args, **kwargs)

        setattr(method, _MARK, method)
        return types.MethodType(method, optimizer)


class _Scales:
    """Marks each scaled loss. With ``start``, no dynamic scale begins above that."""

    def __init__(self, start: float | None) -> None:
        self._start = start
        self._used: set[object] = set()

    def native(self, scale: Callable[..., Any], scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        losses = outputs if isinstance(outputs, list | tuple) else [outputs]
        # The shim reads its own GradScaler by scaling a constant.
        if not (scaler.is_enabled() and all(getattr(loss, "grad_fn", None) for loss in losses)):
            return scale(scaler, outputs)
        self._lower_native(scaler)
        self._used.add(scaler)
        scaled = scale(scaler, outputs)
        for pair in zip(losses, scaled if losses is outputs else [scaled], strict=True):
            operations.mark(*pair, Scale(scaler.get_scale(), is_dynamic=True))
        return scaled

    def get_native(self, get_scale: Callable[..., float], scaler: torch.amp.GradScaler) -> float:
        """A script that read the scale before it was lowered would take that for an overflow."""
        caller = sys._getframe(2).f_globals.get("__name__", "")
        if not caller.startswith(("amp_shim.", "torch.")):
            self._lower_native(scaler)
        return get_scale(scaler)

    def _lower_native(self, scaler: torch.amp.GradScaler) -> None:
        if self._start and scaler.is_enabled() and scaler not in self._used:
            state = scaler.state_dict()
            scaler.load_state_dict({**state, "scale": min(state["scale"], self._start)})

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
                scaler = scalers[loss_id]
                operations.mark(loss, scaled, Scale(scaler.loss_scale(), scaler.dynamic))
            yield scaled

    def fp16_optimizer(
        self,
        backward: Callable[..., None],
        optimizer: FP16_Optimizer,
        loss: Tensor,
        *a: Any,
        **k: Any,
    ) -> None:
        is_dynamic = optimizer.dynamic_loss_scale
        if is_dynamic and (start := self._lower_start(optimizer, optimizer.loss_scale)):
            optimizer.loss_scale = start
        operations.mark(loss, loss, Scale(optimizer.loss_scale, is_dynamic))
        backward(optimizer, loss, *a, **k)

    def _lower_start(self, scaler: object, scale: float) -> float | None:
        """The scale to give a scaler, if this is its first use and its own is too high."""
        if self._start is None or scaler in self._used:
            return None
        self._used.add(scaler)
        return self._start if self._start < scale else None
