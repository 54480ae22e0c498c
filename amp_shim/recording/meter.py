"""The command's time and peak memory, without those of the recorder's measurements."""

import contextlib
import re
import time
from collections.abc import Iterator
from pathlib import Path

import torch


class Meter:
    def __init__(self) -> None:
        self._since = time.perf_counter()
        self._peak: int | None = 0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # Else the recorder's first read would wait for the command.
        start = time.perf_counter()
        try:
            yield
        finally:
            self._since += time.perf_counter() - start

    @contextlib.contextmanager
    def holding_copies(self) -> Iterator[None]:
        """Leave out the peak of the resident size in this block."""
        found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text(errors="replace"))
        self._peak = (
            max(self._peak, 1024 * int(found[1])) if found and self._peak is not None else None
        )
        try:
            yield
        finally:
            try:
                Path("/proc/self/clear_refs").write_text("5")
            except OSError:
                self._peak = None

    def restart(self) -> None:
        self._since = time.perf_counter()

    def take(self) -> dict[str, float | None]:
        """The time since the last call, and the peak so far."""
        memory = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else self._peak
        seconds = time.perf_counter() - self._since
        self.restart()
        return {"seconds": seconds, "memory": memory or None}
