"""Keeps tensors on the CPU, and answers for them as if they were on the GPU."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.fx.experimental.proxy_tensor  # torch.autocast reads it while any mode is on.
from torch import Tensor
from torch.overrides import TorchFunctionMode

from amp_shim import _threads, _torch
from amp_shim._process import Change
from amp_shim.cpu import gpu, private

# What a tensor on the GPU answers.
_ANSWERS: dict[str, Callable[[Tensor], object]] = {
    "device": lambda _: torch.device("cuda", gpu.index),
    "get_device": lambda _: gpu.index,
    "is_cpu": lambda _: False,
    "is_cuda": lambda _: True,
    "type": lambda tensor: tensor.type().replace("torch.", "torch.cuda.", 1),
}


def install(change: Change) -> None:
    _enter_thread()
    _threads.at_start(_enter_thread, change)
    for module, name in _torch.BACKWARD_ENGINE:
        change.replace(module, name, _within(_OnTheCpu, _torch.member(module, name)))
    for fetcher in private.FETCHERS:
        change.replace(fetcher, "fetch", _within(_on_the_host, fetcher.fetch))

    # Its argument is checked before any mode sees the call.
    change.replace(Tensor, "record_stream", lambda *_: None)
    enter = private.DefaultDevice.__init__
    change.replace(private.DefaultDevice, "__init__", lambda s, d: enter(s, gpu.replaced(d)))
    set_type = torch.set_default_tensor_type
    change.replace(torch, "set_default_tensor_type", lambda t: set_type(_cpu_type(t)))


def _enter_thread() -> None:
    contextlib.ExitStack().enter_context(_OnTheCpu())  # For as long as the thread lives.
    private.route_to_cuda_autocast(True)


def _within(context: Callable[[], Any], function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with context():
            return function(*args, **kwargs)

    return wrapper


@contextlib.contextmanager
def _on_the_host() -> Iterator[None]:
    """A data set works on the CPU on any machine, where CUDA's autocast does not reach."""
    before = private.is_routed_to_cuda_autocast()
    private.route_to_cuda_autocast(False)
    try:
        yield
    finally:
        private.route_to_cuda_autocast(before)


class _OnTheCpu(TorchFunctionMode):
    """Sees each call of torch. It is off during that call, so a backward pass enters it again."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name in _ANSWERS and len(args) == 1 and not kwargs and _is_on_gpu(args[0]):
            return _ANSWERS[name](args[0])
        if name in ("cpu", "to") and _names_cpu(name, args, kwargs) and _is_on_gpu(args[0]):
            return args[0].clone() if (moved := func(*args, **kwargs)) is args[0] else moved

        if "device" in kwargs:
            kwargs["device"] = gpu.replaced(kwargs["device"])
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        match name, args:
            case "cuda", [Tensor() as tensor, *_]:
                gpu.use()
                return tensor.to(memory_format=kwargs.get("memory_format", torch.preserve_format))
            case "pin_memory", [Tensor() as tensor, *_]:
                return tensor
            case "to", [Tensor() as tensor, device, *rest]:
                args = (tensor, gpu.replaced(device), *rest)
            case "_parse_to", [device, *rest]:  # Module.to
                args = (gpu.replaced(device), *rest)
            case "type", [Tensor() as tensor, kind, *rest]:
                args = (tensor, _cpu_type(kind), *rest)
            case "device", [int() as index]:
                args = ("cuda", index)

        if not (gpu.is_used() and torch.is_autocast_enabled("cpu")):
            return func(*args, **kwargs)
        # The CPU's autocast casts nothing on a GPU, and a check must not suggest that it does.
        torch.set_autocast_enabled("cpu", False)
        try:
            return func(*args, **kwargs)
        finally:
            torch.set_autocast_enabled("cpu", True)


def _is_on_gpu(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and gpu.is_used()
        and private.is_routed_to_cuda_autocast()
        and gpu.is_seen_from(sys._getframe(1))
        and value.is_cpu
    )


def _names_cpu(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """A move to the host makes a copy, and scripts rely on that to keep their best weights."""
    device = kwargs.get("device", args[1] if len(args) > 1 else None)
    return name == "cpu" or (isinstance(device, (str, torch.device)) and str(device) == "cpu")


def _cpu_type(kind: Any) -> Any:
    if isinstance(kind, gpu.StandInClass):
        gpu.use()
        return kind.real
    if isinstance(kind, str) and kind.startswith("torch.cuda."):
        gpu.use()
        return kind.replace(".cuda", "", 1)
    return kind
