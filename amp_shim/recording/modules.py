"""Watches the models: the modules' names, the dtype that each ran in, and their state."""

import collections
import contextlib
import gc
import weakref
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from amp_shim import cpu
from amp_shim._policy import LOW_PRECISION
from amp_shim.cpu import gpu
from amp_shim.recording import operations
from amp_shim.recording.lines import calling_line
from amp_shim.recording.summaries import on_host, sketch


class ModuleWatch:
    def __init__(self, on_first_call: Callable[[], None]) -> None:
        self._on_first_call = on_first_call
        self._was_called = self._has_collected = False
        # Every module, in the order of their making. A moving average is often never called.
        self._all: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._pass: set[str] = set()
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._models: collections.Counter[str] = collections.Counter()
        self._parameter_names: dict[int, str] = {}
        self._seen: dict[str, dict[str, dict[str, str]]] = {"trained": {}, "evaluated": {}}
        self._inputs: float | None = None
        self._autocasts = 0
        self._cast_devices: set[str] = set()
        #: Whether a model has run on a type of device that no autocast block named.
        self.was_passed_over = False
        self._autocast_dtype = torch.float16
        # For each module, how many autocast blocks had been entered when it was last called.
        self._calls: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        torch_module.register_module_forward_pre_hook(self._before)
        torch_module.register_module_forward_hook(self._after)

    def parameter_name(self, parameter: Tensor) -> str | None:
        return self._parameter_names.get(id(parameter))

    def add(self, make: Callable[..., None], module: nn.Module, /, *args: Any, **kw: Any) -> None:
        make(module, *args, **kw)
        self._all[id(module)] = module

    def parameters(self) -> Iterator[Tensor]:
        return (p for module in list(self._all.values()) for p in module.parameters(recurse=False))

    def state(self, held: Container[int]) -> dict[str, list[float]]:
        """Sketches of each module's buffers, and of its weights whose ids are not ``held``."""
        if not self._has_collected:  # Garbage would take names, and not the same in each run.
            self._has_collected = True
            gc.collect()
        modules = list(self._all.values())
        children = {id(child) for module in modules for child in module.children()}
        for module in modules:
            if id(module) not in children:
                self._meet(module)
        found: dict[str, Tensor] = {}
        for module in modules:
            weights = [p for p in module.parameters(recurse=False) if id(p) not in held]
            # Together, because a running mean by itself can be all rounding.
            for kind, tensors in (("buffers", module.buffers(recurse=False)), ("weights", weights)):
                for index, tensor in enumerate(filter(_has_values, tensors)):
                    part = kind if tensor.is_floating_point() else "counters"
                    name = f"{part} of {self._names.get(module, type(module).__name__)}"
                    # A mask's -inf would hide all else.
                    values = on_host(tensor).nan_to_num_(float("nan"), 0, 0)
                    found[name] = found.get(name, 0) + sketch(values).roll(index)
        return {name: values.tolist() for name, values in found.items()}

    def take_pass(self) -> list[str]:
        """The dtypes that the last backward pass went through."""
        dtypes, self._pass = sorted(self._pass), set()
        return dtypes

    def take(self) -> dict[str, Any]:
        """What was seen since the last call."""
        taken = {**self._seen, "inputs": self._inputs}
        self._seen, self._inputs = {"trained": {}, "evaluated": {}}, None
        return taken

    def enter_autocast(self, enter: Callable[..., Any], block: torch.autocast) -> Any:
        entered = enter(block)
        self._cast_devices.add(block.device)
        if dtype := _autocast_dtype(block.device):
            self._autocasts += 1
            self._autocast_dtype = dtype
        return entered

    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        operations.keep_lines()
        self._calls[module] = self._autocasts
        if module not in self._names and next(module.parameters(), None) is not None:
            self._meet(module)
            if not self._was_called:
                self._was_called = True
                self._on_first_call()
        if self._inputs is None and (first := next(_tensors(args), None)) is not None:
            with contextlib.suppress(RuntimeError):  # Under vmap or on `meta` there is no value.
                self._inputs = float(first.detach().abs().sum(dtype=torch.float32))

    def _meet(self, model: nn.Module) -> None:
        wrappers = []
        while type(model).__name__.endswith("DataParallel") and hasattr(model, "module"):
            wrappers.append(model)
            model = model.get_submodule("module")
        kind = type(model).__name__
        if model not in self._names:
            self._models[kind] += 1
        prefix = kind if self._models[kind] == 1 else f"{kind}#{self._models[kind]}"
        self._names.update(dict.fromkeys(wrappers, prefix))
        for name, module in model.named_modules(prefix=prefix):
            if module not in self._names:
                self._names[module] = name
                for own, parameter in module.named_parameters(name, recurse=False):
                    self._parameter_names.setdefault(id(parameter), own)

    def _after(self, module: nn.Module, args: object, output: object) -> None:
        # Only matrix products have one right dtype. O2 and autocast differ on norms and lookups.
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) or module not in self._names:
            return
        weight = next((p for p in module.parameters(recurse=False) if p.ndim > 1), None)
        result = next((each for each in _tensors(output) if each.is_floating_point()), None)
        if weight is None or result is None:
            return
        name, line = self._names[module], calling_line()
        dtype = str(self._dtype(module, weight, result)).removeprefix("torch.")

        def note(kind: str) -> None:
            self._seen[kind].setdefault(name, {}).setdefault(dtype, line)
            if kind == "trained":
                self._pass.add(dtype)

        if result.grad_fn is not None:
            result.grad_fn.register_prehook(lambda _: note("trained"))
        else:
            note("evaluated")

    def _dtype(self, module: nn.Module, weight: Tensor, result: Tensor) -> torch.dtype:
        device = "cuda" if is_emulated() else weight.device.type
        self.was_passed_over |= bool(self._cast_devices) and device not in self._cast_devices
        if dtype := _autocast_dtype(device):
            return dtype
        if weight.dtype in LOW_PRECISION:
            return weight.dtype
        # A forward method may enter autocast itself, and widen what it returns.
        return self._autocast_dtype if self._autocasts > self._calls[module] else result.dtype


def is_emulated() -> bool:
    """Whether the script has used the GPU that ``--cpu`` stands in for."""
    return bool(cpu.install.cache_info().currsize) and gpu.is_used()


def _autocast_dtype(device: str) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _has_values(tensor: Tensor) -> bool:
    return not (nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_quantized)
