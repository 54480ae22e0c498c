"""``apex.multi_tensor_apply``, as it is in an apex that was built without its kernels.

Many scripts import it and never call it, or ask ``available`` first.
"""

from typing import NoReturn

__all__ = ["MultiTensorApply", "multi_tensor_applier"]


class MultiTensorApply:
    available = False

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def check_avail(self) -> NoReturn:
        raise RuntimeError(
            "multi_tensor_applier runs the kernels of apex's amp_C, which amp_shim does not have. "
            "Use the torch._foreach_* operators, or torch.nn.utils.clip_grad_norm_."
        )

    def __call__(self, *args: object) -> NoReturn:
        self.check_avail()


multi_tensor_applier = MultiTensorApply(2**16)
