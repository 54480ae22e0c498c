"""Whatever the command does, the user's files stay as they are and no process outlives it."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import pytest

from codemods.verify.records import CannotRun
from codemods.verify.runs import Runner, Variant
from codemods.verify.sandbox import landlock, view
from codemods.verify.sandbox.view import Sandbox

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="verify needs Linux")

FILES = """project/code.py project/out/last.pt project/train.log disk/runs/last.pt disk/best/best.pt
archive/first/best.pt other/model.pkl other/deep/down/notes.txt""".split()
LINKS = {
    "project/runs": "{}/disk/runs",
    "project/best.pt": "{}/disk/best/best.pt",
    "project/latest": "out",
    "disk/runs/latest": "{}/archive/first",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    top = tmp_path / "a b"
    for name in FILES:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text("'mine'")
    for name, target in LINKS.items():
        (top / name).symlink_to(target.format(top))
    monkeypatch.chdir(top / "project")
    return top / "project"


@pytest.fixture(params=["overlay", "user namespace", "landlock"])
def method(request, project, monkeypatch):
    """The last is a default Docker container."""
    if request.param == "user namespace":
        start_under(monkeypatch, "unshare", "--user", "--map-root-user")
    if request.param == "landlock":
        return "landlock" if landlock.version() else "none"
    if not (found := Sandbox(project, []).method).startswith("overlay"):
        pytest.skip("no overlay mounts here")
    return found


def start_under(monkeypatch, *prefix):
    if not shutil.which(prefix[0]):
        pytest.skip(f"no {prefix[0]} here")
    popen = subprocess.Popen
    monkeypatch.setattr(view.subprocess, "Popen", lambda args, **kw: popen([*prefix, *args], **kw))


def run(method, *command, timeout=None):
    changes = {"code.py": b"print('changed')", "new/added.py": b"print('added')"}
    sandbox = Sandbox(Path.cwd(), command)
    sandbox.method = method or sandbox.method
    return Runner(sandbox, 1, 0, timeout, changes, lambda *_: None)(Variant("run", changes))


def python(method, code, *arguments):
    return run(method, sys.executable, "-c", f"import os, shutil, sys\n{code}", *arguments).output


def contents(project):
    return {
        path: (path.is_file() and path.read_bytes(), path.stat().st_mtime_ns, path.stat().st_mode)
        for path in project.parent.rglob("*")
    }


@pytest.fixture(autouse=True)
def nothing_changes(project):
    """A test that adds files of its own calls this afterwards."""
    before = contents(project)
    yield lambda: before.update(contents(project))
    assert contents(project) == before


def test_python_sees_its_own_writes(method):
    script = """
import pathlib
open("out/last.pt", "a").write(" and more")
for name in ("runs/last.pt", "runs/latest/best.pt", "best.pt", "code.py", "out/new.pt"):
    pathlib.Path(name).write_text("new")
os.replace("out/new.pt", "train.log")
os.chmod("../other/model.pkl", 0o600)
open("../other/deep/down/notes.txt", "a").write("!")
for name in ("latest/last.pt", "../archive/first/best.pt", "../other/deep/down/notes.txt"):
    print(open(name).read())
shutil.rmtree("out")
shutil.rmtree("../other/deep")
print(os.listdir("../other"))
"""
    assert python(method, script) == "'mine' and more\nnew\n'mine'!\n['model.pkl']"


def test_the_layers_can_be_kept_in_memory(project):
    if not Sandbox(project, []).method.startswith("overlay"):
        pytest.skip("no overlay mounts here")

    assert run("overlay in memory", "sh", "-c", "echo x > best.pt; cat best.pt").output == "x"


def test_python_is_held_back_without_the_kernels_help():
    assert python("none", "print(open('runs/latest/best.pt', 'w').write('new'))") == "3"


def test_a_folder_can_be_moved_aside(method):
    script = """
import pathlib
os.rename("out", "out.bak")
os.makedirs("out")
pathlib.Path("../other/deep").rename("../other/old")
open("../other/old/down/notes.txt", "a").write("!")
print(os.listdir("out"), os.listdir("out.bak"), open("../other/old/down/notes.txt").read())
"""
    assert python(method, script) == "[] ['last.pt'] 'mine'!"


def test_a_run_does_not_see_what_the_one_before_wrote(method, project):
    script = "print(os.path.exists(p := sys.argv[1] + '/cache'), open(p, 'w').write('x'))"

    outputs = [python(method, script, str(project.parent / "other")) for _ in range(2)]

    assert outputs == ["False 1", "False 1"]


def test_a_cache_in_the_home_folder_is_discarded(method, project, monkeypatch):
    monkeypatch.setenv("HOME", str(project.parent / "other"))

    assert python(method, "print(os.makedirs(os.path.expanduser('~/deep/cache/hub')))") == "None"


@pytest.mark.parametrize("name", ["project/out/last.pt", "other/model.pkl"])
def test_an_absolute_path_in_the_code_is_discarded_or_refused(method, project, name):
    script = f"""
