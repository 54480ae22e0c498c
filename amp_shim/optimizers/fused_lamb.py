"""``apex.optimizers.FusedLAMB``."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from amp_shim.optimizers._base import (
    FusedOptimizer,
    Group,
    Work,
    bias_corrections,
    count_step,
    refuse_amsgrad,
    update_first_moments,
)
from amp_shim.optimizers._batch import Batch, batches, gradient_norms, norms

__all__ = ["FusedLAMB"]


class FusedLAMB(FusedOptimizer):
    """LAMB (You et al., arXiv:1904.00962), with apex's two additions.

    The norm of all gradients together is first clipped to ``max_grad_norm``. The trust ratio
    applies only to groups with weight decay, unless ``use_nvlamb`` is set.
    """

    _options = ("adam_w_mode", "use_nvlamb")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        refuse_amsgrad("FusedLAMB", amsgrad)
        if max_grad_norm <= 0:
            raise ValueError(
                f"max_grad_norm={max_grad_norm} would wipe out or reverse every gradient. "
                'To turn clipping off, pass float("inf").'
            )
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "max_grad_norm": max_grad_norm,
        }
        super().__init__(params, defaults)
        self.adam_w_mode = adam_w_mode
        self.use_nvlamb = use_nvlamb
        self.set_grad_none = set_grad_none

    def _update(self, work: Work) -> None:
        divisor = self._clip_divisor([param for _, params in work for param in params])
        for group, params in work:
            count_step(group)
            for batch in batches(params, self.state):
                updates = self._adam_updates(group, batch, divisor)
                if self.use_nvlamb or group["weight_decay"]:
                    torch._foreach_mul_(updates, _trust_ratios(batch.weights, updates))
                torch._foreach_add_(batch.weights, updates, alpha=-float(group["lr"]))

    def _clip_divisor(self, params: list[Tensor]) -> Tensor:
        if not params:
            return torch.ones(())
        each = [norm.to(params[0].device) for norm in gradient_norms(params).values()]
        total: Tensor = torch.linalg.vector_norm(torch.stack(each))
        # The limit spans all groups, so apex reads it from the defaults and not from any group.
        limit: float = self.defaults["max_grad_norm"]
        return torch.where(total > limit, total / limit, 1.0)

    def _adam_updates(self, group: Group, batch: Batch, divisor: Tensor) -> list[Tensor]:
        decay, beta2 = group["weight_decay"], group["betas"][1]
        grads = list(torch._foreach_div(batch.grads, divisor.to(batch.grads[0])))
        if decay and not self.adam_w_mode:
            torch._foreach_add_(grads, batch.weights, alpha=decay)

        means, squares = batch.state("exp_avg"), batch.state("exp_avg_sq")
        update_first_moments(group, means, grads)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, grads, grads, value=1 - beta2)

        correction1, correction2 = bias_corrections(group)
        denominators = torch._foreach_div(squares, correction2)
        torch._foreach_sqrt_(denominators)
        torch._foreach_add_(denominators, group["eps"])
        updates = list(torch._foreach_div(means, correction1))
        torch._foreach_div_(updates, denominators)
        if decay and self.adam_w_mode:
            torch._foreach_add_(updates, batch.weights, alpha=decay)
        return updates


def _trust_ratios(weights: list[Tensor], updates: list[Tensor]) -> tuple[Tensor, ...]:
    weight_norms, update_norms = norms(weights), norms(updates)
    defined = (weight_norms != 0) & (update_norms != 0)
    return torch.where(defined, weight_norms / update_norms, 1.0).unbind()
