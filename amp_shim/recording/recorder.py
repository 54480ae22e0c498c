"""Measures each backward pass and optimizer step, and writes one line of JSON for each step."""

import json
import os
import resource
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from amp_shim.recording.modules import ModuleWatch, calling_line

VERSION = 1
_SCALE = "amp_shim.loss_scale"
# How many operations may lie between scaling a loss and its backward pass.
_SEARCH_DEPTH = 4


class Recorder:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self.modules = ModuleWatch(self._begin, settings["noise"])
        self._passes: list[dict[str, Any]] = []
        self._steps = 0
        self._in_backward = self._in_update = False
        self._clock = time.perf_counter()

    def mark_scaled(self, loss: Tensor, scale: float) -> None:
        """Note, in the graph, that a backward pass through ``loss`` is scaled."""
        node: Any = loss.grad_fn
        if node is not None:
            node.metadata[_SCALE] = scale

    def backward(self, backward: Callable[..., None], tensors: Any, *args: Any, **kw: Any) -> None:
        if self._in_backward:  # Activation checkpointing runs one pass inside another.
            backward(tensors, *args, **kw)
            return
        losses = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        scale = _scale_of(losses[0])
        total = sum(float(loss.detach().float().sum()) for loss in losses)
        self._in_backward = True
        try:
            backward(tensors, *args, **kw)
        finally:
            self._in_backward = False
        self._passes.append({"loss": total / (scale or 1), "scale": scale, "line": calling_line()})
        if len(self._passes) >= self._settings["passes"]:
            self._write("stall", passes=self._passes)
            self._stop()

    def attempt(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run something that either steps an optimizer or skips the step."""
        steps = self._steps
        result = step(*args, **kwargs)
        if self._steps == steps and not self._in_update:
            self._write_step(time.perf_counter() - self._clock, None)
        return result

    def update(self, step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kw: Any) -> Any:
        """Run an optimizer's own ``step``."""
        if self._in_update:  # A subclass or a wrapper steps the optimizer inside it.
            return step(optimizer, *args, **kw)
        seconds = time.perf_counter() - self._clock
        if self._steps in self._settings["skips"]:
            return self._write_step(seconds, None)
        params = [param for group in optimizer.param_groups for param in group["params"]]
        # On the host, so that recording does not fill the accelerator.
        weights = [_on_host(param) for param in params]
        gradients = _gradient_norms(params, getattr(optimizer, "grad_scale", None))
        # GradScaler leaves it to a fused optimizer to unscale and to skip.
        skipped = bool(getattr(optimizer, "found_inf", False))
        self._in_update, self._clock = True, time.perf_counter()
        try:
            result = step(optimizer, *args, **kw)
        finally:
            self._in_update = False
        seconds += time.perf_counter() - self._clock
        if any(map(callable, [*args, *kw.values()])):  # The closure has made the gradients.
            gradients = _gradient_norms(params, None)
        update = {
            "names": [self.modules.parameter_name(param) for param in params],
            "weights": [_norm(weight) for weight in weights],
            "gradients": gradients,
            **_change_norms(params, weights),
        }
        del weights
        self._write_step(seconds, None if skipped else update)
        return result

    def _begin(self) -> None:
        self._write("model")
        self._clock = time.perf_counter()

    def _write_step(self, seconds: float, update: dict[str, Any] | None) -> None:
        self._write(
            "step",
            passes=self._passes,
            update=update,
            line=calling_line(),
            seconds=seconds,
            memory=_peak_memory(),
            **self.modules.take(),
        )
        self._passes = []
        self._steps += 1
        if self._steps >= self._settings["steps"]:
            self._stop()
        self._clock = time.perf_counter()

    def _stop(self) -> None:
        """Wait to be killed. An exit would run the script's handlers, and upset the other ranks."""
        self._write("stop")
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        threading.Event().wait()

    def _write(self, event: str, **fields: Any) -> None:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        rank = torch.distributed.get_rank() if distributed else int(os.environ.get("RANK") or 0)
        record = {
            "version": VERSION,
            "event": event,
            "time": time.time(),
            "rank": rank,
            "apex": "apex" in sys.modules,
            **fields,
        }
        path = os.path.join(self._settings["folder"], f"{os.getpid()}.jsonl")
        with open(path, "a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")


def _scale_of(loss: Tensor) -> float | None:
    nodes: list[Any] = [loss.grad_fn]
    for _ in range(_SEARCH_DEPTH):
        present = [node for node in nodes if node is not None]
        for node in present:
            if _SCALE in node.metadata:
                return float(node.metadata[_SCALE])
        nodes = [earlier for node in present for earlier, _ in node.next_functions]
    return None


def _gradient_norms(params: list[Tensor], scale: Tensor | None) -> list[float]:
    divisor = 1 if scale is None else float(scale)
    return [0.0 if param.grad is None else _norm(param.grad) / divisor for param in params]


def _change_norms(params: list[Tensor], weights: list[Tensor]) -> dict[str, list[float]]:
    """Each parameter's change: as it is, and with each element times its gradient."""
    plain, weighted = [], []
    for param, old in zip(params, weights, strict=True):
        change = _on_host(param).sub_(old)
        plain.append(_norm(change))
        weighted.append(0.0 if param.grad is None else _norm(change * _on_host(param.grad)))
    return {"changes": plain, "weighted_changes": weighted}


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.promote_types(tensor.dtype, torch.float32), copy=True)


def _norm(tensor: Tensor) -> float:
    values = tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach()
    dtype = torch.promote_types(values.dtype, torch.float32)
    return float(torch.linalg.vector_norm(values.to(dtype)))


def _peak_memory() -> int:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
