"""Run the command as a process of its own, which may tune the interpreter as it likes."""

import os
import sys
from contextlib import suppress

from codemods import heap


def run() -> None:
    heap.tune()
    from codemods.cli import main

    try:
        heap.on_a_roomy_stack(main)
    except SystemExit as end:
        # Files are written and workers have ended. Taking the interpreter apart only costs time.
        with suppress(AttributeError, OSError):  # Python reports a stream that fails.
            sys.stdout.flush()
            sys.stderr.flush()
            if isinstance(end.code, int):
                os._exit(end.code)
        raise