path = bytes.fromhex("{os.fsencode(project.parent / name).hex()}")
for change in ("open(path + b'.new', 'w')", "open(path, 'w')", "os.remove(path)",
               "shutil.rmtree(os.path.dirname(path))"):
    try:
        eval(change)
        print("done")
    except PermissionError as error:
        print(error.strerror)
"""
    refusal = "amp-migrate verify cannot discard a write here on this system"

    assert set(python(method, script).splitlines()) == {"done" if "overlay" in method else refusal}


def test_a_shell_changes_nothing(method, project, nothing_changes):
    if method == "none":
        pytest.skip("only Python's writes are held back")
    (project / "run.sh").write_text(
        "for to in out/last.pt runs/last.pt runs/latest/best.pt best.pt ../other/model.pkl; do\n"
        "  cp code.py $to\n"
        "done\n"
        f"cp code.py '{project}/../other/new'; mkdir '{project}/new folder'\n"
        f"rm -rf '{project}/out'; echo new > train.log; cat train.log\n"
    )
    nothing_changes()

    assert run(method, "sh", "run.sh").output.endswith("new")


def test_a_cache_beside_a_large_data_set(method, project, nothing_changes):
    (project / "data").mkdir()
    for index in range(1000):
        (project / "data" / f"{index}.jpg").touch()
    nothing_changes()
    script = """
sys.audit("torch.save", "data/features.pt")
import ctypes
print(ctypes.CDLL(None).creat(b"data/features.pt", 0o644) > 0, len(os.listdir("data")))
"""
    assert python(method, script) == "True 1001"


@pytest.mark.parametrize("depth", [1, 2])
def test_a_volume_inside_the_project(project, monkeypatch, depth):
    """In a second user namespace the volume is locked, and no overlay may hide it."""
    unshare = ["unshare", "--user", "--map-root-user", "--mount"]
    mount = 'mount -t tmpfs none out && echo volume > out/data && "$@" && cat out/data'
    start_under(monkeypatch, *unshare, "sh", "-c", mount, "sh", *unshare * (depth - 1))
    if not Sandbox(project, []).method.startswith("overlay"):
        pytest.skip("no overlay mounts here")

    done = run(None, "sh", "-c", "cat out/data code.py; echo; echo x | tee out/data train.log")

    assert done.output.split() == ["volume", "print('changed')", "x", "volume"]


def test_shared_memory_is_usable_and_left_clean(method):
    name = f"amp-shim-test-{uuid.uuid4().hex}"
    script = f"""
import ctypes, multiprocessing, _posixshmem, mmap, time
open("/dev/shm/{name}-python", "w").write("x")
for name in ("/{name}-mapped", f"/torch_{{os.getpid()}}_{name}_0"):
    handle = _posixshmem.shm_open(name, os.O_CREAT | os.O_RDWR)
os.ftruncate(handle := _posixshmem.shm_open("/{name}-mapped", os.O_RDWR), 8)
kept = mmap.mmap(handle, 8)
print(multiprocessing.Value("i", 7).value)
time.sleep(600)
"""
    with pytest.raises(CannotRun) as raised:
        run(method, sys.executable, "-c", f"import os\n{script}", timeout=5)

    assert raised.value.output == "7"
    assert list(Path("/dev/shm").glob(f"*{name}*")) == []


def test_a_servers_socket_can_be_reached(method):
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{folder}/socket")
        server.listen()
        script = "import socket; print(socket.socket(socket.AF_UNIX).connect_ex(sys.argv[1]))"

        assert python(method, script, f"{folder}/socket") == "0"


def test_the_changed_source_runs_however_it_is_reached(
    method, project, monkeypatch, nothing_changes
):
    monkeypatch.setenv("PYTHONPATH", str(project))
    (project / "run.sh").write_text(f"{sys.executable} '{project}/code.py'")
    nothing_changes()

    done = run(method, sys.executable, str(project / "code.py"))

    assert (done.output, done.lines) == ("changed", {"code.py": {1}})
    assert run(method, "sh", "-c", f"cd /; {sys.executable} -m new.added").output == "added"
    expected = "changed" if "overlay" in method else "Use a path relative to the current folder."
    assert run(method, "sh", "run.sh").output.endswith(expected)


def test_no_process_is_left_even_in_a_session_of_its_own():
    detach = "setsid sh -c 'trap \"\" TERM; echo $$; exec sleep 600' & sleep 600 & echo $!"

    with pytest.raises(CannotRun, match="took more than 2 seconds") as raised:
        run(None, "sh", "-c", f"({detach}); sleep 600", timeout=2)

    pids = raised.value.output.split()
    assert len(pids) == 2
    assert [pid for pid in pids if Path("/proc", pid).exists()] == []
