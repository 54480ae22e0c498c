"""``apex.optimizers.FusedAdagrad``."""

import torch
from torch.optim.optimizer import ParamsT

from amp_shim.optimizers._base import FusedOptimizer, Group, Work
from amp_shim.optimizers._batch import Batch, batches

__all__ = ["FusedAdagrad"]


class FusedAdagrad(FusedOptimizer):
    """``torch.optim.Adagrad``, with decoupled weight decay if ``adagrad_w_mode`` is set."""

    _options = ("adagrad_w_mode",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
    ) -> None:
        super().__init__(params, {"lr": lr, "eps": eps, "weight_decay": weight_decay})
        self.adagrad_w_mode = adagrad_w_mode
        self.set_grad_none = set_grad_none

    def _update(self, work: Work) -> None:
        for group, params in work:
            for batch in batches(params, self.state):
                self._update_batch(group, batch)

    def _update_batch(self, group: Group, batch: Batch) -> None:
        lr, decay, grads = float(group["lr"]), group["weight_decay"], batch.grads
        if decay and self.adagrad_w_mode:
            torch._foreach_mul_(batch.weights, 1 - lr * decay)
        elif decay:
            grads = list(torch._foreach_add(grads, batch.weights, alpha=decay))
        sums = batch.state("sum")
        torch._foreach_addcmul_(sums, grads, grads)
        denominators = torch._foreach_sqrt(sums)
        torch._foreach_add_(denominators, group["eps"])
        torch._foreach_addcdiv_(batch.weights, grads, denominators, value=-lr)
