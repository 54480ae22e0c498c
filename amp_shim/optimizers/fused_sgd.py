"""``apex.optimizers.FusedSGD``."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from amp_shim.optimizers._base import FusedOptimizer, Group, Work
from amp_shim.optimizers._batch import Batch, batches

__all__ = ["FusedSGD"]


class FusedSGD(FusedOptimizer):
    """``torch.optim.SGD``, with the option to keep weight decay out of the momentum.

    ``lr`` is required, here or in every group. ``materialize_master_grads`` only chose between
    two kernels with the same result, so it has no effect.
    """

    _options = ("wd_after_momentum", "materialize_master_grads")

    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        for name, value in [("lr", lr), ("momentum", momentum), ("weight_decay", weight_decay)]:
            if value is not None and value < 0:
                raise ValueError(f"{name} must not be negative, got {value}.")
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("nesterov=True needs momentum above 0 and dampening of 0.")
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
        }
        super().__init__(params, defaults)
        self.wd_after_momentum = wd_after_momentum
        self.materialize_master_grads = materialize_master_grads
        self.set_grad_none = set_grad_none

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and param_group.get("lr", self.defaults["lr"]) is None:
            raise ValueError("FusedSGD needs lr, as an argument or in every parameter group.")
        super().add_param_group(param_group)

    def _update(self, work: Work) -> None:
        for group, params in work:
            for batch in batches(params, self.state):
                self._update_batch(group, batch)

    def _update_batch(self, group: Group, batch: Batch) -> None:
        decay = group["weight_decay"]
        updates: Sequence[Tensor] = batch.grads
        if decay and not self.wd_after_momentum:
            updates = torch._foreach_add(list(updates), batch.weights, alpha=decay)
        if group["momentum"]:
            updates = self._apply_momentum(group, batch, list(updates))
        if decay and self.wd_after_momentum:
            updates = torch._foreach_add(list(updates), batch.weights, alpha=decay)
        torch._foreach_add_(batch.weights, list(updates), alpha=-float(group["lr"]))

    def _apply_momentum(self, group: Group, batch: Batch, grads: list[Tensor]) -> Sequence[Tensor]:
        is_new = [self.state[param].get("momentum_buffer") is None for param in batch.params]
        buffers = batch.state("momentum_buffer")
        torch._foreach_mul_(buffers, group["momentum"])
        torch._foreach_add_(buffers, grads, alpha=1 - group["dampening"])
        for new, buffer, grad in zip(is_new, buffers, grads, strict=True):
            if new:  # The first gradient is not dampened.
                buffer.copy_(grad)
        if group["nesterov"]:
            return torch._foreach_add(grads, buffers, alpha=group["momentum"])
        return buffers
