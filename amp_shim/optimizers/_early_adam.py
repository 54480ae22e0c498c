"""The update rule of apex's FusedAdam until August 2019, which lived on in ``apex.contrib``.

It differs from the later one in four ways. Each group's gradients are clipped to its
``max_grad_norm``. Steps are counted by parameter. Bias correction scales the whole step, weight
decay included, and so ``eps`` is added to the uncorrected root.
"""

import math

import torch
from torch import Tensor

from amp_shim.optimizers._base import Group, bias_corrections
from amp_shim.optimizers._batch import State, batches, gradient_norms


def update(group: Group, params: list[Tensor], state: State, eps_inside_sqrt: bool) -> None:
    if not params:
        return
    beta1, beta2 = group["betas"]
    divisor = _clip_divisor(params, group["max_grad_norm"])
    for batch in batches(params, state):
        grads = torch._foreach_div(batch.grads, divisor.to(batch.grads[0]))
        dtype = batch.weights[0].dtype
        means, squares = batch.state("exp_avg", dtype), batch.state("exp_avg_sq", dtype)
        torch._foreach_mul_(means, beta1)
        torch._foreach_add_(means, grads, alpha=1 - beta1)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, grads, grads, value=1 - beta2)

        roots = torch._foreach_add(squares, group["eps"] if eps_inside_sqrt else 0)
        torch._foreach_sqrt_(roots)
        torch._foreach_add_(roots, 0 if eps_inside_sqrt else group["eps"])
        updates = torch._foreach_div(means, roots)
        torch._foreach_add_(updates, batch.weights, alpha=group["weight_decay"])
        for param in batch.params:
            state[param]["step"] = int(state[param].get("step", 0)) + 1
        torch._foreach_mul_(updates, [_step_size(group, state[p]["step"]) for p in batch.params])
        torch._foreach_sub_(batch.weights, updates)


def _clip_divisor(params: list[Tensor], limit: float) -> Tensor:
    if limit <= 0:
        return torch.ones(())
    each = [norm.to(params[0].device) for norm in gradient_norms(params).values()]
    total: Tensor = torch.linalg.vector_norm(torch.stack(each))
    return ((total + 1e-6) / limit).clamp(min=1)


def _step_size(group: Group, step: int) -> float:
    first, second = bias_corrections({**group, "step": step})
    return float(group["lr"]) * math.sqrt(second) / first
