"""Run the garbage collector seldom.

Trees are most of the heap and hold no cycles, so nearly every look that the collector takes at them
is wasted. The cycles are in the analysis of each file, and are left to pile up to a limit.
"""

import gc

#: Objects made and not yet freed, after which the collector runs. That is about 200 MB.
_SLACK = 2_000_000


def tune() -> None:
    """For a process that is all ours."""
    gc.set_threshold(_SLACK, 2, 2)  # Cycles hold on to trees, so old ones may not wait long.
    # glibc hands the parser's memory back to the system after each file, and then faults it in
    # again. Once it has freed one large block, it keeps that much (see M_MMAP_THRESHOLD).
    bytes(30_000_000)
