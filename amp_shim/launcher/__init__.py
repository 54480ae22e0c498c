"""Makes ``import apex`` give this package, for programs that cannot or need not be edited.

Every interpreter under the launcher loads ``startup`` and what it imports as it starts, ahead of
the package around them. So those modules import only each other, by their full names, and the
quick parts of the standard library.
"""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from amp_shim.launcher import startup

__all__ = ["install"]

# Holds the sitecustomize that repeats ``install`` in each new interpreter.
_BOOT_FOLDER = str(Path(__file__).resolve().with_name("boot"))


def install(*, cpu: bool = False, save_memory: bool = False) -> None:
    """Do what the launcher does, for this process and the Python processes that it starts.

    Call it before anything imports apex: names that are already bound stay as they are.
    Calling it again is harmless, and never turns an option off.

    Args:
        cpu: Run code that was written for CUDA on the CPU, as ``--cpu`` does.
        save_memory: Recompute activations in the backward pass, as ``--save-memory`` does.
    """
    prepare_environment(cpu=cpu, save_memory=save_memory)
    startup.activate()


def prepare_environment(*, cpu: bool, save_memory: bool) -> None:
    """Have every interpreter that this process starts install the shim, with these options."""
    if cpu and not os.environ.get(startup.CPU):
        os.environ[startup.CPU] = "1"
        print(
            "amp_shim: CUDA code runs on the CPU, with CUDA's casts. This is for short checks: "
            "it is slow, and says nothing about a GPU's speed or memory.",
            file=sys.stderr,
        )
    if save_memory:
        os.environ[startup.SAVE_MEMORY] = "1"
    os.environ.update(boot_variables(os.environ))


def boot_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that put the boot folder first on the path of a new interpreter.

    Any Python reads the first. Scripts often replace it, so ``amp_shim.pth`` reads the second.
    """
    variables = {}
    for name in ("PYTHONPATH", "AMP_SHIM_BOOT"):
        inherited = environment[name].split(os.pathsep) if environment.get(name) else []
        others = [each for each in inherited if each != _BOOT_FOLDER]
        variables[name] = os.pathsep.join([_BOOT_FOLDER, *others])
    return variables
