"""Run the garbage collector seldom, and ask the system for memory seldom.

Trees are most of the heap and hold no cycles, so nearly every look that the collector takes at them
is wasted. The cycles are in the analysis of each file, and are left to pile up to a limit.
"""

import gc
from collections.abc import Callable

#: Objects made and not yet freed, after which the collector runs. That is about 200 MB.
_SLACK = 2_000_000


def tune() -> None:
    """For a process that is all ours."""
    gc.set_threshold(_SLACK, 2, 2)  # Cycles hold on to trees, so old ones may not wait long.
    # glibc hands the parser's memory back to the system after each file, and then faults it in
    # again. Once it has freed one large block, it keeps that much (see M_MMAP_THRESHOLD).
    bytes(30_000_000)


def on_a_roomy_stack(function: Callable[[], object]) -> None:
    """Call a function with room for all its frames in one piece of CPython's stack.

    Since 3.11 that stack grows in pieces of 16 kB, each given back as soon as it is empty. An
    analysis that recurses to and fro across such a border takes up to twice as long. A huge frame
    gets a piece of the next power of two in size, and the frames below it use the other half.
    """

    def huge() -> None:
        function()

    huge.__code__ = huge.__code__.replace(co_stacksize=2**16)
    huge()
