"""The optimizers of ``apex.optimizers``, on torch's fused and foreach kernels.

Each keeps apex's arguments, update rule and checkpoint layout.
"""

from amp_shim.optimizers.fp16_optimizer import FP16_Optimizer
from amp_shim.optimizers.fused_adagrad import FusedAdagrad
from amp_shim.optimizers.fused_adam import FusedAdam
from amp_shim.optimizers.fused_lamb import FusedLAMB
from amp_shim.optimizers.fused_novograd import FusedNovoGrad
from amp_shim.optimizers.fused_sgd import FusedSGD

__all__ = ["FP16_Optimizer", "FusedAdagrad", "FusedAdam", "FusedLAMB", "FusedNovoGrad", "FusedSGD"]
