"""``apex.optimizers.FusedNovoGrad``."""

import math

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
from amp_shim.optimizers._batch import Batch, batches, gradient_norms

__all__ = ["FusedNovoGrad"]

_NORM_ORDERS = {0: math.inf, 2: 2.0}


class FusedNovoGrad(FusedOptimizer):
    """NovoGrad (Ginsburg et al., arXiv:1905.11286): Adam with one second moment per tensor.

    The paper's rule is ``reg_inside_moment=True``. By default, as in apex, the raw gradient is
    averaged and normalisation and decay come after. ``norm_type`` is 2, or 0 for the largest
    absolute value.
    """

    _options = ("reg_inside_moment",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        refuse_amsgrad("FusedNovoGrad", amsgrad)
        _norm_order(norm_type)
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "norm_type": norm_type,
            "init_zero": init_zero,
        }
        super().__init__(params, defaults)
        self.reg_inside_moment = reg_inside_moment
        self.set_grad_none = set_grad_none

    def _update(self, work: Work) -> None:
        for group, params in work:
            _check_same_parameters(group, params)
        for group, params in work:
            count_step(group)
            denominators = _advance_norms(group, params)
            for batch in batches(params, self.state):
                divisors = [denominators[param].to(param.device) for param in batch.params]
                self._update_batch(group, batch, divisors)

    def _update_batch(self, group: Group, batch: Batch, divisors: list[Tensor]) -> None:
        def normalise_and_decay(tensors: list[Tensor]) -> list[Tensor]:
            result = list(torch._foreach_div(tensors, divisors))
            if group["weight_decay"]:
                torch._foreach_add_(result, batch.weights, alpha=group["weight_decay"])
            return result

        means = batch.state("exp_avg")
        grads = normalise_and_decay(batch.grads) if self.reg_inside_moment else batch.grads
        update_first_moments(group, means, grads)
        updates = list(torch._foreach_div(means, bias_corrections(group)[0]))
        if not self.reg_inside_moment:
            updates = normalise_and_decay(updates)
        torch._foreach_add_(batch.weights, updates, alpha=-float(group["lr"]))


def _norm_order(norm_type: int) -> float:
    if norm_type not in _NORM_ORDERS:
        raise RuntimeError(f"norm_type must be 2, or 0 for the infinity norm; got {norm_type}.")
    return _NORM_ORDERS[norm_type]


def _by_precision(params: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The order of ``group["exp_avg_sq"]``: a vector for float16 parameters, one for the rest."""
    return (
        [param for param in params if param.dtype == torch.float16],
        [param for param in params if param.dtype != torch.float16],
    )


def _check_same_parameters(group: Group, params: list[Tensor]) -> None:
    """The running norms are stored by position, so they cannot follow a changing selection."""
    if not params or "exp_avg_sq" not in group:
        return
    before = [len(vector) for vector in group["exp_avg_sq"]]
    now = [len(alike) for alike in _by_precision(params)]
    if before != now:
        raise RuntimeError(
            "FusedNovoGrad needs gradients for the same parameters at every step, but a group "
            f"that had {before} (float16, other) now has {now}. Put parameters that are used "
            "only sometimes in a group of their own."
        )


def _advance_norms(group: Group, params: list[Tensor]) -> dict[Tensor, Tensor]:
    """Fold this step's gradient norms into the running ones; return what to divide each by."""
    if not params:
        return {}
    device, beta2 = params[0].device, group["betas"][1]
    measured = gradient_norms(params, _norm_order(group["norm_type"]))
    vectors, denominators = [], dict[Tensor, Tensor]()
    for position, alike in enumerate(_by_precision(params)):
        each = [measured[param].to(device) for param in alike]
        new = torch.stack(each) if each else torch.zeros(0, device=device)
        if "exp_avg_sq" in group:
            old = group["exp_avg_sq"][position].to(device)
        else:
            old = torch.zeros_like(new) if group["init_zero"] else new
        # Despite its name, the vector holds norms and not their squares.
        if group["norm_type"] == 2:
            running = (beta2 * old.square() + (1 - beta2) * new.square()).sqrt()
        else:
            running = beta2 * old + (1 - beta2) * new
        vectors.append(running)
        corrected = running / math.sqrt(bias_corrections(group)[1]) + group["eps"]
        denominators.update(zip(alike, corrected.unbind(), strict=True))
    group["exp_avg_sq"] = vectors
    return denominators
