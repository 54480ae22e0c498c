"""The command line of ``python -m amp_shim``.

It replaces itself with a new interpreter that runs the program. So ``sys.argv``, ``__main__``,
tracebacks, signals and the exit status are Python's own, and not an imitation.
"""

import os
import re
import signal
import subprocess
import sys

from amp_shim.launcher import python_path

USAGE = """\
usage: python -m amp_shim SCRIPT [ARGS...]
       python -m amp_shim -m MODULE [ARGS...]

Run a Python program in which `import apex` gives amp_shim, as it does in the Python processes
that the program starts. Options for Python itself, such as -u, go before `-m amp_shim`."""


def main(arguments: list[str]) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return 0
    program = _program(arguments)
    if program is None:
        print(USAGE, file=sys.stderr)
        return 2
    if sys.flags.ignore_environment or sys.flags.no_site:
        print(
            "amp_shim: the launcher needs PYTHONPATH and the site module, which -E, -I and -S turn "
            "off. Drop the option, or call amp_shim.install() at the top of the program.",
            file=sys.stderr,
        )
        return 2
    command = [sys.executable, *_interpreter_options(sys.orig_argv, len(arguments)), *program]
    return _become(command, {**os.environ, "PYTHONPATH": python_path(os.environ)})


def _program(arguments: list[str]) -> list[str] | None:
    """The script or ``-m MODULE``, then its arguments. None if they are not there."""
    # `torch.distributed.launch -m amp_shim` puts the rank before everything else.
    ranks = arguments[:1] if arguments and re.match("--local.rank=", arguments[0]) else []
    arguments = arguments[len(ranks) :]
    length = 2 if arguments[:1] == ["-m"] else 1
    if len(arguments) < length or arguments[length - 1].startswith("-"):
        return None
    return [*arguments[:length], *ranks, *arguments[length:]]


def _interpreter_options(command_line: list[str], argument_count: int) -> list[str]:
    """What stands between ``python`` and ``-m amp_shim``, which may be spelled ``-umamp_shim``."""
    options = command_line[1 : len(command_line) - argument_count]
    if options[-1:] == ["amp_shim"]:
        options.pop()
    last = re.fullmatch(r"-(\w*?)m(amp_shim)?", options.pop() if options else "")
    if last is None:  # Another program runs us, and the options are its own.
        return []
    return [*options, f"-{last[1]}"] if last[1] else options


def _become(command: list[str], environment: dict[str, str]) -> int:
    sys.stdout.flush()
    if sys.platform != "win32":
        os.execve(command[0], command, environment)
    # On Windows, exec would return to the shell at once. The console sends Ctrl-C to the child too.
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.call(command, env=environment)
