"""Of ``apex.contrib``, the two optimizers that moved there in 2019."""

from amp_shim.contrib import optimizers

__all__ = ["optimizers"]
