"""The distributed tools of ``apex.parallel``.

As in apex, ``LARC`` is a module: the class is ``amp_shim.parallel.LARC.LARC``.
"""

from amp_shim.parallel import LARC
from amp_shim.parallel.distributed import DistributedDataParallel
from amp_shim.parallel.sync_batchnorm import (
    SyncBatchNorm,
    convert_syncbn_model,
    create_syncbn_process_group,
)

__all__ = [
    "LARC",
    "DistributedDataParallel",
    "SyncBatchNorm",
    "convert_syncbn_model",
    "create_syncbn_process_group",
]
