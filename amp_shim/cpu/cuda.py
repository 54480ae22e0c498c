"""Stand-ins for ``torch.cuda``. A name that is not here works without a GPU, or is refused."""

import contextlib
import os
import time
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.utils.checkpoint

from amp_shim._process import Change
from amp_shim.cpu import gpu, private

_TYPES = "BFloat16 Bool Byte Char Double Float Half Int Long Short".split()
_NO_EFFECT = """init synchronize set_stream empty_cache ipc_collect set_per_process_memory_fraction
reset_peak_memory_stats reset_max_memory_allocated reset_max_memory_cached""".split()
# Scripts choose their code by the card and the CUDA release. These are an A100's and a recent one.
_MEMORY = 40 * 2**30
_PROPERTIES = types.SimpleNamespace(
    name="CPU (amp-shim --cpu)", major=8, minor=0, total_memory=_MEMORY, multi_processor_count=108
)
_CUDA_VERSION, _CUDNN_VERSION = "12.8", 91000


def install(change: Change) -> None:
    # Also where there is a GPU: torch must not move anything to it.
    change.replace(torch.cuda, "is_available", lambda: False)
    change.replace(torch.cuda, "device_count", lambda: 0)
    change.replace(torch.cuda, private.START_CUDA, _refuse)
    # Dropout draws from the CPU's generator, so that is the one to save and to restore.
    # Seeding it is left to `torch.manual_seed`, or the order of the data would change.
    change.replace(torch.cuda, "get_rng_state", lambda device=None: torch.get_rng_state())
    change.replace(torch.cuda, "set_rng_state", _set_rng_state)
    # Whose autocast a recomputed block gets back, where no argument is on an accelerator.
    torch.utils.checkpoint.DefaultDeviceType.set_device_type("cuda")

    gpu.show(torch.cuda, _stand_ins())
    gpu.show(torch.cuda.nvtx, dict.fromkeys(["mark", "range_push", "range_pop"], _gives(None)))
    gpu.show(torch.version, {"cuda": torch.version.cuda or _CUDA_VERSION})
    gpu.show(torch, {"Generator": gpu.StandInClass.of(torch.Generator, _generator)})
    change.replace(torch.backends.cudnn.m, "version", _gives(_CUDNN_VERSION))  # type: ignore[attr-defined]


def _stand_ins() -> dict[str, Any]:
    stream = _Stream()
    return {
        **{f"{name}Tensor": _tensor_type(f"{name}Tensor") for name in _TYPES},
        **dict.fromkeys(_NO_EFFECT, _gives(None)),
        "is_available": _gives(True),
        "is_bf16_supported": _gives(True),
        "device_count": _device_count,
        "current_device": lambda: gpu.index,
        "set_device": _set_device,
        "device": _device,
        "device_of": contextlib.nullcontext,
        "get_device_name": _gives(_PROPERTIES.name),
        "get_device_capability": _gives((_PROPERTIES.major, _PROPERTIES.minor)),
        "get_device_properties": _gives(_PROPERTIES),
        "mem_get_info": _gives((_MEMORY, _MEMORY)),
        "Event": _Event,
        "Stream": _Stream,
        "stream": contextlib.nullcontext,
        "current_stream": _gives(stream),
        "default_stream": _gives(stream),
        "memory_summary": _gives(""),
        "initial_seed": torch.initial_seed,
        "get_rng_state_all": lambda: [torch.get_rng_state()],
        "set_rng_state_all": lambda new_states: _set_rng_state(new_states[0]),
    }


def _gives(value: object) -> Callable[..., Any]:
    return lambda *_, **__: value


def _refuse() -> NoReturn:
    raise RuntimeError("This call needs a real GPU, and amp-shim --cpu only stands in for one.")


def _device_count() -> int:
    """As many as the command asks for, since scripts start a process for each."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return max(len(visible), int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def _set_device(device: Any) -> None:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is not None and index >= 0:
        gpu.index = index


@contextlib.contextmanager
def _device(device: Any) -> Iterator[None]:
    before = gpu.index
    _set_device(device)
    try:
        yield
    finally:
        gpu.index = before


def _set_rng_state(new_state: torch.Tensor, device: object = None) -> None:
    if new_state.shape == torch.get_rng_state().shape:  # Not one that a real GPU saved.
        torch.set_rng_state(new_state)


class _Event:
    """Work on the CPU is done when its call returns, so there is never anything to wait for."""

    synchronize = wait = _gives(None)
    query = _gives(True)

    def __init__(self, *_: object, **__: object) -> None:
        self.record()

    def record(self, stream: object = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end_event: "_Event") -> float:
        return (end_event._time - self._time) * 1000


class _Stream(contextlib.nullcontext[None]):
    synchronize = wait_event = wait_stream = _gives(None)
    query = _gives(True)

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()

    def record_event(self, event: _Event | None = None) -> _Event:
        event = event or _Event()
        event.record()
        return event


def _generator(device: Any = "cpu") -> torch.Generator:
    return torch.Generator(gpu.replaced(device))


def _tensor_type(name: str) -> type:
    def construct(*args: Any, device: object = None) -> Any:
        gpu.use()
        return getattr(torch, name)(*args)

    return gpu.StandInClass.of(getattr(torch, name), construct)
