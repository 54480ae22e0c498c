"""The command line of ``amp-shim`` and ``python -m amp_shim``.

It replaces itself with the program. So ``sys.argv``, ``__main__``, tracebacks, signals and the exit
status are the program's own, and not an imitation.
"""

import itertools
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import zipfile

from amp_shim.launcher import prepare_environment

USAGE = """\
usage: amp-shim [OPTIONS] SCRIPT [ARGS...]        a Python script or a shell script
       amp-shim [OPTIONS] -m MODULE [ARGS...]
       amp-shim [OPTIONS] COMMAND [ARGS...]       such as bash, torchrun or make

Run a program so that `import apex` gives amp_shim in every Python process that it starts.
`python -m amp_shim` is the same command. Options for Python itself, such as -u, go before -m.

options:
  --save-memory  Recompute activations in the backward pass, for a run that is out of memory.
  --cpu          Run code that was written for CUDA on the CPU, for a short check."""

_OPTIONS = ("--cpu", "--save-memory")


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return 0
    # `torch.distributed.launch -m amp_shim` puts the rank before everything else.
    ranks = arguments[:1] if arguments and re.match("--local.rank=", arguments[0]) else []
    options = list(itertools.takewhile(_OPTIONS.__contains__, arguments[len(ranks) :]))
    program = arguments[len(ranks) + len(options) :]
    length = 2 if program[:1] == ["-m"] else 1
    if len(program) < length or program[length - 1].startswith("-"):
        print(USAGE, file=sys.stderr)
        return 2
    prepare_environment(cpu="--cpu" in options, save_memory="--save-memory" in options)
    # For the notes. Under another launcher, the outermost command is the one that the user typed.
    if not ranks:
        os.environ.setdefault("AMP_SHIM_COMMAND", shlex.join(program))
    try:
        if length == 1 and (start := _other_program(program[0])):
            return _become([*start, *program[1:]])
        if sys.flags.no_site:
            print(
                "amp_shim: the launcher needs the site module, which -S turns off. "
                "Drop the option, or call amp_shim.install() at the top of the program.",
                file=sys.stderr,
            )
            return 2
        python = [sys.executable, *_interpreter_options(sys.orig_argv, len(arguments))]
        return _become([*python, *program[:length], *ranks, *program[length:]])
    except OSError as error:
        print(f"amp_shim: cannot run {program[0]!r}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126  # As a shell does.


def _other_program(name: str) -> list[str] | None:
    """How to start a script or command, or None if it is for this Python to run."""
    if name.endswith((".py", ".pyc", ".pyw")):
        return None
    if os.path.isdir(name) and os.path.isfile(os.path.join(name, "__main__.py")):
        return None
    if not os.path.isfile(name):
        # A pipe, as in `<(cat train.py)`, is taken for Python source.
        return None if os.path.exists(name) and not os.path.isdir(name) else [name]
    if zipfile.is_zipfile(name):
        return None
    with open(name, "rb") as file:
        head = file.read(1024)
    if b"\0" in head:
        return [os.path.abspath(name)]
    # Read here, because a script from an archive or from Windows often has no execute permission.
    first_line = os.fsdecode(head.partition(b"\n")[0])
    if first_line.startswith("#!") and "python" not in first_line:
        return [*first_line[2:].split(), name]
    return ["bash", name] if name.endswith((".sh", ".bash")) else None


def _interpreter_options(command_line: list[str], argument_count: int) -> list[str]:
    """What stands between ``python`` and ``-m amp_shim``, which may be spelled ``-umamp_shim``."""
    options = command_line[1 : len(command_line) - argument_count]
    if options[-1:] == ["amp_shim"]:
        options.pop()
    last = re.fullmatch(r"-(\w*?)m(amp_shim)?", options.pop() if options else "")
    if last is None:  # Another program runs us, and the options are its own.
        return []
    return [*options, f"-{last[1]}"] if last[1] else options


def _become(command: list[str]) -> int:
    sys.stdout.flush()
    if sys.platform != "win32":
        # Python ignores these two, and a shell's pipelines would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execvp(command[0], command)
    # On Windows, exec would return to the shell at once. The console sends Ctrl-C to the child too.
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.call([shutil.which(command[0]) or command[0], *command[1:]])
