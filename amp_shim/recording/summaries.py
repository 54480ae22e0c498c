"""A few numbers that stand for a tensor. All work is on the host, to leave the device's memory."""

import functools
import math

import torch
from torch import Tensor

_LENGTH, _CHUNK = 16, 2**16


def on_host(tensor: Tensor) -> Tensor:
    """A dense copy in at least float32."""
    values = tensor.detach().to("cpu", torch.promote_types(tensor.dtype, torch.float32), copy=True)
    return values.to_dense() if values.is_sparse else values


def norm(tensor: Tensor) -> float:
    """In chunks, since the CPU's float32 sum is off by 0.1% for 30 million terms."""
    chunks = tensor.reshape(-1).split(_CHUNK)
    return math.hypot(*(float(torch.linalg.vector_norm(chunk)) for chunk in chunks))


def sketch(tensor: Tensor) -> Tensor:
    """16 sums with fixed random signs. Two sketches are about as far apart as their tensors."""
    values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    total = torch.zeros(_LENGTH, dtype=torch.float64, device="cpu")
    for chunk in values.reshape(-1).split(_CHUNK):
        signed = chunk.double() * _signs()[: len(chunk)]
        if rest := -len(chunk) % _LENGTH:
            signed = torch.cat([signed, signed.new_zeros(rest)])
        total += signed.view(_LENGTH, len(signed) // _LENGTH).sum(1)
    return total


@functools.cache
def _signs() -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2, (_CHUNK,), generator=generator, device="cpu").double() * 2 - 1
