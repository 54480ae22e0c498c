"""Makes ``import apex`` give this package, for programs that cannot or need not be edited.

Every interpreter under the launcher loads ``startup`` and what it imports as it starts, ahead of
the package around them. So those modules import only each other, by their full names, and the
quick parts of the standard library.
"""

import os
from collections.abc import Mapping
from pathlib import Path

from amp_shim.launcher import startup

__all__ = ["install"]

# Holds the sitecustomize that repeats ``install`` in each new interpreter.
_BOOT_FOLDER = str(Path(__file__).resolve().with_name("boot"))


def install() -> None:
    """Do what the launcher does, for this process and the Python processes that it starts.

    Call it before anything imports apex: names that are already bound stay as they are.
    Calling it again is harmless.
    """
    os.environ["PYTHONPATH"] = python_path(os.environ)
    startup.activate()


def python_path(environment: Mapping[str, str]) -> str:
    """The value of ``PYTHONPATH`` under which a new interpreter installs the shim as it starts."""
    inherited = environment.get("PYTHONPATH")
    others = inherited.split(os.pathsep) if inherited else []
    return os.pathsep.join([_BOOT_FOLDER, *(each for each in others if each != _BOOT_FOLDER)])
