"""Loss scalers for loops that unscale and skip steps themselves."""

from collections.abc import Iterable

from torch import Tensor, nn

from amp_shim._scaling import gradients
from amp_shim.fp16_utils.fp16util import to_python_float

__all__ = ["DynamicLossScaler", "LossScaler", "to_python_float"]


class _Scaler:
    cur_scale: float

    @property
    def loss_scale(self) -> float:
        return self.cur_scale

    def scale_gradient(
        self, module: nn.Module, grad_in: Iterable[Tensor], grad_out: Iterable[Tensor]
    ) -> tuple[Tensor, ...]:
        """A module backward hook that scales the gradients passing through."""
        return tuple(grad * self.cur_scale for grad in grad_in)

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        (loss * self.cur_scale).backward(retain_graph=retain_graph)


class LossScaler(_Scaler):
    """A fixed scale. It never reports an overflow."""

    def __init__(self, scale: float = 1) -> None:
        self.cur_scale = scale

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        return False

    def update_scale(self, overflow: bool) -> None:
        pass


class DynamicLossScaler(_Scaler):
    """A scale that shrinks at each overflow, to 1 at least, and grows after a clean window."""

    def __init__(
        self, init_scale: float = 2**32, scale_factor: float = 2.0, scale_window: int = 1000
    ) -> None:
        self.cur_scale = init_scale
        self.scale_factor = scale_factor
        self.scale_window = scale_window
        self.cur_iter = 0
        self.last_overflow_iter = -1

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        """Whether any gradient holds inf or NaN, at the cost of one host sync."""
        grads = [param.grad for param in params if param.grad is not None]
        return bool(grads) and not gradients.largest(grads, grads[0].device).isfinite()

    def update_scale(self, overflow: bool) -> None:
        if overflow:
            self.last_overflow_iter = self.cur_iter
            self.cur_scale = max(1, self.cur_scale / self.scale_factor)
        elif (self.cur_iter - self.last_overflow_iter) % self.scale_window == 0:
            self.cur_scale *= self.scale_factor
        self.cur_iter += 1
