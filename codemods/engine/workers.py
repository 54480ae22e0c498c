"""Do one task for each of many numbers, in other processes."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from itertools import chain
from typing import Any, TypeVar

from codemods.files import limits

T = TypeVar("T")

#: Some sandboxes allow no processes, and a worker may be killed for its memory.
FAILURES = (futures.BrokenExecutor, NotImplementedError, OSError)
# Neighbouring files import the same modules, so a worker takes a run of them.
_BATCH = 100


def are_forked() -> bool:
    """Whether a worker starts with all that this process has imported and read."""
    return multiprocessing.get_start_method() == "fork"


@contextmanager
def started(
    count: int, task: Callable[[int], T]
) -> Iterator[Callable[[Sequence[int]], Iterator[T]]]:
    """Gives a function from numbers to their results, in order. Both may raise ``FAILURES``."""

    def results(numbers: Sequence[int]) -> Iterator[T]:
        batches = (numbers[start : start + _BATCH] for start in range(0, len(numbers), _BATCH))
        return chain.from_iterable(pool.map(_do, batches))

    pool = futures.ProcessPoolExecutor(count, initializer=_start, initargs=(task,))
    try:
        yield results
    finally:
        pool.shutdown(cancel_futures=True)


# Set in worker processes only.
_task: Callable[[int], Any]


def _start(task: Callable[[int], Any]) -> None:
    global _task
    _task = task
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """If the parent is killed, a worker would wait for its next task for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _do(numbers: Sequence[int]) -> list[Any]:
    with limits.room_to_recurse():
        return [_task(number) for number in numbers]
