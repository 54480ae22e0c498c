"""The user's own command, for a note that tells them to run it again."""

import multiprocessing
import os
import shlex
import sys

_OPTIONS = {"--cpu": "AMP_SHIM_CPU", "--save-memory": "AMP_SHIM_SAVE_MEMORY"}


def launcher(*added: str) -> str:
    """``amp-shim``, with the options that it has now and these."""
    options = (
        option for option, name in _OPTIONS.items() if os.environ.get(name) or option in added
    )
    return " ".join(["amp-shim", *options])


def under_launcher(*added: str) -> str | None:
    """The whole command. None at a prompt, or in a worker, whose arguments nobody typed."""
    if hasattr(sys, "ps1"):
        return None
    is_worker = "LOCAL_RANK" in os.environ or multiprocessing.parent_process() is not None
    command = os.environ.get("AMP_SHIM_COMMAND", None if is_worker else shlex.join(sys.orig_argv))
    return command and f"{launcher(*added)} {command}"
