"""A write happens whole or not at all, for a file and for a group of files."""

import errno
import os
import signal

import pytest

from codemods.engine import passes as engine
from tests.toy_rules import PAIR

PAIRED = {"main.py": b"prepare()\nimport other\npaired()\n", "other.py": b"partnered()\n"}


def fail_once(monkeypatch, name, call, action):
    """Do `action` before the nth call of a function of `os`."""
    real, calls = getattr(os, name), []

    def wrapper(*arguments, **options):
        calls.append(None)
        if len(calls) == call:
            action()
        return real(*arguments, **options)

    monkeypatch.setattr(os, name, wrapper)


def full_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_group_is_written_and_leaves_nothing_behind(folder):
    folder.write(PAIR)
    assert folder.run(".").exit_code == 0
    assert folder.snapshot() == PAIRED


def test_mode_stays_and_time_moves_on(folder):
    folder.write({"a.py": "old()\n", "b.py": "fine()\n"})
    os.chmod("a.py", 0o751)
    for name in ("a.py", "b.py"):
        os.utime(name, (1, 1))
    folder.run(".")
    assert os.stat("a.py").st_mode & 0o777 == 0o751
    assert os.stat("a.py").st_mtime > 1
    assert os.stat("b.py").st_mtime == 1


def test_writes_go_through_links(folder):
    folder.write({"../outside.py": "old()\n", "real.py": "old()\n"})
    for link, target in {"a.py": "../outside.py", "b.py": "real.py", "c.py": "gone.py"}.items():
        os.symlink(target, link)
    os.symlink(".", "loop")
    result = folder.run(".")
    assert "Checked 2 files, changed 2" in result.stdout
    assert all(map(os.path.islink, ["a.py", "b.py"]))
    assert folder.read("../outside.py") == folder.read("real.py") == "new()\n"


def test_an_import_through_a_link_means_the_real_file(folder):
    folder.write({"main.py": PAIR["main.py"], "lib/real.py": PAIR["other.py"]})
    os.symlink("lib/real.py", "other.py")
    assert folder.run(".").exit_code == 0
    assert folder.read("lib/real.py") == "partnered()\n"


def test_a_read_only_file_holds_back_its_group_alone(folder):
    folder.write({**PAIR, "z.py": "old()\n"})
    os.chmod("other.py", 0o444)
    before = folder.snapshot()
    result = folder.run(".")
    assert folder.snapshot() == {**before, "z.py": b"new()\n"}
    assert result.exit_code == 2
    assert "other.py:1: error: is read-only" in result.stderr
    assert "main.py:1: error: was left as it is" in result.stderr
    assert "To fix by hand:\n  main.py:2:1: TEST003" in result.stdout
    assert "paired" not in result.stdout


@pytest.mark.parametrize(
    ("name", "call"), [*(("fsync", n) for n in (1, 2, 3, 4)), ("replace", 1), ("replace", 2)]
)
def test_a_failure_at_any_step_leaves_the_group_as_it_was(folder, monkeypatch, name, call):
    folder.write(PAIR)
    before = folder.snapshot()
    fail_once(monkeypatch, name, call, full_disk)
    result = folder.run(".")
    assert result.exit_code == 2
    assert "No space left" in result.stderr
    assert folder.snapshot() == before


def test_the_old_text_is_kept_if_even_the_way_back_fails(folder, monkeypatch):
    folder.write(PAIR)
    fail_once(monkeypatch, "replace", 2, full_disk)
    fail_once(monkeypatch, "replace", 3, full_disk)
    errors = folder.run(".").stderr
    [backup] = set(folder.snapshot()) - set(PAIR)
    assert f"without its group, and its old text is in {backup}" in errors
    assert folder.read(backup) == PAIR["main.py"]


@pytest.mark.parametrize(("name", "call"), [("fsync", 1), ("replace", 2)])
def test_ctrl_c_waits_for_the_group(folder, monkeypatch, name, call):
    folder.write(PAIR)
    fail_once(monkeypatch, name, call, lambda: signal.raise_signal(signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        result = folder.run(".")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert folder.snapshot() == PAIRED
    assert result.exit_code == 130
    assert "Changed files:\n  main.py\n  other.py (paired)\n" in result.stdout
    assert result.stderr == "Interrupted. The run changed 2 files: main.py, other.py.\n"


@pytest.mark.parametrize("name", PAIR)
def test_a_file_saved_while_its_group_is_staged_is_not_overwritten(folder, monkeypatch, name):
    folder.write(PAIR)
    expected = {**folder.snapshot(), name: b"saved()\n"}
    fail_once(monkeypatch, "fsync", 4, lambda: folder.write({name: "saved()\n"}))
    assert f"{name}:1: error: changed on disk" in folder.run(".").stderr
    assert folder.snapshot() == expected


def test_a_file_saved_during_the_run_is_not_overwritten(folder, monkeypatch):
    def migrate_while_the_user_saves(*arguments, real=engine.migrate, **options):
        result = real(*arguments, **options)
        folder.write({"a.py": "old()\nnew_work()\n"})
        return result

    monkeypatch.setattr(engine, "migrate", migrate_while_the_user_saves)
    folder.write({"a.py": "old()\n"})
    assert "changed on disk" in folder.run(".").stderr
    assert folder.read("a.py") == "old()\nnew_work()\n"


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_named_pipe_is_never_opened(folder):
    os.mkfifo("pipe.py")
    assert folder.run(".").exit_code == 0
    assert "not a regular file" in folder.run("pipe.py").stderr
