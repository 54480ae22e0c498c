"""The notes that follow a launched program's fatal error."""

import functools
import os
import re
import shlex
import traceback

from amp_shim import oom
from amp_shim.oom import _fatal

_VIEW_ERROR = re.compile(
    r"is a view and (is being|its base or another view of its base has been) modified inplace\."
    r" This view is the output of a function that returns multiple views"
)


@functools.cache
def enable() -> None:
    oom.watch()
    _fatal.register(explain_view_error)


def explain_view_error(error: BaseException) -> str | None:
    if not isinstance(error, RuntimeError) or not _VIEW_ERROR.search(str(error)):
        return None
    return (
        "amp_shim: PyTorch no longer allows in-place writes to the pieces of split, chunk or "
        "unbind.\nThe launcher cannot change that, but this command rewrites them "
        "(add --diff to look first):\n"
        f"    amp-migrate --select VIEW {shlex.quote(_file_at_fault(error))}"
    )


def _file_at_fault(error: BaseException) -> str:
    """The innermost file that is the program's own."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("torch", "amp_shim") and os.path.isfile(frame.f_code.co_filename):
            return os.path.abspath(frame.f_code.co_filename)
    return "."
