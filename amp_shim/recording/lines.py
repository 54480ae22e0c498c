"""Which line of the script is behind a call."""

import contextlib
import os
import sys
import traceback

import torch
from torch.nn.modules import module as torch_module

_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    contextlib.__file__,
)
# A migration adds this file, and the user wants to see the line that called it.
_ADDED = os.sep + "mixed_precision.py"


def innermost_line() -> str:
    for frame, line in traceback.walk_stack(sys._getframe()):
        if _is_the_scripts(file := frame.f_code.co_filename):
            return f"{os.path.abspath(file)}:{line}"
    return ""


def calling_line() -> str:
    """The script's innermost line that is not inside a module's forward pass."""
    found = ""
    for frame, line in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if file == torch_module.__file__:
            found = ""
        elif not found and _is_the_scripts(file):
            found = f"{os.path.abspath(file)}:{line}"
    return found


def call_site() -> int:
    """Tells apart two calls of one helper, such as the backward passes of a GAN's two halves."""
    stack = traceback.walk_stack(sys._getframe())
    return hash(tuple((frame.f_code.co_filename, line) for frame, line in stack))


def _is_the_scripts(file: str) -> bool:
    return not (file.startswith(_LIBRARIES) or file.endswith(_ADDED))
