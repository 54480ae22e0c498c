import configparser
import os
import shlex
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from amp_shim.launcher import command


@pytest.fixture(autouse=True)
def _keep_the_environment():
    with mock.patch.dict(os.environ):
        yield


DESCRIBE = """
    import signal, sys

    print(sys.argv, sys.path, __name__, __file__, __package__, sys.modules["__main__"].__file__)
    print(sys.flags, sys.warnoptions, sys.stdout.write_through, signal.getsignal(signal.SIGINT))
    print("torch" in sys.modules)
    raise KeyError("with a traceback of the program's own frames")
"""


@pytest.mark.parametrize("program", [["tools/train.py"], ["-m", "tools.train"]])
def test_program_sees_what_it_would_if_run_directly(project, program):
    project.write({"tools/train.py": DESCRIBE})
    options, arguments = ["-u", "-W", "once"], [*program, "--help", "-m", "two words", ""]
    direct = project.python(*options, *arguments)
    launched = project.python(*options, "-m", "amp_shim", *arguments)
    assert "KeyError" in direct.stderr
    assert (launched.returncode, launched.stdout) == (direct.returncode, direct.stdout)
    assert launched.stderr.endswith(direct.stderr)


@pytest.mark.skipif(sys.platform == "win32", reason="no exec")
def test_a_signal_to_the_launcher_reaches_the_program(project):
    # The program signals the process id that the launcher was started with.
    project.write({"train.py": "import os, sys; os.kill(int(sys.argv[1]), 15); print('alive')"})
    start = "import os, sys; os.execv(sys.executable, [*sys.argv[1:], str(os.getpid())])"
    result = project.python("-c", start, sys.executable, "-m", "amp_shim", "train.py")
    assert (result.returncode, result.stdout) == (-signal.SIGTERM, "")


WORKER = """
    import torch.multiprocessing as mp

    def work(rank):
        from apex import amp
        print("worker has", amp.__name__, flush=True)

    if __name__ == "__main__":
        mp.spawn(work)
"""


def test_mp_spawn(project):
    project.write({"train.py": WORKER})
    result = project.hooked("train.py")
    assert (result.returncode, result.stdout) == (0, "worker has amp_shim.amp\n"), result.stderr


@pytest.mark.parametrize("launcher", ["torch.distributed.run", "torch.distributed.launch"])
def test_each_worker_gets_apex_and_its_rank(project, launcher):
    script = """
        import argparse, pathlib, apex

        parser = argparse.ArgumentParser()
        parser.add_argument("--local_rank", type=int, default=-1)
        pathlib.Path(f"rank {parser.parse_args().local_rank}").write_text(apex.__file__)
    """
    project.write({"train.py": script})
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = project.hooked("-m", launcher, *rendezvous, "--nproc-per-node=2", "train.py")
    assert result.returncode == 0, result.stderr
    found = {path.name: "amp_shim" in path.read_text() for path in project.folder.glob("rank *")}
    assert found == {"rank 0": True, "rank 1": True}


@pytest.mark.parametrize("arguments", [[], ["-m"], ["--fp16", "train.py"], ["--local-rank=0"]])
def test_bad_usage(arguments, capsys):
    assert command.main(arguments) == 2
    assert capsys.readouterr().err.startswith("usage:")


def test_help(capsys):
    assert command.main(["--help"]) == 0
    assert "-m MODULE" in capsys.readouterr().out


def test_refuses_an_interpreter_that_would_ignore_the_hook(monkeypatch, capsys):
    monkeypatch.setattr(command, "_become", None)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "flags", SimpleNamespace(no_site=1))
        status = command.main(["train.py"])
    assert status == 2
    assert "amp_shim.install()" in capsys.readouterr().err


@pytest.fixture
def started(project, monkeypatch):
    """The command that the launcher would turn into."""
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(sys, "orig_argv", ["python", "amp-shim"])
    monkeypatch.setattr(command, "_become", lambda line: line)
    return command.main


