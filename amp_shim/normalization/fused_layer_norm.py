"""``FusedLayerNorm`` and ``FusedRMSNorm``.

As in apex, neither derives from torch's layer. Scripts choose initialisation and weight decay
with ``isinstance(module, nn.LayerNorm)``, so a subclass would change how they train.
"""

from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor, nn
from torch.nn import functional

__all__ = ["FusedLayerNorm", "FusedRMSNorm"]


class _Norm(nn.Module):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float,
        elementwise_affine: bool,
        memory_efficient: bool,
    ) -> None:
        super().__init__()
        if isinstance(normalized_shape, int | Integral):
            normalized_shape = (int(normalized_shape),)
        self.normalized_shape = tuple(normalized_shape)
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self.memory_efficient = memory_efficient
        self.weight = self._parameter()

    def _parameter(self) -> nn.Parameter | None:
        return nn.Parameter(torch.empty(self.normalized_shape)) if self.elementwise_affine else None

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)

    def extra_repr(self) -> str:
        return (
            f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"
        )


class FusedLayerNorm(_Norm):
    """Computes what ``nn.LayerNorm`` does, and has the same state keys.

    ``memory_efficient`` traded time for memory and left results alone. It has no effect.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, memory_efficient)
        self.bias = self._parameter()
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class FusedRMSNorm(_Norm):
    """Computes what ``nn.RMSNorm(eps=1e-5)`` does. The output has the weight's dtype, if any.

    ``memory_efficient`` traded time for memory and left results alone. It has no effect.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, memory_efficient)
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        # torch 2.4 squares in the input's dtype, and float16 overflows from 256 upwards.
        wide = input.to(torch.promote_types(input.dtype, torch.float32))
        weight = self.weight
        if weight is None:
            return torch.rms_norm(wide, self.normalized_shape, None, self.eps).to(input.dtype)
        output = torch.rms_norm(wide, self.normalized_shape, weight.to(wide.dtype), self.eps)
        return output.to(weight.dtype)
