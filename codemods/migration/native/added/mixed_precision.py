"""Mixed precision for training loops that do not keep to GradScaler's order of calls.

    mixed_precision.setup()
    with mixed_precision.autocast():
        loss = model(batch)
    mixed_precision.backward(loss, optimizer)
    optimizer.step()

Gradients are unscaled after every backward pass, so any code may read, clip or add to them. After
an overflow, the optimizer's next step does nothing. amp-migrate added this file; it is yours.
"""

import functools
from typing import Any

import torch


class MixedPrecision:
    def __init__(self) -> None:
        self.setup(enabled=False)

    def setup(
        self,
        enabled: object = True,
        loss_scale: Any = None,
        init_scale: float = 2.0**16,
        min_loss_scale: Any = None,
        max_loss_scale: float = 2.0**24,
        num_losses: int = 1,
        device_type: str = "cuda",
    ) -> None:
        """Start anew, with one scale for each loss. A number as ``loss_scale`` fixes them."""
        self.enabled, self.device_type = bool(enabled), device_type
        self.low, self.high = min_loss_scale or 0.0, max_loss_scale
        if enabled and loss_scale is not None and loss_scale != "dynamic":
            self.low = self.high = float(loss_scale)
        scale = self._bounded(init_scale)
        self.scalers = [
            torch.amp.GradScaler(device_type, init_scale=scale, enabled=self.enabled)
            for _ in range(num_losses)
        ]

    def autocast(self, **options: Any) -> Any:
        return torch.autocast(self.device_type, torch.float16, self.enabled, **options)

    def backward(
        self, loss: torch.Tensor, optimizers: Any, loss_id: int = 0, **options: Any
    ) -> torch.Tensor:
        """``loss.backward(**options)`` for an optimizer or a list. Returns the scaled loss."""
        if not self.enabled:
            loss.backward(**options)
            return loss
        torch.clear_autocast_cache()  # A block around the whole loop would keep stale weights.
        optimizers = optimizers if isinstance(optimizers, (list, tuple)) else [optimizers]
        held: Any = _Parameters(optimizers)
        scaler, scale = self.scalers[loss_id], self.get_scale(loss_id)
        # An overflow that is still in the gradients has lowered the scale already.
        is_spoiled = any(map(_skips_next_step, optimizers)) and not held.are_finite()
        for p in held.with_gradients():
            p.grad.mul_(scale)
        scaled = scaler.scale(loss.float())
        try:
            scaled.backward(**options)
        finally:
            if held.with_gradients():
                for p in held.with_gradients():
                    if p.grad.is_sparse:  # Two of these may share their values.
                        p.grad = p.grad.clone()
                scaler.unscale_(held)
                scaler.update()
            new_scale = scaler.get_scale()
            if new_scale < scale:
                for optimizer in optimizers:
                    _skip_next_step(optimizer)
            if new_scale != scale:
                scaler.update(scale if is_spoiled else self._bounded(new_scale))
        return scaled

    def get_scale(self, loss_id: int = 0) -> float:
        return float(self.scalers[loss_id].get_scale())

    def state_dict(self) -> Any:
        """In the format of apex, so that its checkpoints load too."""
        return {
            f"loss_scaler{index}": {
                "loss_scale": scaler.get_scale(),
                "unskipped": scaler.state_dict().get("_growth_tracker", 0),
            }
            for index, scaler in enumerate(self.scalers)
        }

    def load_state_dict(self, state: Any) -> None:
        for scaler, saved in zip(self.scalers, state.values()):  # noqa: B905
            new = {"scale": float(saved["loss_scale"]), "_growth_tracker": saved["unskipped"]}
            scaler.load_state_dict({**scaler.state_dict(), **new})

    def _bounded(self, scale: float) -> float:
        return float(min(max(scale, self.low), self.high))


class _Parameters:
    """Those of some optimizers, each once, in the shape that ``unscale_`` reads."""

    def __init__(self, optimizers: Any) -> None:
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        self.params = list({id(p): p for group in groups for p in group["params"]}.values())
        self.param_groups = [{"params": self.params}]

    def with_gradients(self) -> Any:
        return [p for p in self.params if p.grad is not None]

    def are_finite(self) -> bool:
        return all(p.grad.sum().isfinite() for p in self.with_gradients())


def _skips_next_step(optimizer: Any) -> bool:
    return hasattr(optimizer.step, "is_skipped")


def _skip_next_step(optimizer: Any) -> None:
    if _skips_next_step(optimizer):
        return
    step = optimizer.step

    @functools.wraps(step)
    def skip(*args: Any, **kwargs: Any) -> None:
        optimizer.step = step

    vars(skip)["is_skipped"] = True
    optimizer.step = skip


mixed_precision = MixedPrecision()
