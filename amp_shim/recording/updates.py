"""Measures what an optimizer is given and what it does, and pins the weights afterwards."""

import weakref
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from amp_shim.recording.overflow import parameters_of
from amp_shim.recording.summaries import norm, on_host, sketch

Summary = dict[str, list[float]]

# These choose a kernel, and not what it computes.
_NOT_SETTINGS = ("params", "foreach", "fused", "capturable", "differentiable")
# A pinned weight is off its start by about this share, or by the second value if it starts at 0.
_JITTER, _JITTER_OF_ZEROS = 0.02, 1e-3


class Updates:
    def __init__(self, pin: bool, seed: int, name_of: Callable[[Tensor], str | None]) -> None:
        self._pin, self._name_of = pin, name_of
        self._generator = torch.Generator().manual_seed(seed)
        self._schedulers: weakref.WeakSet[LRScheduler] = weakref.WeakSet()
        # By id. Each entry holds its parameter, so that the id is not reused.
        self._starts: dict[int, tuple[Tensor, Tensor]] = {}
        self._left_as: dict[int, tuple[Tensor, Tensor]] = {}

    def add_scheduler(
        self, init: Callable[..., None], new: LRScheduler, /, *a: Any, **k: Any
    ) -> None:
        init(new, *a, **k)
        self._schedulers.add(new)

    def begin(self, optimizer: Optimizer) -> Callable[[bool], dict[str, Any]]:
        """Call the result after the step, and tell it whether a closure made the gradients."""
        params = parameters_of(optimizer)
        weights = [on_host(param) for param in params]
        settings = [self._settings(optimizer, group) for group in optimizer.param_groups]
        # GradScaler leaves it to a fused optimizer to unscale.
        gradients = _gradients(params, float(getattr(optimizer, "grad_scale", None) or 1))

        def end(had_closure: bool) -> dict[str, Any]:
            groups = zip(optimizer.param_groups, settings, strict=False)
            update = {
                "names": list(map(self._name_of, params)),
                "groups": [
                    # What the step itself writes to a group is its state.
                    (
                        len(group["params"]),
                        dict(old.items() & self._settings(optimizer, group).items()),
                    )
                    for group, old in groups
                ],
                "weights": list(map(norm, weights)),
                "edits": list(map(self._edit, params, weights)),
                **(_gradients(params, 1) if had_closure else gradients),
                **_changes(params, weights),
            }
            for param, weight in zip(params, weights, strict=True):
                if self._pin:
                    self._put_near_start(param, weight)
                self._left_as[id(param)] = param, sketch(on_host(param))
            weights.clear()
            return update

        return end

    def _edit(self, param: Tensor, weight: Tensor) -> float:
        """How far the script has moved a weight since the last step, as by clamping it."""
        known = self._left_as.get(id(param))
        return norm(sketch(weight) - known[1]) if known else 0.0

    def _put_near_start(self, param: Tensor, weight: Tensor) -> None:
        """This is inside ``step``, so whatever keeps master weights copies them to the model."""
        _, start = self._starts.setdefault(id(param), (param, weight))
        noise = torch.randn(start.shape, generator=self._generator, device="cpu")
        if param.requires_grad:
            jitter = _JITTER * start if start.any() else _JITTER_OF_ZEROS
            param.data.copy_(start + jitter * noise)

    def _settings(self, optimizer: Optimizer, group: dict[str, Any]) -> dict[str, object]:
        plain = {name: _plain(value) for name, value in group.items() if name not in _NOT_SETTINGS}
        # A class from elsewhere may rightly give way to torch's.
        if type(optimizer).__module__.startswith("torch.optim"):
            plain["optimizer"] = type(optimizer).__name__
        # A schedule that only changes the rate later shows its pace here.
        ours = (s for s in self._schedulers if s.optimizer.param_groups is optimizer.param_groups)
        plain["the scheduler's count"] = max((float(s.last_epoch) for s in ours), default=None)
        return {name: value for name, value in plain.items() if value is not None}


def _plain(value: object) -> object:
    if isinstance(value, bool | str):
        return value
    if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1):
        return float(value)
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else None


def _gradients(params: list[Tensor], scale: float) -> dict[str, Summary]:
    return {"gradients": _summary(_gradient(param).div_(scale) for param in params)}


def _changes(params: list[Tensor], weights: list[Tensor]) -> dict[str, Summary]:
    """Each parameter's change: as it is, and with each element times its gradient."""
    plain, weighted = _summary([]), _summary([])
    for param, old in zip(params, weights, strict=True):
        change = on_host(param).sub_(old)
        _add(plain, change)
        _add(weighted, change.mul_(_gradient(param)))
    return {"changes": plain, "weighted_changes": weighted}


def _gradient(param: Tensor) -> Tensor:
    return torch.zeros((), device="cpu") if param.grad is None else on_host(param.grad)


def _summary(tensors: Iterable[Tensor]) -> Summary:
    summary: Summary = {"norms": [], "sketch": []}
    for tensor in tensors:
        _add(summary, tensor)
    return summary


def _add(summary: Summary, tensor: Tensor) -> None:
    summary["norms"].append(norm(tensor))
    summary["sketch"] += sketch(tensor).tolist()
