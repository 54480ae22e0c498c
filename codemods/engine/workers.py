"""Do one task for each of many files, in other processes."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from codemods.files import limits

T = TypeVar("T")

# Neighbouring files import the same modules, so a worker takes a run of them.
_BATCH = 50
# Set in worker processes only.
_task: Callable[[Path], Any]


def results(
    task: Callable[[Path], T], paths: Sequence[Path], count: int
) -> Iterator[tuple[Path, T]]:
    """Stops early if a sandbox allows no processes, or a worker is killed for its memory."""
    with suppress(futures.BrokenExecutor, NotImplementedError, OSError):
        pool = futures.ProcessPoolExecutor(count, initializer=_start, initargs=(task,))
        try:
            yield from zip(paths, pool.map(_do, paths, chunksize=_BATCH), strict=True)
        finally:
            pool.shutdown(cancel_futures=True)


def _start(task: Callable[[Path], Any]) -> None:
    global _task
    _task = task
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """If the parent is killed, a worker would wait for its next task for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _do(path: Path) -> Any:
    with limits.room_for_trees():
        return _task(path)
