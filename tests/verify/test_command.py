"""The whole command, with real processes."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from codemods.cli import main
from codemods.verify.sandbox import landlock
from codemods.verify.sandbox.view import Sandbox
from tests.devices import CUDA
from tests.verify.scripts import APEX, FP32, NATIVE, ON_CUDA, edited

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="verify needs Linux")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    folder = tmp_path / "my project"
    folder.mkdir()
    (folder / "train.py").write_text(APEX)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    return folder


def verify(*arguments):
    return CliRunner().invoke(main, ["verify", "--unprotected", *arguments])


def commit():
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Start"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)


def test_two_ranks_through_a_shell_script(project):
    script = edited(
        APEX,
        (
            "for index in",
            "torch.distributed.init_process_group('gloo')\n"
            "model = nn.parallel.DistributedDataParallel(model)\n"
            "torch.save(model.state_dict(), 'last.pt')\nfor index in",
        ),
    )
    (project / "train.py").write_text(script)
    (project / "last.pt").write_text("mine")
    (project / "run.sh").write_text(
        "PYTHONPATH=. python -m torch.distributed.run --nproc-per-node 2 "
        "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 train.py\n"
    )

    done = verify("--device-type", "cpu", "--steps", "3", "--format", "json", "--", "sh", "run.sh")

    assert done.exit_code == 0, done.output
    steps = json.loads(done.stdout)["runs"]["after"]["steps"]
    assert [step["rank"] for step in steps] == [0, 0, 0, 1, 1, 1]
    assert steps[0]["losses"] != steps[3]["losses"]
    assert steps[0]["gradient_norm"] == steps[3]["gradient_norm"]
    assert (project / "train.py").read_text() == script
    assert (project / "last.pt").read_text() == "mine"


@pytest.mark.parametrize("device", [CUDA])
def test_dropout_masks_do_not_depend_on_the_dtype(project, device):
    on_device = ("\nmodel = ", f"\ntorch.set_default_device({device!r})\nmodel = ")
    (project / "train.py").write_text(edited(APEX, ('"O1"', '"O2"'), on_device))
    commit()
    (project / "train.py").write_text(edited(NATIVE, ('"cpu"', '"cuda"'), on_device))

    done = verify(
        "--before", "HEAD", "--steps", "8", "--format", "json", "--", "python", "train.py"
    )

    assert done.exit_code == 0, done.output
    before, after = (json.loads(done.stdout)["runs"][run]["steps"] for run in ("before", "after"))
    assert after[0]["losses"] == pytest.approx(before[0]["losses"], rel=2e-3)


def test_a_cuda_script_is_verified_with_or_without_a_gpu(project):
    (project / "train.py").write_text(edited(APEX, ('"O1"', '"O2"'), *ON_CUDA))

    done = verify("--opt-level", "O1", "--steps", "3", "--", "python", "train.py")

    said = " ".join(done.stdout.split())
    assert said.startswith("Same. Over 3 steps, with a forced overflow"), done.output
    assert "ran at O1 because of --opt-level O1" in said
    assert ("There is no GPU here" in said) != torch.cuda.is_available()


def test_the_migrations_options_add_mixed_precision(project):
    (project / "train.py").write_text(FP32)
    options = ["--add-amp", "--dtype", "bfloat16", "--device-type", "cpu", "--steps", "3"]

    done = verify(*options, "--", "python", "-m", "train")

    assert done.exit_code == 0, done.output
    assert "The change adds mixed precision, in bfloat16." in done.stdout


def test_a_revision_against_a_wrong_edit_by_hand(project):
    commit()
    (project / "train.py").write_text(edited(NATIVE, ("float16)", "float16, enabled=False)")))

    done = verify("--before", "HEAD", "--plot", "runs.png", "--", "python", "train.py")

    assert done.exit_code == 1, done.output
    assert done.stdout.startswith(
        "Different. The runs part at step 1, in the dtype:\n"
        "  float16 before, float32 after\n  in Sequential.0\n  at train.py:24\n"
    )
    assert done.stderr.startswith("Running `python train.py` several times")
    assert (project / "runs.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["python", "train.py"], "Give the training command after --"),
        (["--before", "HEAD", "--to", "shim", "--", "true"], "--to has no use"),
        (["--before", "HEAD", "--", "true"], "nothing to compare"),
        (["--before", "nowhere", "--", "true"], "nowhere"),
        (["--select", "VIEW", "--", "true"], "would change nothing"),
        (["--no-such-option", "--", "true"], "No such option"),
        (["python", "--", "true"], "python"),
        (["--plot", "runs.txt", "--", "true"], "ends in .png"),
        (["--", "no-such-program"], "No such file or directory: 'no-such-program'"),
        (["--", "sh", "-c", r"printf 'a\033[2Jb'; exit 3"], r"a\x1b[2Jb"),
    ],
)
def test_what_cannot_run_exits_with_2_and_says_why(arguments, message):
    commit()

    done = verify(*arguments)

    assert done.exit_code == 2
    assert message in done.output


def test_a_system_that_cannot_protect_the_files_is_refused(monkeypatch):
    monkeypatch.setattr(Sandbox, "_works", lambda *_: False)
    monkeypatch.setattr(landlock, "version", lambda: 0)

    done = CliRunner().invoke(main, ["verify", "--", "sh", "-c", "echo > train.py"])

    assert (done.exit_code, Path("train.py").read_text()) == (2, APEX)
    assert "--unprotected" in done.stdout


def test_without_overlays_checkpoints_are_kept_or_the_write_fails(tmp_path, project, monkeypatch):
    monkeypatch.setattr(Sandbox, "_works", lambda *_: False)
    (tmp_path / "last.pkl").write_text("mine")
    saves = f"torch.save(1, '../last.pkl')\ntorch.save(1, {str(tmp_path / 'last.pkl')!r})\n"
    (project / "train.py").write_text(edited(APEX, ("for index in", f"{saves}for index in")))

    done = verify("--", "python", "train.py")

    assert (done.exit_code, (tmp_path / "last.pkl").read_text()) == (2, "mine")
    assert f"cannot discard a write here on this system: '{tmp_path}/last.pkl'" in done.stdout
    assert "by a relative path" in " ".join(done.stdout.split())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupt_leaves_nothing_behind(tmp_path, number):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    command = ["sh", "-c", "setsid sleep 600 & echo pid $! >&2; wait"]

    def pids():
        logs = (path.read_text() for path in scratch.glob("*/shared/output"))
        return [log.split()[1] for log in logs if log.endswith("\n")]

    with subprocess.Popen(
        ["amp-migrate", "verify", "--unprotected", "--", *command],
        env={**os.environ, "TMPDIR": str(scratch)},
        start_new_session=True,
    ) as process:
        wait_until(pids)
        sleeper = Path("/proc", *pids())
        os.killpg(process.pid, number)

    if number == signal.SIGKILL:
        wait_until(lambda: not sleeper.exists())
    else:
        assert (process.returncode, sleeper.exists(), os.listdir(scratch)) == (130, False, [])


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
