"""The layers of ``apex.normalization``, on torch's kernels."""

from amp_shim.normalization.fused_layer_norm import FusedLayerNorm, FusedRMSNorm

__all__ = ["FusedLayerNorm", "FusedRMSNorm"]
