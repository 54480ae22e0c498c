"""Notes which lines of the changed files run, and which changed files are read as data.

It is loaded by its path, also where there is no torch, so it imports only the standard library.
"""

import functools
import json
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any


def install(settings: dict[str, Any]) -> None:
    tops = [settings["project"], (settings["mirror"] or "") + settings["project"]]
    changed = {os.path.realpath(os.path.join(t, n)): n for t in tops for n in settings["changed"]}
    data = {os.path.basename(name) for name in settings["changed"] if not name.endswith(".py")}
    seen: set[tuple[str, int]] = set()

    def note(name: str, line: int) -> None:
        """At once, since the process will be killed."""
        seen.add((name, line))
        with open(os.path.join(settings["folder"], f"{os.getpid()}.lines"), "a") as file:
            file.write(json.dumps([name, line]) + "\n")

    @functools.cache
    def tracer(file: str) -> Callable[..., Any] | None:
        def on_line(frame: FrameType, event: str, _: object) -> Callable[..., Any]:
            if event == "line" and (name, frame.f_lineno) not in seen:
                note(name, frame.f_lineno)
            return on_line

        name = changed.get(os.path.realpath(file), "")
        return on_line if name else None

    def on_call(frame: FrameType, *_: object) -> Callable[..., Any] | None:
        return tracer(frame.f_code.co_filename)

    def on_open(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(args[0], int) and not args[2] & os.O_WRONLY:
            path = os.fsdecode(args[0])
            if os.path.basename(path) in data and (name := changed.get(os.path.realpath(path))):
                note(name, 0)

    if data:
        sys.addaudithook(on_open)
    threading.settrace(on_call)
    sys.settrace(on_call)
