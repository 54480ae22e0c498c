"""The GPU that is not there: who is told of it, and whether the script has used it."""

import functools
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import torch

# Whose code must know where tensors really are. torch.amp is left out: it acts for the script.
_SEE_THE_CPU = (
    "torch.",
    "amp_shim.cpu.",
    "amp_shim.memory.",
    "amp_shim.oom.",
    "amp_shim.recording.",
    "amp_shim.parallel.sync_batchnorm.",
)
_SEE_THE_GPU = ("torch.amp.", "torch.cuda.amp.")

#: What `torch.cuda.set_device` was last given.
index = 0
_is_used = False


def use() -> None:
    global _is_used
    _is_used = True


def is_used() -> bool:
    """From the first use on, every tensor counts as the GPU's. Until then, none does."""
    if not _is_used and torch.is_autocast_enabled("cuda"):
        use()
    return _is_used


def is_meant(device: object) -> bool:
    """Whether an argument that names a device names a GPU."""
    if isinstance(device, str):
        return device.partition(":")[0] == "cuda"
    return type(device) is int or (isinstance(device, torch.device) and device.type == "cuda")


def replaced(device: Any) -> Any:
    """The CPU, if ``device`` names a GPU."""
    if not is_meant(device):
        return device
    use()
    return "cpu"


def is_seen_from(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back  # Another mode has passed the call on.
    return frame is not None and _is_seen_in(str(frame.f_globals.get("__name__")))


@functools.cache
def _is_seen_in(module: str) -> bool:
    return f"{module}.".startswith(_SEE_THE_GPU) or not f"{module}.".startswith(_SEE_THE_CPU)


def show(module: ModuleType, stand_ins: dict[str, Any]) -> None:
    """Give these attributes of a module to the code that sees the GPU, and to no other."""

    def attribute(name: str) -> property:
        def get(_: ModuleType) -> Any:
            return (stand_ins if is_seen_from(sys._getframe(1)) else vars(module))[name]

        return property(get, lambda _, value: stand_ins.update({name: value}))

    kind = type(module)
    attributes = {name: attribute(name) for name in stand_ins if name in vars(module)}
    module.__class__ = type(kind.__name__, (kind,), attributes)


class StandInClass(type):
    """For a class of torch's whose constructor no mode sees. Its instances are the real one's."""

    real: type
    construct: Callable[..., Any]

    @classmethod
    def of(cls, real: type, construct: Callable[..., Any]) -> type:
        return cls(real.__name__, (), {"real": real, "construct": construct})

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.construct(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.real)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.real, name)
