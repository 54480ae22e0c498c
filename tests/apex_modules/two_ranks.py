"""Two gloo processes on loopback that run the functions a test hands them.

They are started once for a test module, because importing torch takes seconds.
"""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from multiprocessing import get_context

import torch.distributed as dist


def _join(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group(
        "gloo", init_method=store, rank=rank, world_size=2, timeout=timedelta(seconds=120)
    )


class TwoRanks:
    def __init__(self, folder):
        store = (folder / "store").as_uri()
        self._pools = [
            ProcessPoolExecutor(1, get_context("spawn"), _join, (rank, store)) for rank in (0, 1)
        ]

    def run(self, function, *args):
        """Call ``function(rank, *args)`` on both ranks, and raise what either raises."""
        futures = [pool.submit(function, rank, *args) for rank, pool in enumerate(self._pools)]
        for future in futures:
            future.result()

    def close(self):
        for pool in self._pools:
            pool.shutdown()
