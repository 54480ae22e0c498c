"""In-place arithmetic on many gradients at once. Nothing here reads a value back to the host."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from amp_shim import _torch
from amp_shim._policy import LOW_PRECISION

_INTEGER_OF_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def of(params: Iterable[Tensor]) -> list[Tensor]:
    """The gradients of those parameters that have one."""
    return [grad for param in params if (grad := param.grad) is not None]


def distinct(params: list[Tensor]) -> list[Tensor]:
    return list(dict(zip(map(id, params), params, strict=True)).values())


def separate(params: list[Tensor]) -> None:
    """Give each gradient memory of its own, so that scaling them in place scales each one once.

    Autograd hands the same memory to the operands of a sum if their gradients are sparse or are
    views. Gradients that lie side by side in one buffer, as in DDP's buckets, stay where they are.
    """
    params, spans = distinct(params), []
    for index, param in enumerate(params):
        if type(grad := param.grad) is not Tensor:
            continue
        if grad.layout is torch.strided:
            spans.append((grad.data_ptr(), index, grad))
        elif grad.is_sparse:
            param.grad = grad.detach().clone()  # Its values may even be one number, expanded.
    taken = 0
    for start, index, grad in sorted(spans):
        if 0 < start < taken:
            params[index].grad = grad.detach().clone()
        else:
            taken = start + grad.nbytes


@torch.no_grad()
def multiply(grads: Iterable[Tensor], factor: Tensor) -> None:
    """Multiply by a float32 scalar."""
    for group in _grouped(grads):
        local = factor.to(group[0].device)
        if group[0].dtype not in LOW_PRECISION:
            _torch.foreach_mul_(group, local)
            continue
        # A 0-dim factor would be rounded to float16 first, where 65536 is infinite. With
        # dimensions of its own it takes part in type promotion.
        for grad in group:
            grad.mul_(local.view([1] * grad.ndim))


@torch.no_grad()
def erase_overflow(grads: Iterable[Tensor], lost: Tensor, factor: Tensor | None = None) -> Tensor:
    """Multiply by a float32 scalar, if any. If the step is ``lost``, zero what has overflowed.

    Returns NaN if an entry was infinite or NaN, and 0 if none was.
    """
    factor = torch.ones_like(lost, dtype=torch.float32) if factor is None else factor
    found = torch.zeros_like(factor)
    for group in _grouped(grads):
        device, integer = group[0].device, _INTEGER_OF_SIZE[group[0].element_size()]
        if group[0].dtype in LOW_PRECISION:
            found += largest(group, found.device) * 0
            multiply(group, factor)
        else:  # One sweep both checks and multiplies.
            here = found.to(device)
            _torch.foreach_check_and_mul_(group, here, factor.to(device))
            found = here.to(found.device)
        # inf * 0 is NaN, so multiply the bit patterns. There is no multi-tensor masked_fill_.
        keep = found.logical_and(lost.to(found.device)).logical_not().to(device, integer)
        _torch.foreach_mul_([grad.view(dtype=integer) for grad in group], keep)
    return found.masked_fill_(found.bool(), math.nan)


@torch.no_grad()
def largest(grads: Iterable[Tensor], device: torch.device) -> Tensor:
    """The greatest magnitude as a float32 scalar: finite only if every entry is."""
    peaks = [torch.zeros((), dtype=torch.float32, device=device)]
    for group in _grouped(grads):
        peak = torch.stack(_torch.foreach_norm(group, math.inf)).max()
        peaks.append(peak.to(device, torch.float32))
    return torch.stack(peaks).max()


def _grouped(grads: Iterable[Tensor]) -> Iterable[list[Tensor]]:
    """Dense, real views of the gradients, in lists that a multi-tensor kernel accepts."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for grad in grads:
        values = _torch.sparse_values(grad) if grad.is_sparse else grad
        if (dtype := values.dtype).is_complex:
            values = torch.view_as_real(values.conj() if values.is_conj() else values)
            dtype = values.dtype
        if values.numel():
            groups[values.device, dtype].append(values)
    return groups.values()
