"""``apex.contrib.optimizers.FP16_Optimizer``."""

import torch
from torch import Tensor

from amp_shim.optimizers import fp16_optimizer

__all__ = ["FP16_Optimizer"]


class FP16_Optimizer(fp16_optimizer.FP16_Optimizer):
    """The class of ``apex.optimizers`` as it later became, with one master for each weight."""

    _MASTERS = "fp32_groups"

    @property
    def fp32_groups(self) -> list[list[Tensor]]:
        return [group["params"] for group in self.param_groups]

    def _packed(self, tensors: list[Tensor]) -> list[Tensor]:
        return [tensor.detach().to(torch.float32, copy=True) for tensor in tensors]

    def _unpacked(self, masters: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
        return masters
