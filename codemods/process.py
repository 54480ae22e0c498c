"""Run the command as a process of its own, which may tune the interpreter as it likes."""

from codemods import heap


def run() -> None:
    heap.tune()
    from codemods.cli import main

    try:
        main()
    finally:
        heap.spare()  # Or the interpreter goes through everything once more as it exits.
