"""Keep the garbage collector away from syntax trees.

Trees are most of the heap and hold no cycles, so counting references frees them, and every look
that the collector takes at them is wasted. The cycles are in the analysis of each file.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_is_tuned = False
_has_spared = False


def tune() -> None:
    """For a process that is all ours. In any other, ``spared`` does nothing."""
    global _is_tuned
    _is_tuned = True
    gc.set_threshold(500_000)
    # glibc hands the parser's memory back to the system after each file, and then faults it in
    # again. Once it has freed one large block, it keeps that much (see M_MMAP_THRESHOLD).
    bytes(30_000_000)


@contextmanager
def spared() -> Iterator[None]:
    """Free the cycles made since the last such block. What is left after it is never searched."""
    global _has_spared
    if _has_spared:
        gc.collect()
    yield
    if _is_tuned:
        gc.freeze()
        _has_spared = True
