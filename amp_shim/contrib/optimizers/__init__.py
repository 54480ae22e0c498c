"""``apex.contrib.optimizers``: the early ``FusedAdam`` and its ``FP16_Optimizer``."""

from amp_shim.contrib.optimizers.fp16_optimizer import FP16_Optimizer
from amp_shim.contrib.optimizers.fused_adam import FusedAdam

__all__ = ["FP16_Optimizer", "FusedAdam"]
