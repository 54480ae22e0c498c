"""A few numbers that stand for a tensor. All work is on the host, to leave the device's memory."""

import functools

import torch
from torch import Tensor

_LENGTH, _CHUNK = 16, 2**18


def on_host(tensor: Tensor) -> Tensor:
    """A dense copy in at least float32."""
    values = tensor.detach().to("cpu", torch.promote_types(tensor.dtype, torch.float32), copy=True)
    return values.to_dense() if values.is_sparse else values


def norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor))


def sketch(tensor: Tensor) -> Tensor:
    """16 sums with fixed random signs. Two sketches are about as far apart as their tensors."""
    values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    total = torch.zeros(_LENGTH, dtype=torch.float64, device="cpu")
    for chunk in values.reshape(-1).split(_CHUNK):
        signed = chunk.double() * _signs()[: len(chunk)]
        whole, rest = divmod(len(chunk), _LENGTH)
        total += signed[: whole * _LENGTH].view(whole, _LENGTH).sum(0)
        total[:rest] += signed[whole * _LENGTH :]
    return total


@functools.cache
def _signs() -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2, (_CHUNK,), generator=generator, device="cpu").double() * 2 - 1
