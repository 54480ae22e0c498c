"""What apex's optimizers have in common."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

Group = dict[str, Any]
# Every parameter group, with those of its parameters that have a gradient.
Work = list[tuple[Group, list[Tensor]]]


class FusedOptimizer(torch.optim.Optimizer):
    """An optimizer with apex's ``zero_grad``. Subclasses supply ``_update``."""

    # apex keeps these options on the optimizer, outside the groups and so outside checkpoints.
    _options: ClassVar[tuple[str, ...]]
    set_grad_none: bool

    def __getstate__(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("set_grad_none", *self._options)}
        return {**super().__getstate__(), **options}

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Clear the gradients: to None or to zeros, as ``set_grad_none`` says unless overridden."""
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return what ``closure`` returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        work = [(group, self._with_gradients(group)) for group in self.param_groups]
        with torch.no_grad():
            self._update(work)
        return loss

    def _update(self, work: Work) -> None:
        raise NotImplementedError

    def _with_gradients(self, group: Group) -> list[Tensor]:
        params = [param for param in group["params"] if param.grad is not None]
        for param in params:
            if param.grad.is_sparse or param.is_complex():
                kind = "sparse gradients" if param.grad.is_sparse else "complex parameters"
                raise RuntimeError(
                    f"{type(self).__name__} does not support {kind}. "
                    "Give those parameters to an optimizer from torch.optim."
                )
        return params


def refuse_amsgrad(name: str, amsgrad: bool) -> None:
    if amsgrad:
        raise RuntimeError(
            f"{name} does not support amsgrad=True. torch.optim.Adam and torch.optim.AdamW do."
        )


def count_step(group: Group) -> None:
    """apex counts steps by group, so a parameter that had no gradient still grows older."""
    group["step"] = int(group.get("step", 0)) + 1


def bias_corrections(group: Group) -> tuple[float, float]:
    if not group["bias_correction"]:
        return 1.0, 1.0
    beta1, beta2 = group["betas"]
    return 1 - beta1 ** group["step"], 1 - beta2 ** group["step"]


def update_first_moments(group: Group, moments: list[Tensor], grads: list[Tensor]) -> None:
    beta1 = group["betas"][0]
    torch._foreach_mul_(moments, beta1)
    torch._foreach_add_(moments, grads, alpha=1 - beta1 if group["grad_averaging"] else 1)
