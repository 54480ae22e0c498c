"""Runs code at the start of each new thread, since torch keeps its modes for each thread."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from amp_shim._process import Change


def at_start(action: Callable[[], None], change: Change) -> None:
    # A profile function is the one public way to do it.
    previous = threading.getprofile()

    def on_first_call(frame: Any, event: Any, arg: object) -> None:
        sys.setprofile(previous)
        action()
        if previous is not None:
            previous(frame, event, arg)

    def restore() -> None:
        if threading.getprofile() is on_first_call:
            threading.setprofile(previous)

    threading.setprofile(on_first_call)
    change.callback(restore)
