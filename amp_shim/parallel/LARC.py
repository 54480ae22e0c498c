"""``apex.parallel.LARC.LARC``."""

from typing import Any

import torch
from torch import Tensor

__all__ = ["LARC"]


class LARC:
    """Layer-wise adaptive rate control (You et al., arXiv:1708.03888) around any optimizer.

    Each tensor gets the local rate ``trust_coefficient * |p| / (|g| + decay * |p| + eps)``. With
    ``clip``, the smaller of that and the learning rate is used; without, their product.

    As in apex, this is a wrapper and not an ``Optimizer``: give schedulers ``.optim``.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        trust_coefficient: float = 0.02,
        clip: bool = True,
        eps: float = 1e-8,
    ) -> None:
        self.optim = optimizer
        self.trust_coefficient = trust_coefficient
        self.clip = clip
        self.eps = eps

    def __repr__(self) -> str:
        return f"LARC({self.optim!r})"

    @property
    def state(self) -> dict[Tensor, Any]:
        return self.optim.state

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optim.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optim.param_groups = groups

    def state_dict(self) -> dict[str, Any]:
        return self.optim.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optim.load_state_dict(state_dict)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.optim.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.add_param_group(param_group)

    def step(self) -> None:
        """Fold decay and the local rate into the gradients, then step without further decay."""
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    self._adapt(param.detach(), param.grad.detach(), group)
        decayed = [(g, g["weight_decay"]) for g in self.param_groups if "weight_decay" in g]
        try:
            for group, _ in decayed:
                group["weight_decay"] = 0
            self.optim.step()
        finally:
            for group, decay in decayed:
                group["weight_decay"] = decay

    def _adapt(self, param: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        decay = group.get("weight_decay", 0)
        param_norm, grad_norm = param.norm(), grad.norm()
        rate = self.trust_coefficient * param_norm / (grad_norm + decay * param_norm + self.eps)
        if self.clip:
            rate = (rate / group["lr"]).clamp(max=1)
        # Chosen on the device, since an ``if`` would cost a host sync for every tensor.
        applies = (param_norm != 0) & (grad_norm != 0)
        if decay:
            grad.addcmul_(param, applies.to(param.dtype), value=decay)
        grad.mul_(torch.where(applies, rate, 1.0))
