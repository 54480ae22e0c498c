"""``--cpu``: runs a script that was written for CUDA on the CPU, with CUDA's casts.

Tensors stay on the CPU, and torch is told that there is no GPU, so it takes its CPU paths. The
script, its libraries and the shim are told that there is one, so they take their CUDA paths.
"""

import functools
import os

from amp_shim._process import Change
from amp_shim.cpu import autocast, cuda, distributed, products, storage, tensors

__all__ = ["install"]

# Never undone, not by `amp.reset()` either. It keeps the kernels alive.
_change = Change()


@functools.cache
def install() -> None:
    """Turn it on for the rest of this process: in this thread, and in those that start later."""
    # Compiled code would be the CPU's, and could not ask who is calling.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    for part in (cuda, storage, distributed, autocast, products, tensors):
        part.install(_change)
