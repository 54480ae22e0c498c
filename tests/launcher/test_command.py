import signal
import sys
from types import SimpleNamespace

import pytest

from amp_shim.launcher import command, notes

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
    import sys
    import torch.multiprocessing as mp

    def work(rank):
        from apex import amp
        print("worker has", amp.__name__, flush=True)

    if __name__ == "__main__":
        work(0) if sys.argv[1] == "alone" else mp.spawn(work)
"""


def test_mp_spawn(project):
    project.write({"train.py": WORKER})
    result = project.hooked("train.py", "spawn")
    assert (result.returncode, result.stdout) == (0, "worker has amp_shim.amp\n"), result.stderr


def test_torchrun(project):
    project.write({"train.py": WORKER})
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = project.hooked("-m", "torch.distributed.run", *rendezvous, "train.py", "alone")
    assert (result.returncode, result.stdout) == (0, "worker has amp_shim.amp\n"), result.stderr


def test_view_error_gets_the_command_that_fixes_it(project):
    project.write(
        {
            "my model/layers.py": """
                import torch

                def forward():
                    first, _ = torch.ones(2, requires_grad=True).clone().split(1)
                    torch.nn.functional.relu(first, inplace=True)
            """,
            "my model/train.py": """
                import sys, layers

                sys.excepthook = lambda kind, error, frames: print(error, file=sys.stderr)
                layers.forward()
            """,
        }
    )
    result = project.hooked("my model/train.py")
    assert result.returncode == 1
    assert "is a view and is being modified inplace" in result.stderr.partition("amp_shim: ")[0]
    assert result.stderr.endswith(
        f"amp-migrate --select VIEW '{project.folder}/my model/layers.py'\n"
    )


def test_other_in_place_errors_get_no_note():
    error = RuntimeError("a view of a leaf Variable is being used in an in-place operation.")
    assert notes.explain_view_error(error) is None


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
        patch.setattr(sys, "flags", SimpleNamespace(ignore_environment=1, no_site=0))
        status = command.main(["train.py"])
    assert status == 2
    assert "amp_shim.install()" in capsys.readouterr().err


def test_rank_from_torch_distributed_launch_goes_to_the_script():
    arguments = ["--local-rank=1", "-m", "train", "--fp16"]
    assert command._program(arguments) == ["-m", "train", "--local-rank=1", "--fp16"]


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
