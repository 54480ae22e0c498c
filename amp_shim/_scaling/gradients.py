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


@torch.no_grad()
def separate(params: Iterable[Tensor]) -> None:
    """Give each gradient memory of its own, so that scaling them in place scales each one once.

    Autograd hands the same memory to the operands of a sum if their gradients are sparse or are
    views. Gradients that lie side by side in one buffer, as in DDP's buckets, stay where they are.
    """
    spans = []
    for param in {id(param): param for param in params}.values():
        if (grad := param.grad) is None or type(grad) is not Tensor:
            continue
        if grad.is_sparse:
            param.grad = grad.clone()  # Its values may even be one number, expanded.
        elif grad.layout is torch.strided and (start := grad.data_ptr()):
            spans.append((start, start + grad.nbytes, param, grad))
    taken = 0
    for start, end, param, grad in sorted(spans, key=lambda span: span[0]):
        if start < taken:
            param.grad = grad.clone()
        else:
            taken = end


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
def zero_if(grads: Iterable[Tensor], condition: Tensor) -> None:
    """Zero the gradients, infinite and NaN entries too, if the boolean scalar is true."""
    for group in _grouped(grads):
        # inf * 0 is NaN, so multiply the bit patterns. There is no multi-tensor masked_fill_.
        integer = _INTEGER_OF_SIZE[group[0].element_size()]
        keep = condition.logical_not().to(group[0].device, integer)
        _torch.foreach_mul_([grad.view(integer) for grad in group], keep)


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
        if values.is_complex():
            values = torch.view_as_real(values.conj() if values.is_conj() else values)
        if values.numel():
            groups[values.device, values.dtype].append(values)
    return groups.values()
