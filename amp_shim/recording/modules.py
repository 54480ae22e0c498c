"""Watches the models: the modules' names, the dtype that each ran in, and the calling line."""

import collections
import contextlib
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

_HALF = (torch.float16, torch.bfloat16)
_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    contextlib.__file__,
)


class ModuleWatch:
    """With ``noise``, each weight is also moved once by about that share of its size."""

    def __init__(self, on_first_call: Callable[[], None], noise: float) -> None:
        self._on_first_call = on_first_call
        self._noise = noise
        self._generator = torch.Generator().manual_seed(0)
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._models: collections.Counter[str] = collections.Counter()
        self._parameter_names: dict[int, str] = {}
        self._seen: dict[str, dict[str, dict[str, str]]] = {"trained": {}, "evaluated": {}}
        self._inputs: float | None = None
        self._autocasts = 0
        self._autocast_dtype = torch.float16
        # For each module, how many autocast blocks had been entered when it was last called.
        self._calls: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        torch_module.register_module_forward_pre_hook(self._before)
        torch_module.register_module_forward_hook(self._after)

    def parameter_name(self, parameter: Tensor) -> str | None:
        return self._parameter_names.get(id(parameter))

    def take(self) -> dict[str, Any]:
        """What was seen since the last call."""
        taken = {**self._seen, "inputs": self._inputs}
        self._seen, self._inputs = {"trained": {}, "evaluated": {}}, None
        return taken

    def enter_autocast(self, enter: Callable[..., Any], block: torch.autocast) -> Any:
        entered = enter(block)
        if dtype := _autocast_dtype(block.device):
            self._autocasts += 1
            self._autocast_dtype = dtype
        return entered

    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self._calls[module] = self._autocasts
        if module not in self._names and next(module.parameters(), None) is not None:
            self._meet(module)
        if self._inputs is None and (first := next(_tensors(args), None)) is not None:
            with contextlib.suppress(RuntimeError):  # Under vmap or on `meta` there is no value.
                self._inputs = float(first.detach().abs().sum(dtype=torch.float32))

    def _meet(self, model: nn.Module) -> None:
        if not self._models:
            self._on_first_call()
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
                    self._perturb(parameter)

    def _perturb(self, parameter: Tensor) -> None:
        if self._noise and parameter.is_floating_point() and not nn.parameter.is_lazy(parameter):
            noise = torch.randn(parameter.shape, generator=self._generator, device="cpu")
            parameter.data.copy_(parameter.data * (1 + self._noise * noise.to(parameter.device)))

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

        if result.grad_fn is not None:
            result.grad_fn.register_prehook(lambda _: note("trained"))
        else:
            note("evaluated")

    def _dtype(self, module: nn.Module, weight: Tensor, result: Tensor) -> torch.dtype:
        if dtype := _autocast_dtype(weight.device.type):
            return dtype
        if weight.dtype in _HALF:
            return weight.dtype
        # A forward method may enter autocast itself, and widen what it returns.
        return self._autocast_dtype if self._autocasts > self._calls[module] else result.dtype


def _autocast_dtype(device: str) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def calling_line() -> str:
    """The script's innermost line on the stack that is not inside a module's forward pass."""
    found = ""
    for frame, line in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if file == torch_module.__file__:
            found = ""
        elif not found and not file.startswith(_LIBRARIES):
            found = f"{os.path.abspath(file)}:{line}"
    return found
