"""apex's loss scaler, on top of ``torch.amp.GradScaler``."""

import functools
import math
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from amp_shim._policy import LossScale
from amp_shim._scaling import gradients

P = ParamSpec("P")
R = TypeVar("R")

INITIAL_SCALE = 2.0**16
GROWTH_INTERVAL = 2000
# Below 1, where apex also goes. Without a floor the scale reaches 0, and unscaling then turns
# healthy gradients into NaN that no check catches.
FLOOR = 2.0**-24

_lock = threading.RLock()


def exclusively(function: Callable[P, R]) -> Callable[P, R]:
    """Let no other thread move a scale meanwhile. Threads with their own models share scalers."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        with _lock:
            return function(*args, **kwargs)

    return wrapper


class LossScaler:
    """One loss scale. It lives on the device, so that a backward pass never waits for the host.

    GradScaler unscales and updates once a step, and apex once a backward pass, so each call of
    ``unscale`` takes GradScaler through a whole iteration. The attributes with an underscore
    and ``loss_scale()`` are apex's, and scripts use them. Reading one syncs with the device.
    """

    # Assigning any other of apex's attributes must fail, because it would have no effect.
    __slots__ = (
        "_assigned",
        "_device",
        "_grad_scaler",
        "_max_loss_scale",
        "_min_loss_scale",
        "_moved",
        "_one",
        "_passes",
        "_scale",
        "_scratch",
        "dynamic",
        "loss_id",
    )
    _assigned: float
    _moved: bool
    _one: Tensor
    _passes: int
    _scale: Tensor
    _scratch: torch.amp.GradScaler

    def __init__(
        self, loss_id: int, loss_scale: LossScale, minimum: float | None, maximum: float
    ) -> None:
        if not (maximum > 0 and (minimum or 0) >= 0):
            raise ValueError(
                f"min_loss_scale and max_loss_scale must be positive, not {minimum} and {maximum}."
            )
        self.loss_id = loss_id
        self.dynamic = loss_scale == "dynamic"
        self._min_loss_scale = minimum
        self._max_loss_scale = maximum
        self._device = torch.device("cpu")
        self._grad_scaler = torch.amp.GradScaler("cpu", growth_interval=GROWTH_INTERVAL)
        self._restart(min(INITIAL_SCALE, maximum) if loss_scale == "dynamic" else loss_scale, 0)

    def loss_scale(self) -> float:
        return self._loss_scale

    @property
    def _loss_scale(self) -> float:
        return self._scale.item() if self._moved else self._assigned

    @_loss_scale.setter
    def _loss_scale(self, value: float) -> None:
        self._restart(value, self._unskipped)

    @property
    def _unskipped(self) -> int:
        if self._moved:
            return int(self._grad_scaler.state_dict()["_growth_tracker"])
        return self._passes

    @_unskipped.setter
    def _unskipped(self, value: int) -> None:
        self._restart(self._loss_scale, value)

    @property
    def _scale_seq_len(self) -> int:
        return self._grad_scaler.get_growth_interval()

    @_scale_seq_len.setter
    def _scale_seq_len(self, value: int) -> None:
        self._grad_scaler.set_growth_interval(value)
        self._restart(self._loss_scale, self._unskipped)

    def scale(self, device: torch.device | None = None) -> Tensor:
        """The scale as a scalar, moved to ``device``'s type for good if one is given.

        It is never changed in place: a new scale is a new tensor.
        """
        if device is not None and device.type != self._device.type:
            self._device = device
            self._restart(self._loss_scale, self._unskipped)
        return self._scale

    @exclusively
    def unscale(self, params: list[Tensor], *, update: bool) -> Tensor:
        """Divide the gradients by the scale, and return whether any is non-finite."""
        plain, refused = [], []
        for param in params:
            if (grad := param.grad) is None:
                continue
            if grad.dtype in (torch.float32, torch.float64):
                plain.append(param)
            else:
                refused.append(grad)
        if plain and not refused:
            return self._iterate(plain, update)
        # GradScaler takes neither half-precision nor complex gradients, nor an empty list.
        gradients.multiply(refused, self._scale.reciprocal())
        peak = gradients.largest(refused, self._device)
        return self._iterate([*plain, _with_gradient(peak)], update)

    def update(self, overflow: Tensor) -> None:
        """Move the scale as if a backward pass had just had this outcome."""
        outcome = torch.where(overflow.to(self._device), math.inf, 0.0).float()
        self._iterate([_with_gradient(outcome)], update=True)

    def _iterate(self, params: list[Tensor], update: bool) -> Tensor:
        """GradScaler shows an overflow without a host sync in one way only: it lowers its scale.

        So a pass that must leave the scale and its count alone goes through a second GradScaler.
        """
        moves = update and self.dynamic
        grad_scaler = self._grad_scaler if moves else self._scratch
        grad_scaler.update(self._scale)
        optimizer = SimpleNamespace(param_groups=[{"params": params}])
        grad_scaler.unscale_(cast(torch.optim.Optimizer, optimizer))
        grad_scaler.update()
        proposed = grad_scaler.scale(self._one)
        overflow = proposed < self._scale
        if moves:
            self._scale, self._moved = self._bounded(proposed, overflow), True
        elif update:
            self._passes += 1
        return overflow

    def _bounded(self, proposed: Tensor, overflow: Tensor) -> Tensor:
        low, high = self._min_loss_scale or FLOOR, self._max_loss_scale
        if low <= self._assigned <= high:
            return proposed.clamp_(low, high)
        # As in apex, a bound stops a move towards it, but does not pull in an assigned scale.
        raised = proposed.clamp(max=high).where(proposed > self._scale, proposed)
        return proposed.clamp(min=low).where(overflow, raised)

    @exclusively
    def _restart(self, scale: float, unskipped: int) -> None:
        if not 0 <= scale < math.inf:
            raise ValueError(f"A loss scale must be a positive number, not {scale!r}.")
        # The checkpoint of a run that diverged can hold a scale of 0.
        scale = max(float(scale), min(self._min_loss_scale or FLOOR, FLOOR))
        interval = self._scale_seq_len
        grad_scaler = torch.amp.GradScaler(self._device.type)
        grad_scaler.load_state_dict(
            {
                **grad_scaler.state_dict(),
                "scale": scale,
                "growth_interval": interval,
                # GradScaler grows the scale only when the count equals the interval.
                "_growth_tracker": min(int(unskipped), interval - 1),
            }
        )
        self._grad_scaler = grad_scaler
        # The host's copies hold until GradScaler first moves; for a static scale, for ever.
        self._assigned, self._passes, self._moved = scale, int(unskipped), False
        self._one = torch.ones((), dtype=torch.float32, device=self._device)
        self._scale = grad_scaler.scale(self._one)
        self._scratch = torch.amp.GradScaler(self._device.type)
        self._scratch.scale(self._one)  # A GradScaler makes its tensors on first use.


def _with_gradient(value: Tensor) -> Tensor:
    """A stand-in parameter, which shows GradScaler ``value`` as its gradient."""
    param = torch.empty_like(value)
    param.grad = value
    return param
