"""Prints the notes after a cell that fails, since a notebook's process does not die of an error."""

import sys

from amp_shim import oom
from amp_shim.oom import _fatal


def explain_failed_cells() -> None:
    """Outside IPython, do nothing."""
    if "IPython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()) is not None:
        # IPython registers a function once, however often it is asked.
        shell.events.register("post_run_cell", _after_cell)


def _after_cell(result: object) -> None:
    # Not the result's own error: `%run` prints a script's traceback, and the cell succeeds.
    error = getattr(sys, "last_value", None)
    if error is not None and not hasattr(error, "_amp_shim_explained"):
        vars(error)["_amp_shim_explained"] = True
        oom.watch()  # The cells may have called `amp.reset()`.
        for note in _fatal.notes(error):
            print(note, file=sys.stderr)
