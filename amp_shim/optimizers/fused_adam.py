"""``apex.optimizers.FusedAdam``."""

import math
from typing import Any

import torch
from torch.optim.adam import adam
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from amp_shim.optimizers import _early_adam
from amp_shim.optimizers._base import FusedOptimizer, Group, Work, count_step, refuse_amsgrad
from amp_shim.optimizers._batch import Batch, batches, widen

__all__ = ["FusedAdam"]

_MOMENTS = ("exp_avg", "exp_avg_sq")


class FusedAdam(FusedOptimizer):
    """AdamW, or Adam with ``adam_w_mode=False``, on torch's fused kernel.

    Unlike ``torch.optim.AdamW``, weight decay defaults to 0, steps are counted by group, and the
    moments of half parameters are kept in float32.

    Until August 2019 apex's class had another update rule. Only that one took ``max_grad_norm``
    and ``eps_inside_sqrt``, so either of them selects it. See ``_early_adam``.
    """

    _options = ("adam_w_mode", "early_rule", "eps_inside_sqrt")
    early_rule = False
    eps_inside_sqrt = False

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        *,
        max_grad_norm: float | None = None,
        eps_inside_sqrt: bool | None = None,
    ) -> None:
        refuse_amsgrad("FusedAdam", amsgrad)
        if master_weights:
            raise NotImplementedError(
                "FusedAdam does not support master_weights=True. "
                'amp.initialize(model, optimizer, opt_level="O2") keeps float32 master weights.'
            )
        if capturable:
            raise NotImplementedError(
                "FusedAdam does not support capturable=True. For CUDA graphs, use "
                "torch.optim.AdamW(params, weight_decay=0, fused=True, capturable=True)."
            )
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        super().__init__(params, defaults)
        self.adam_w_mode = adam_w_mode
        self.set_grad_none = set_grad_none
        if max_grad_norm is not None or eps_inside_sqrt is not None:
            self.eps_inside_sqrt = bool(eps_inside_sqrt)
            self.use_early_rule(max_grad_norm or 0.0)

    def use_early_rule(self, max_grad_norm: float = 0.0) -> None:
        """Update as apex did until August 2019. A group keeps a ``max_grad_norm`` that it has."""
        if not self.adam_w_mode:
            raise ValueError(
                "adam_w_mode=False does not go with max_grad_norm, eps_inside_sqrt or "
                "FP16_Optimizer, which belong to an earlier FusedAdam. Leave one of them out."
            )
        self.early_rule = True
        for options in (self.defaults, *self.param_groups):
            options.setdefault("max_grad_norm", max_grad_norm)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of apex's FusedAdam, or of torch's Adam or AdamW."""
        for saved in state_dict["param_groups"]:
            for option in ("amsgrad", "maximize"):
                if saved.get(option):
                    raise ValueError(f"FusedAdam cannot resume a run that had {option}=True.")
        super().load_state_dict(state_dict)
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            self._adopt_torch_layout(group)
            for param, index in zip(group["params"], saved["params"], strict=True):
                self._restore_moments(param, state_dict["state"].get(index, {}))

    def _adopt_torch_layout(self, group: Group) -> None:
        group.setdefault("bias_correction", True)
        if self.early_rule:  # It counts steps by parameter, as torch does.
            group.setdefault("max_grad_norm", self.defaults["max_grad_norm"])
            return
        states = [self.state.get(param, {}) for param in group["params"]]
        if steps := [int(state.pop("step")) for state in states if "step" in state]:
            group.setdefault("step", max(steps))

    def _restore_moments(self, param: torch.Tensor, saved: dict[str, Any]) -> None:
        """Undo torch's cast to the parameter's dtype, which flushes small moments to zero."""
        for key in _MOMENTS:
            if key in saved and widen(param.dtype) != param.dtype:
                self.state[param][key] = saved[key].to(param.device, widen(param.dtype))

    def _update(self, work: Work) -> None:
        for group, params in work:
            if self.early_rule:
                _early_adam.update(group, params, self.state, self.eps_inside_sqrt)
                continue
            count_step(group)
            for batch in batches(params, self.state):
                self._update_batch(group, batch)

    def _update_batch(self, group: Group, batch: Batch) -> None:
        weights, grads = batch.weights, batch.grads
        means, squares = (batch.state(key, weights[0].dtype) for key in _MOMENTS)
        # The fused kernel walks raw memory, so it needs a parameter's four tensors laid out alike.
        fused = weights[0].device.type in ("cuda", "cpu") and all(
            weight.stride() == grad.stride() == mean.stride() == square.stride()
            for weight, grad, mean, square in zip(weights, grads, means, squares, strict=True)
        )
        # torch adds one to each count. After infinitely many steps, bias correction is the
        # identity, which is how a kernel without that switch is made to leave it out.
        steps_done = group["step"] - 1 if group["bias_correction"] else math.inf
        counts = torch.full(
            (len(weights),),
            steps_done,
            dtype=torch.float32,
            device=weights[0].device if fused else "cpu",
        )
        kernel = adamw if self.adam_w_mode else adam
        kernel(
            weights,
            grads,
            means,
            squares,
            max_exp_avg_sqs=[],
            state_steps=list(counts.unbind()),
            fused=fused,
            foreach=False,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=float(group["lr"]),
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
