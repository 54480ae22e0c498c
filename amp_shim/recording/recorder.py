"""Follows backward passes and optimizer steps, and writes one line of JSON for each step."""

import contextlib
import json
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from amp_shim.recording import lines, operations
from amp_shim.recording.meter import Meter
from amp_shim.recording.modules import ModuleWatch, is_emulated
from amp_shim.recording.overflow import Overflows, parameters_of
from amp_shim.recording.updates import Updates


class Recorder:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        #: What each record says about the process.
        self.facts: set[str] = set()
        self.modules = ModuleWatch(self._begin)
        self.overflows = Overflows(settings["overflow"])
        self.updates = Updates(settings["pin"], settings["seed"], self.modules.parameter_name)
        self._meter = Meter()
        self._passes: list[dict[str, Any]] = []
        self._clips: set[tuple[str, float]] = set()
        self._sites: dict[int, int] = {}
        self._steps = 0
        self._in_backward = self._in_update = False

    def backward(self, backward: Callable[..., None], tensors: Any, *args: Any, **kw: Any) -> None:
        if self._in_backward:  # Activation checkpointing runs one pass inside another.
            backward(tensors, *args, **kw)
            return
        losses = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        with contextlib.ExitStack() as watches:
            with self._meter.paused():
                scale = operations.scale_of(losses[0])
                total = sum(float(loss.detach().float().sum()) for loss in losses)
                site = self._sites.setdefault(lines.call_site(), len(self._sites))
                weights = self.modules.parameters()
                overflow = watches.enter_context(self.overflows.backward(site, scale, weights))
                seen = watches.enter_context(operations.watching(losses))
            if overflow["forced"] and scale and scale.is_dynamic:
                self.facts.add("forced")
                self._write("overflow")  # The script may not live to its next step.
            self._in_backward = True
            watches.callback(setattr, self, "_in_backward", False)
            backward(tensors, *args, **kw)
        self._passes.append(
            {
                "loss": total / (scale.value if scale and scale.value else 1),
                "scale": scale and scale.value,
                "is_dynamic": bool(scale and scale.is_dynamic),
                "line": lines.calling_line(),
                "site": site,
                "dtypes": self.modules.take_pass() or [dtype for dtype, _ in seen["product"]],
                "operations": seen,
                **overflow,
            }
        )
        if len(self._passes) >= self._settings["passes"]:
            self._write("stall", passes=self._passes)
            self._stop()

    def clip(self, kind: str, clip: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
        result = clip(*args, **kw)
        limit = float(args[1] if len(args) > 1 else kw.get("max_norm", kw.get("clip_value", 0)))
        if math.isfinite(limit):  # With no limit, it only measures.
            self._clips.add((kind, limit))
        return result

    def attempt(self, optimizer: object, step: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        """Run something that either steps the optimizer or skips the step."""
        steps = self._steps
        result = step(*args, **kw)
        if self._steps == steps and not self._in_update:
            self._write_step(optimizer, None)
        return result

    def update(self, step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kw: Any) -> Any:
        """Run an optimizer's own ``step``."""
        if self._in_update:  # A subclass or a wrapper steps the optimizer inside it.
            return step(optimizer, *args, **kw)
        has_closure = any(map(callable, [*args, *kw.values()]))
        if self.overflows.must_drop(optimizer):
            return self._write_step(optimizer, None)
        # GradScaler leaves it to a fused optimizer to skip. A hook can skip by dropping gradients.
        is_skipped = bool(getattr(optimizer, "found_inf", False)) or not (
            has_closure or any(param.grad is not None for param in parameters_of(optimizer))
        )
        with self._meter.holding_copies():
            with self._meter.paused():
                end = None if is_skipped else self.updates.begin(optimizer)
            self._in_update = True
            try:
                result = step(optimizer, *args, **kw)
            finally:
                self._in_update = False
            with self._meter.paused():
                update = end and end(has_closure)
        self._write_step(optimizer, update, has_closure)
        return result

    def _begin(self) -> None:
        self._write("model")
        self._meter.restart()

    def _write_step(
        self, optimizer: object, update: dict[str, Any] | None, has_closure: bool = False
    ) -> None:
        self.overflows.stepped(optimizer, can_skip=bool(update) and not has_closure)
        with self._meter.holding_copies():
            costs = self._meter.take()
            held = {*map(id, self.overflows.parameters()), *self.overflows.with_masters}
            self._write(
                "step",
                passes=self._passes,
                update=update,
                clips=list(self._clips),
                line=lines.calling_line(),
                state=self.modules.state(held),
                **self.modules.take(),
                **costs,
            )
        self._passes, self._clips = [], set()
        self._steps += 1
        if self._steps >= self._settings["steps"]:
            self._stop()
        self._meter.restart()

    def _stop(self) -> None:
        """Wait to be killed. An exit would run the script's handlers, and upset the other ranks."""
        self._write("stop")
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        threading.Event().wait()

    def _write(self, event: str, **fields: Any) -> None:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        rank = torch.distributed.get_rank() if distributed else int(os.environ.get("RANK") or 0)
        now = {
            "apex": "apex" in sys.modules,
            "emulated": is_emulated(),
            "other device": self.modules.was_passed_over,
        }
        facts = [*self.facts, *filter(now.get, now)]
        record = {"event": event, "time": time.time(), "rank": rank, "facts": facts, **fields}
        path = os.path.join(self._settings["folder"], f"{os.getpid()}.jsonl")
        with open(path, "a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
