"""Copies of tensors that give them back exactly, since kernels round by the layout they meet."""

import torch
from torch import Tensor, nn


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is plain values in one piece of memory, which a copy can stand in for."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    )


def unexpanded(tensor: Tensor) -> Tensor:
    """A view with each repeated value once."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in strides)]


def detached(tensor: Tensor) -> Tensor:
    """The same memory without its graph. Autograd saves for it what it would for ``tensor``."""
    return tensor if tensor.grad_fn is None else tensor.detach().requires_grad_()


class Copy:
    """A tensor as it is now. The block or its caller may go on to write to it in place."""

    def __init__(self, tensor: Tensor) -> None:
        self._values = unexpanded(tensor.detach()).clone()
        self._requires_grad = tensor.requires_grad
        self._shape, self._strides = tensor.shape, tensor.stride()
        self._attributes = dict(vars(tensor))

    def restore(self, writable: bool) -> Tensor:
        tensor = self._values.detach().requires_grad_(self._requires_grad)
        if writable or tensor.stride() != self._strides:
            tensor = tensor.new_empty_strided(tensor.shape, self._strides).copy_(tensor)
        tensor = tensor if tensor.shape == self._shape else tensor.expand(self._shape)
        vars(tensor).update(self._attributes)
        return tensor
