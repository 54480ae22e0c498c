"""How much memory the program's tensors can have on the device that ran out."""

import ctypes
import os
import sys
from dataclasses import dataclass

from amp_shim.oom._failure import Failure


@dataclass(frozen=True)
class Room:
    """Bytes. ``capacity`` is what tensors took plus what was free: less than the card's size."""

    capacity: int
    # Held by the allocator, but in pieces too small for the request.
    fragmented: int = 0
    # Taken by the CUDA context and by other processes.
    elsewhere: int = 0
    # How much of what is left for activations a plan can count on. Kernels' own workspaces and
    # fragmentation take the remainder, and no rehearsal shows them.
    dependable_share: float = 0.8


def on_gpu(failure: Failure) -> Room | None:
    # The message has the figures from the moment of failure. Since then, temporaries have gone.
    allocated = failure.size("{} is allocated by PyTorch")
    free = failure.size("of which {} is free")
    if allocated is None or free is None:
        return None
    fragmented = failure.size("{} is reserved by PyTorch but unallocated") or 0
    total = failure.size("total capacity of {}") or 0
    elsewhere = max(0, total - allocated - fragmented - free)
    allowed = failure.size("{} allowed")
    if allowed is not None and (left := allowed - allocated - fragmented) < free:
        # The process's own limit ran out, so it would not help if others took less.
        free, elsewhere = max(0, left), 0
    return Room(allocated + free, fragmented, elsewhere)


def on_host(capacity: int) -> Room:
    # Unless this threshold is pinned, glibc moves tensors of up to 32 MiB into its heap, where
    # the holes between them take about as much again.
    if "MALLOC_MMAP_THRESHOLD_" in os.environ:
        return Room(capacity)
    return Room(capacity, dependable_share=0.35)


def idle_in_heap() -> int:
    """Freed memory that glibc keeps for reuse, and that the system therefore counts as taken."""
    mallinfo2 = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if mallinfo2 is None:
        return 0

    class Statistics(ctypes.Structure):
        _fields_ = (
            ("earlier_fields", ctypes.c_size_t * 8),
            ("fordblks", ctypes.c_size_t),
            ("keepcost", ctypes.c_size_t),
        )

    mallinfo2.restype = Statistics
    return int(mallinfo2().fordblks)