def test_rank_from_torch_distributed_launch_goes_to_the_script(started):
    arguments = ["--local-rank=1", "-m", "train", "--fp16"]
    assert started(arguments) == [sys.executable, "-m", "train", "--local-rank=1", "--fp16"]


@pytest.mark.parametrize(
    ("name", "files", "start"),
    [
        ("run.sh", {"run.sh": "python train.py"}, ["bash"]),
        ("run.sh", {"run.sh": "#!/bin/sh -e\r\n"}, ["/bin/sh", "-e"]),
        ("bin/run", {"bin/run": "#!/usr/bin/env zsh\n"}, ["/usr/bin/env", "zsh"]),
        ("train", {"train": "#!/usr/bin/python2\n"}, [sys.executable]),
        ("train", {"train": "import apex"}, [sys.executable]),
        ("train", {"train/__main__.py": ""}, [sys.executable]),
        ("absent.py", {}, [sys.executable]),
        ("make", {"make/rules.mk": ""}, []),
        ("torchrun", {}, []),
    ],
)
def test_what_runs_a_program(project, started, name, files, start):
    project.write(files)
    assert started([name, "a b"]) == [*start, name, "a b"]


@pytest.mark.skipif(sys.platform == "win32", reason="no bash")
def test_shell_script_gets_apex_its_arguments_and_its_exit_status(project):
    project.write(
        {
            "run.sh": """
                "$1" -c 'import apex; print("amp_shim" in apex.__file__)'
                yes | head -n 1
                exit 7
            """
        }
    )
    result = project.python("-m", "amp_shim", "bash", "run.sh", sys.executable)
    assert (result.returncode, result.stdout) == (7, "True\ny\n")
    assert "Broken pipe" not in result.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="no bash")
@pytest.mark.parametrize(
    "line",
    [
        "export PYTHONPATH=.; {python} train.py",
        "unset PYTHONPATH; PATH=/nowhere {python} -I train.py",
        "env PYTHONPATH=src {python} start.py",
    ],
)
def test_a_command_that_replaces_pythonpath_keeps_the_hook(project, line):
    start = """
        import os, subprocess, sys

        subprocess.run([sys.executable, "train.py"], env={**os.environ, "PYTHONPATH": "."})
    """
    script = line.format(python=shlex.quote(sys.executable))
    train = "import apex; print('amp_shim' in apex.__file__)"
    project.write({"run.sh": script, "start.py": start, "train.py": train})
    result = project.python("-m", "amp_shim", "run.sh")
    assert result.stdout == "True\n", result.stderr


def test_options_go_to_each_process_and_not_to_the_program(started, capsys):
    os.environ.pop("AMP_SHIM_COMMAND", None)
    assert started(["--save-memory", "--cpu", "make", "--cpu", "a b"]) == ["make", "--cpu", "a b"]
    assert (os.environ["AMP_SHIM_CPU"], os.environ["AMP_SHIM_SAVE_MEMORY"]) == ("1", "1")
    assert os.environ["AMP_SHIM_COMMAND"] == "make --cpu 'a b'"
    started(["--cpu", "make"])
    assert capsys.readouterr().err.count("short checks") == 1


def test_command_that_does_not_exist(project):
    result = project.python("-m", "amp_shim", "no-such-command")
    assert result.returncode == 127
    assert result.stderr == "amp_shim: cannot run 'no-such-command': No such file or directory\n"


def test_console_script_is_declared():
    settings = configparser.ConfigParser()
    settings.read(Path(__file__).parents[2] / "setup.cfg")
    scripts = settings["options.entry_points"]["console_scripts"]
    assert f"amp-shim = {command.__name__}:{command.main.__name__}" in scripts


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("python -m amp_shim", []),
        ("python -X dev -O -mamp_shim", ["-X", "dev", "-O"]),
        ("python -Bum amp_shim", ["-Bu"]),
        ("python -umamp_shim", ["-u"]),
        ("python -u wrapper.py", []),
    ],
)
def test_interpreter_options_are_passed_on(line, options):
    assert command._interpreter_options([*line.split(), "train.py", "-m"], 2) == options
