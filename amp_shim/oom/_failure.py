"""What an allocation error and its traceback say: where, when and how much."""

import enum
import re
import traceback
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import nn

_ON_HOST = re.compile(r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc")
_ON_GPU = re.compile(r"(CUDA|HIP)( error:)? out of memory|_STATUS_ALLOC_FAILED")
_SIZE = r"([\d.]+) (bytes|KiB|MiB|GiB)"
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


class Phase(enum.Enum):
    FORWARD = "the forward pass"
    BACKWARD = "the backward pass"
    UPDATE = "the update"


@dataclass(frozen=True)
class Call:
    """The outermost module call that was under way."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class Failure:
    message: str
    device: torch.device
    frames: list[FrameType]
    phase: Phase | None

    @property
    def requested(self) -> int | None:
        return self.size("[Tt]ried to allocate {}")

    def size(self, pattern: str) -> int | None:
        """The number of bytes that the message has in place of ``{}``."""
        match = re.search(pattern.format(_SIZE), self.message)
        return round(float(match[1]) * _UNITS[match[2]]) if match else None

    def headline(self, step: int) -> str:
        when = f"in {self.phase.value} of" if self.phase else "outside the model and optimizer, at"
        return f"amp_shim: out of memory on {self.device} {when} step {step}."

    def take_call(self) -> Call | None:
        """The call that failed. What it had made so far is freed, which clears its frames."""
        for depth, frame in enumerate(self.frames):
            if frame.f_code is not nn.Module.__call__.__code__:
                continue
            names = frame.f_locals
            # Running a DDP wrapper again would wait for the other ranks.
            if not isinstance(names["self"], nn.parallel.DistributedDataParallel):
                call = Call(names["self"], names["args"], names["kwargs"])
                for inner in self.frames[depth:]:
                    inner.clear()
                    inner.f_locals  # noqa: B018 - reading it drops the copy made before 3.13.
                return call
        return None


def recognise(error: BaseException) -> Failure | None:
    """Describe ``error`` if it is an allocation failure, or was raised ``from`` one."""
    seen = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        if isinstance(cause, RuntimeError | MemoryError) and (device := _device(str(cause))):
            frames = [frame for frame, _ in traceback.walk_tb(cause.__traceback__)]
            return Failure(str(cause), device, frames, _phase(frames))
        cause = cause.__cause__
    return None


def _device(message: str) -> torch.device | None:
    if _ON_HOST.search(message):
        return torch.device("cpu")
    if not _ON_GPU.search(message):
        return None
    if named := re.search(r"GPU (\d+)", message):
        return torch.device("cuda", int(named[1]))
    return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)


def _phase(frames: list[FrameType]) -> Phase | None:
    """The innermost frame decides, as a closure runs forward inside the update."""
    phase = None
    for frame in frames:
        phase = _phase_of(frame) or phase
        if phase is Phase.BACKWARD:  # A forward pass in here is a checkpoint's recomputation.
            break
    return phase


def _phase_of(frame: FrameType) -> Phase | None:
    module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
    if module == "torch.autograd" and function in ("backward", "grad"):
        return Phase.BACKWARD
    if module.startswith("amp_shim.") and function in ("scale_loss", "update_master_grads"):
        return Phase.BACKWARD
    if module in ("torch.nn.utils.clip_grad", "torch.amp.grad_scaler"):
        return Phase.UPDATE
    if function == "step" and hasattr(frame.f_locals.get("self"), "param_groups"):
        return Phase.UPDATE
    if function == "forward" and isinstance(frame.f_locals.get("self"), nn.Module):
        return Phase.FORWARD
    return Phase.FORWARD if frame.f_code is nn.Module.__call__.__code__ else None
