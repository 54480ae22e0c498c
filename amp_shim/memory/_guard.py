"""The last guard: a recomputed block must give the result that it gave before."""

import functools
from collections.abc import Callable, Mapping, ValuesView

import torch
from torch import Tensor

from amp_shim import _torch
from amp_shim.memory._tensors import is_ordinary

_SAMPLES = 256
# A GPU adds in no fixed order, and one step of bfloat16 is 0.8%.
_CPU_TOLERANCE, _TOLERANCE = 1e-5, 1e-2


def fingerprint(result: object) -> list[Tensor]:
    """For each tensor, a sample that shows a change all over, and a norm that shows one in part."""
    found = _values_in(result) or _values_in(getattr(result, "__dict__", None))
    return [part for tensor in found for part in _summarise(tensor.detach())]


def _values_in(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        is_real = is_ordinary(value) and value.is_floating_point() and value.itemsize > 1
        return [value] if is_real and value.numel() else []
    items = value.values() if isinstance(value, Mapping) else value
    if isinstance(items, list | tuple | ValuesView):
        return [tensor for item in items for tensor in _values_in(item)]
    return []


def _summarise(tensor: Tensor) -> tuple[Tensor, Tensor]:
    places = torch.arange(0, tensor.numel(), tensor.numel() // _SAMPLES | 1, device=tensor.device)
    return tensor.take(places), torch.linalg.vector_norm(tensor)


def compare(first: list[Tensor], second: list[Tensor], fail: Callable[[], object]) -> None:
    """Call ``fail`` if they differ by more than rounding, before the backward pass returns."""
    if [each.shape for each in first] != [each.shape for each in second]:
        fail()
    elif _torch.in_backward() and not all(each.is_cpu for each in first):
        # Reading a GPU's values now would leave it idle after each block.
        _torch.after_backward(functools.partial(_compare_values, first, second, fail))
    else:
        _compare_values(first, second, fail)


def _compare_values(first: list[Tensor], second: list[Tensor], fail: Callable[[], object]) -> None:
    for pair in zip(first, second, strict=True):
        if not torch.equal(*pair):
            before, after = (each.cpu().double().nan_to_num(0, 0, 0) for each in pair)
            tolerance = _CPU_TOLERANCE if pair[0].is_cpu else _TOLERANCE
            if (after - before).norm() > tolerance * before.norm():
                fail()
