"""``apex.fp16_utils.FP16_Optimizer``."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from amp_shim._scaling import gradients
from amp_shim._scaling.scaler import LossScaler
from amp_shim._state import _amp_state
from amp_shim.fp16_utils import _scaler_state
from amp_shim.fp16_utils._wrapper import OptimizerWrapper
from amp_shim.fp16_utils.fp16util import master_params_to_model_params, model_grads_to_master_grads

__all__ = ["FP16_Optimizer"]


class FP16_Optimizer(OptimizerWrapper):
    """Gives an optimizer float32 master weights and loss scaling, for a model halved by hand.

    Call ``optimizer.backward(loss)`` in place of ``loss.backward()``. By default the scale is a
    static 1, so nothing is scaled and no step is skipped. ``dynamic_loss_args`` takes
    ``init_scale``, ``scale_window``, ``min_loss_scale`` and ``max_loss_scale``.
    """

    def __init__(
        self,
        init_optimizer: torch.optim.Optimizer,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: dict[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        if dynamic_loss_scale or static_loss_scale == "dynamic":  # type: ignore[comparison-overlap]
            self.loss_scaler = _dynamic_scaler(**(dynamic_loss_args or {}))
        else:
            self.loss_scaler = LossScaler(0, float(static_loss_scale), None, _scaler_state.CEILING)
        self.optimizer = init_optimizer
        self.verbose = verbose
        self.overflow = False

        groups = [[p for p in group["params"] if p.requires_grad] for group in self.param_groups]
        _check_dtypes(_flatten(groups))
        self.fp16_groups = [[p for p in group if p.dtype == torch.float16] for group in groups]
        self.fp32_from_fp32_groups = [[p for p in g if p.dtype == torch.float32] for g in groups]
        self.fp32_from_fp16_groups = [
            self._swap_in_masters(group["params"], halves)
            for group, halves in zip(self.param_groups, self.fp16_groups, strict=True)
        ]
        self.all_fp16_params = _flatten(self.fp16_groups)
        self.all_fp32_from_fp16_params = _flatten(self.fp32_from_fp16_groups)
        self.all_fp32_from_fp32_params = _flatten(self.fp32_from_fp32_groups)
        if self.state:  # Loading casts the state to each parameter's dtype.
            self.optimizer.load_state_dict(self.optimizer.state_dict())

        # The factor that the model's gradients carry: float16 ones are never unscaled.
        self._fp16_grad_scale = self._fp32_grad_scale = self.loss_scale
        if verbose:
            count = len(self.all_fp16_params)
            print(f"FP16_Optimizer keeps float32 masters of {count} float16 parameters.")

    def _swap_in_masters(self, params: list[Tensor], halves: list[Tensor]) -> list[Tensor]:
        masters: dict[Tensor, Tensor] = {
            half: nn.Parameter(half.detach().float()) for half in halves
        }
        params[:] = [masters.get(param, param) for param in params]
        for half, master in masters.items():
            if half in self.state:
                self.state[master] = self.state.pop(half)
        return list(masters.values())

    def __getstate__(self) -> NoReturn:
        raise RuntimeError("An FP16_Optimizer cannot be pickled. Save its state_dict() instead.")

    @property
    def dynamic_loss_scale(self) -> bool:
        return self.loss_scaler.dynamic

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.loss_scale()

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self.loss_scaler._loss_scale = value

    def zero_grad(self, set_grads_to_None: bool = False) -> None:
        """Clear the gradients of both the model and the masters."""
        for param in (*self._masters(), *self.all_fp16_params):
            if set_grads_to_None:
                param.grad = None
            elif param.grad is not None:
                param.grad = param.grad.detach().zero_()

    def backward(
        self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False
    ) -> None:
        """Scale ``loss`` and backpropagate. Gradients accumulate over calls."""
        scale = self.loss_scale
        # What has accumulated must carry this pass's scale, or the sum could not be unscaled.
        _multiply_gradients(self.all_fp16_params, scale / self._fp16_grad_scale)
        _multiply_gradients(self.all_fp32_from_fp32_params, scale / self._fp32_grad_scale)
        self._fp16_grad_scale = self._fp32_grad_scale = scale
        (loss.float() * scale).backward(retain_graph=retain_graph)
        gradients.separate(self.all_fp16_params + self.all_fp32_from_fp32_params)
        if update_master_grads:
            self.update_master_grads()

    def update_master_grads(self) -> None:
        """Give the masters the model's gradients, unscaled; set ``overflow`` and move the scale."""
        model_grads_to_master_grads(self.all_fp16_params, self.all_fp32_from_fp16_params)
        masters = self.all_fp32_from_fp16_params + self.all_fp32_from_fp32_params
        if masters:
            self.loss_scaler.scale(masters[0].device)
        non_finite = self.loss_scaler.unscale(masters, update=True)
        self._fp32_grad_scale = 1.0
        self.overflow = self.dynamic_loss_scale and bool(non_finite)

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> Tensor | int:
        """Clip the masters' gradients and return their norm, or -1 after an overflow."""
        if self.overflow:
            return -1
        return nn.utils.clip_grad_norm_(self._masters(), max_norm, norm_type)

    def inspect_master_grad_data(self) -> list[list[Tensor | None]] | None:
        """The masters' gradients by group, or None after an overflow."""
        if self.overflow:
            return None
        return [[param.grad for param in group["params"]] for group in self.param_groups]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the masters and copy them to the model, unless the gradients overflowed."""
        if self.overflow:
            message = f"Gradient overflow.  Skipping step, reducing loss scale to {self.loss_scale}"
            _amp_state.say(message)
            return None
        if closure is None:
            result = self.optimizer.step()
        else:
            result = self.optimizer.step(lambda: self._evaluate(closure))
        self._master_params_to_model_params()
        return result

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        """Run a closure at the masters' present values, again and again until the scale fits."""
        self._master_params_to_model_params()
        while True:
            scale = self.loss_scale
            loss = closure()
            if not self.overflow:
                return loss
            if self.loss_scale >= scale:
                raise RuntimeError(
                    f"The closure's gradients are not finite even at a loss scale of {scale}, "
                    "so the loss itself is probably inf or NaN."
                )

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state, the master weights and the scale."""
        return {
            "loss_scaler": _scaler_state.save(self.loss_scaler),
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "overflow": self.overflow,
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_from_fp16": self.fp32_from_fp16_groups,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from our checkpoint or apex's. The model's own state is loaded separately."""
        saved = _flatten(state_dict["fp32_from_fp16"])
        masters = self.all_fp32_from_fp16_params
        if [tensor.shape for tensor in saved] != [master.shape for master in masters]:
            raise ValueError(
                f"The checkpoint's {len(saved)} master weights do not match this optimizer's "
                f"{len(masters)} float16 parameters in number or in shape."
            )
        scaler = _scaler_state.load(state_dict["loss_scaler"], state_dict["dynamic_loss_scale"])
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        self.loss_scaler, self.overflow = scaler, bool(state_dict["overflow"])
        for master, tensor in zip(masters, saved, strict=True):
            master.detach().copy_(tensor.detach())

    def _master_params_to_model_params(self) -> None:
        master_params_to_model_params(self.all_fp16_params, self.all_fp32_from_fp16_params)

    def _masters(self) -> list[Tensor]:
        return _flatten([group["params"] for group in self.param_groups])


def _dynamic_scaler(
    init_scale: float = 2.0**16,
    scale_factor: float = 2.0,
    scale_window: int = 2000,
    min_loss_scale: float | None = None,
    max_loss_scale: float = _scaler_state.CEILING,
) -> LossScaler:
    if scale_factor != 2:
        raise NotImplementedError(
            f"scale_factor={scale_factor} is not supported: the scale halves and doubles, as it "
            "did in apex whatever this was set to. Leave it out."
        )
    scaler = LossScaler(0, "dynamic", min_loss_scale, max_loss_scale)
    scaler._loss_scale = min(init_scale, max_loss_scale)
    scaler._scale_seq_len = scale_window
    return scaler


def _check_dtypes(params: list[Tensor]) -> None:
    for param in params:
        if param.dtype not in (torch.float16, torch.float32):
            raise TypeError(
                f"FP16_Optimizer takes float16 and float32 parameters, but got {param.dtype}."
            )


def _multiply_gradients(params: list[Tensor], factor: float) -> None:
    if factor != 1:
        for param in params:
            if param.grad is not None:
                param.grad.detach().mul_(factor)


def _flatten(groups: list[list[Tensor]]) -> list[Tensor]:
    return [tensor for group in groups for tensor in group]
