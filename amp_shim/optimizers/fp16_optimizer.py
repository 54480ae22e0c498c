"""``apex.optimizers.FP16_Optimizer``, which the BERT recipes of 2019 put around ``FusedAdam``."""

import itertools
from typing import Any, ClassVar

import torch
from torch import Tensor

from amp_shim._scaling import gradients
from amp_shim.fp16_utils._wrapper import OptimizerWrapper
from amp_shim.optimizers.fused_adam import FusedAdam

__all__ = ["FP16_Optimizer"]

_SCALE = ("dynamic_loss_scale", "cur_scale", "cur_iter")
_DYNAMIC_SCALE = ("last_overflow_iter", "scale_factor", "scale_window")


class FP16_Optimizer(OptimizerWrapper):
    """Float32 master weights and loss scaling for a ``FusedAdam`` over a model halved by hand.

    Call ``optimizer.backward(loss)`` in place of ``loss.backward()``. Unlike the class of this name
    in ``fp16_utils``, it unscales in ``step``, skips an overflow under a static scale too, and
    doubles a dynamic scale after 1000 clean steps.

    Each group has one flat master, as in apex, because checkpoints and subclasses rely on that.
    """

    # The attribute that holds the masters, and their key in a checkpoint.
    _MASTERS: ClassVar[str] = "fp32_groups_flat"

    def __init__(
        self,
        init_optimizer: FusedAdam,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: None = None,
        verbose: bool = True,
    ) -> None:
        if not isinstance(init_optimizer, FusedAdam):
            raise TypeError(
                f"This FP16_Optimizer takes a FusedAdam, not {type(init_optimizer).__name__}. "
                "The one in fp16_utils takes any optimizer."
            )
        if dynamic_loss_scale and dynamic_loss_args is not None:
            raise NotImplementedError("dynamic_loss_args is not supported, and was not in apex.")
        if not dynamic_loss_scale and not static_loss_scale > 0:
            raise ValueError(f"static_loss_scale must be positive, not {static_loss_scale!r}.")
        init_optimizer.use_early_rule()
        self.optimizer = init_optimizer
        self.verbose = verbose
        self.dynamic_loss_scale = bool(dynamic_loss_scale)
        self.cur_scale = 2.0**16 if dynamic_loss_scale else static_loss_scale
        self.cur_iter = 0
        self.last_overflow_iter = -1
        self.scale_factor = 2
        self.scale_window = 1000

        self.fp16_groups: list[list[Tensor]] = [group["params"] for group in self.param_groups]
        for group, weights in zip(self.param_groups, self.fp16_groups, strict=True):
            group["params"] = self._packed(weights)
            for master in group["params"]:
                master.requires_grad_()

    def _packed(self, tensors: list[Tensor]) -> list[Tensor]:
        """Float32 copies of a group's weights or gradients, laid out as its masters are."""
        pieces = [tensor.detach().reshape(-1) for tensor in tensors]
        return [torch.cat(pieces).float() if pieces else torch.zeros(0)]

    def _unpacked(self, masters: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
        return list(masters[0].split([weight.numel() for weight in weights])) if weights else []

    @property
    def fp32_groups_flat(self) -> list[Tensor]:
        return [master for group in self.param_groups for master in group["params"]]

    @property
    def loss_scale(self) -> float:
        return self.cur_scale

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self.cur_scale = value

    def zero_grad(self, set_grads_to_None: bool = True) -> None:
        for weight in itertools.chain(*self.fp16_groups):
            if weight.grad is not None:
                weight.grad = None if set_grads_to_None else weight.grad.detach().zero_()

    def backward(self, loss: Tensor) -> None:
        """Scale ``loss`` and backpropagate. Gradients accumulate over calls, and stay scaled."""
        (loss.float() * self.cur_scale).backward()

    def step(self, closure: None = None) -> None:
        """Update the masters and copy them to the model, unless the gradients overflowed."""
        if closure is not None:
            raise RuntimeError("This FP16_Optimizer takes no closure. Call it before step().")
        weights = list(itertools.chain(*self.fp16_groups))
        grads = gradients.of(weights)
        if len(grads) < len(weights):
            raise RuntimeError(
                f"{len(weights) - len(grads)} parameters have no gradient, and this FP16_Optimizer "
                "needs one for each. Leave frozen and unused parameters out of the optimizer."
            )
        overflow = not gradients.largest(grads, weights[0].device).isfinite()
        if not overflow:
            self._update()
        self._update_scale(overflow)

    @torch.no_grad()
    def _update(self) -> None:
        by_group = (group["params"] for group in self.param_groups)
        groups = list(zip(by_group, self.fp16_groups, strict=True))
        for masters, weights in groups:
            for master, grad in zip(masters, self._packed(gradients.of(weights)), strict=True):
                master.grad = grad.div_(self.cur_scale)
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=True)
        for masters, weights in groups:
            for weight, values in zip(weights, self._unpacked(masters, weights), strict=True):
                weight.data.copy_(values.view(weight.shape))

    def _update_scale(self, overflow: bool) -> None:
        if overflow and self.verbose:
            print(f"Gradient overflow.  Skipping step {self.cur_iter}, loss scale {self.cur_scale}")
        if self.dynamic_loss_scale:
            if overflow:
                self.cur_scale = max(self.cur_scale / self.scale_factor, 1)
                self.last_overflow_iter = self.cur_iter
            elif (self.cur_iter - self.last_overflow_iter) % self.scale_window == 0:
                self.cur_scale *= self.scale_factor
        self.cur_iter += 1

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state, the master weights and the scale, in apex's layout."""
        names = (*_SCALE, *(_DYNAMIC_SCALE if self.dynamic_loss_scale else ()), self._MASTERS)
        saved = {name: getattr(self, name) for name in names}
        return {**saved, "optimizer_state_dict": self.optimizer.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from our checkpoint or apex's. The model's own state is loaded separately."""
        saved, masters = _tensors(state_dict[self._MASTERS]), _tensors(getattr(self, self._MASTERS))
        if [tensor.shape for tensor in saved] != [master.shape for master in masters]:
            raise ValueError("The checkpoint's master weights do not match this optimizer's.")
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        for name in (*_SCALE, *(_DYNAMIC_SCALE if state_dict["dynamic_loss_scale"] else ())):
            setattr(self, name, state_dict[name])
        for master, tensor in zip(masters, saved, strict=True):
            master.detach().copy_(tensor.detach())


def _tensors(groups: list[Tensor | list[Tensor]]) -> list[Tensor]:
    return [t for group in groups for t in ([group] if isinstance(group, Tensor) else group)]
