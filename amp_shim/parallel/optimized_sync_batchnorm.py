"""The path at which an apex built with its CUDA extensions kept ``SyncBatchNorm``."""

from amp_shim.parallel.sync_batchnorm import SyncBatchNorm

__all__ = ["SyncBatchNorm"]
