"""Run the command as a process of its own, which may tune the interpreter as it likes."""

import gc


def run() -> None:
    # Syntax trees are many objects and few cycles, so looking for cycles often is wasted.
    gc.set_threshold(500_000)
    from codemods.cli import main

    try:
        main()
    finally:
        gc.freeze()  # Or the interpreter goes through them all once more as it exits.
