"""The calls that Python's ``os`` lacks."""

import ctypes
import os


def call(function: str, *args: int | str | bytes | os.PathLike[str] | None) -> int:
    """Raises OSError."""
    words = [
        ctypes.c_long(arg) if isinstance(arg, int) else arg and os.fsencode(arg) for arg in args
    ]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return result
