"""Whatever the command does, the user's files stay as they are and no process outlives it."""

import os
import sys
from pathlib import Path

import pytest

from codemods.verify import supervisor
from codemods.verify.records import CannotRun
from codemods.verify.runs import Runner, Variant
from codemods.verify.sandbox import Sandbox

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="verify needs Linux")


@pytest.fixture
def project(tmp_path):
    files = ["project/code.py", "project/out/last.pt", "project/train.log", "disk/runs/last.pt"]
    for name in [*files, "disk/best/best.pt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("'mine'")
    (tmp_path / "project/runs").symlink_to(tmp_path / "disk/runs")
    (tmp_path / "project/best.pt").symlink_to(tmp_path / "disk/best/best.pt")
    (tmp_path / "project/latest").symlink_to("out")
    return tmp_path / "project"


@pytest.fixture(params=["overlay", "links", "links without Landlock"])
def sandbox(request, project, monkeypatch):
    sandbox = Sandbox(project)
    if request.param == "overlay" and not sandbox.uses_overlay:
        pytest.skip("no overlay mounts here")
    if request.param == "links" and not supervisor.has_landlock():
        pytest.skip("no Landlock here")
    if request.param == "links without Landlock":
        monkeypatch.setattr(supervisor, "has_landlock", lambda: False)
    sandbox.uses_overlay = request.param == "overlay"
    return sandbox


def run(sandbox, *command, timeout=None):
    changes = {"code.py": b"print('changed')"}
    runner = Runner(sandbox, command, sandbox.project, 1, 0, timeout, changes, lambda *_: None)
    return runner(Variant("run", changes))


def contents(project):
    paths = project.parent.rglob("*")
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def test_python_sees_its_own_writes_and_the_user_does_not(sandbox, project):
    before = contents(project)
    script = """
import os, pathlib, shutil
open("out/last.pt", "a").write(" and more")
for name in ("runs/last.pt", "best.pt", "code.py", "out/new.pt"):
    pathlib.Path(name).write_text("new")
os.replace("out/new.pt", "train.log")
print(open("latest/last.pt").read(), open("runs/last.pt").read())
shutil.rmtree("out")
"""

    assert run(sandbox, sys.executable, "-c", script).output == "'mine' and more new"
    assert contents(project) == before


@pytest.mark.parametrize(
    "change", ["open(PATH, 'w')", "os.remove(PATH)", "shutil.rmtree(os.path.dirname(PATH))"]
)
def test_an_absolute_path_in_the_code_changes_nothing(sandbox, project, change):
    before = contents(project)
    path = os.fsencode(project / "out/last.pt").hex()

    done = run(
        sandbox,
        sys.executable,
        "-c",
        f"import os, shutil; PATH = bytes.fromhex('{path}'); {change}",
    )

    assert contents(project) == before
    assert sandbox.uses_overlay or "does not let the command change" in done.output


@pytest.mark.parametrize(
    "change",
    [
        "open('../other/last.pt', 'wb')",
        "open('../other/latest', 'wb')",
        "open('../other/new', 'w'); os.replace('../other/new', '../other/last.pt')",
        "os.remove('../other/last.pt')",
        "shutil.rmtree('../other')",
        "sys.audit('torch.save', '../other/weights')",
    ],
)
def test_a_checkpoint_outside_the_project_is_kept(sandbox, project, change):
    other = project.parent / "other"
    other.mkdir()
    (other / "latest").symlink_to("last.pt")
    for name in ("last.pt", "weights"):
        (other / name).write_text("mine")

    code = f"import os, shutil, sys; {change.replace('..', str(project.parent))}"
    done = run(sandbox, sys.executable, "-c", code)

    assert "does not let the command change" in done.output
    assert [(other / name).read_text() for name in ("last.pt", "weights")] == ["mine", "mine"]


def test_logs_and_new_checkpoints_outside_the_project_are_written(sandbox, project):
    other = project.parent / "other"
    other.mkdir()
    (other / "log.txt").write_text("old")
    names = [str(other / name) for name in ("log.txt", "new.pt", "new.pt")]

    run(sandbox, sys.executable, "-c", f"for name in {names}: open(name, 'w').write('new')")

    assert [Path(name).read_text() for name in names] == ["new"] * 3


def test_a_shell_changes_nothing(sandbox, project):
    if not sandbox.is_enforced:
        pytest.skip("only Python's writes are held back")
    (project / "run.sh").write_text(
        "cp code.py out/last.pt; cp code.py runs/last.pt; cp code.py best.pt\n"
        f"rm -rf {project}/out; echo new > train.log; cat train.log\n"
    )
    before = contents(project)

    assert run(sandbox, "sh", "run.sh").output.endswith("new")
    assert contents(project) == before


def test_data_is_not_copied(sandbox, project):
    (project / "data.bin").write_bytes(bytes(2**20))
    with sandbox.view({}) as view:
        files = [path for path in view.scratch.rglob("*") if not path.is_symlink()]
        assert {path.name for path in files if path.is_file()} <= {"code.py", "train.log"}

    assert run(sandbox, "wc", "-c", "data.bin").output == "1048576 data.bin"


def test_the_changed_source_runs_however_it_is_reached(sandbox, project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(project))
    (project / "run.sh").write_text(f"{sys.executable} {project}/code.py")

    assert run(sandbox, sys.executable, str(project / "code.py")).output == "changed"
    assert run(sandbox, "sh", "-c", f"cd /; {sys.executable} -m code").output == "changed"
    expected = "changed" if sandbox.uses_overlay else "Use a path relative to the current folder."
    assert run(sandbox, "sh", "run.sh").output.endswith(expected)


def test_no_process_is_left_even_in_a_session_of_its_own(project):
    detach = "setsid sh -c 'trap \"\" TERM; echo $$; exec sleep 600' & sleep 600 & echo $!"

    with pytest.raises(CannotRun, match="took more than 2 seconds") as raised:
        run(Sandbox(project), "sh", "-c", f"({detach}); sleep 600", timeout=2)

    pids = raised.value.output.split()
    assert len(pids) == 2
    assert [pid for pid in pids if Path("/proc", pid).exists()] == []
