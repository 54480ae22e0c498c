"""A program that runs one command apart from the user's files, and ends all that it started.

``python -I supervisor.py SPEC``, where SPEC is JSON. The command lasts until it exits or our
standard input closes, which also happens if ``verify`` itself is killed. Linux only.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_REC, _MS_SLAVE = 0x4000, 0x80000
_PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 36, 38
_LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT = 444, 445, 446
_WRITE, _REMOVE, _MOVE, _TRUNCATE = 0x2, 0x30, 0x2000, 0x4000
_CANNOT_START = 127


def main(spec: dict[str, Any]) -> int:
    try:
        # Orphans now become our children, even those that left the process group.
        _call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        if spec["overlays"]:
            _mount_overlays(spec["overlays"])
        if spec["read_only"]:
            _forbid_writes([Path(path) for path in spec["read_only"]])
        child = subprocess.Popen(spec["command"], cwd=spec["cwd"], stdin=subprocess.DEVNULL)
    except OSError as error:
        print(error, file=sys.stderr)
        return _CANNOT_START
    # The command may signal its whole process group, as `trap 'kill 0' EXIT` does.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    while child.poll() is None and not select.select([sys.stdin], [], [], 0.05)[0]:
        pass
    status = child.returncode or 0
    _kill_descendants()
    return status if status >= 0 else 128 - status


def _kill_descendants() -> None:
    """Parents die first, so that a shell script never goes on to its next line."""
    with contextlib.suppress(ChildProcessError):
        while True:
            for pid in _children():
                os.kill(pid, signal.SIGKILL)
            os.wait()


def _children() -> Iterator[int]:
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                yield int(stat.parent.name)


def _mount_overlays(overlays: dict[str, str]) -> None:
    """Cover each folder, for this process and its children alone, so that writes go to a layer."""
    user, group, options = os.getuid(), os.getgid(), ""
    try:
        _call("unshare", _CLONE_NEWNS)
    except PermissionError:
        _call("unshare", _CLONE_NEWNS | _CLONE_NEWUSER)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        options = ",userxattr"
    _call("mount", None, b"/", None, _MS_REC | _MS_SLAVE, None)
    for folder, layer in overlays.items():
        os.chdir(folder)
        os.mkdir(f"{layer}.work")
        layers = f"lowerdir=.,upperdir={layer},workdir={layer}.work{options}"
        _call("mount", b"overlay", os.fsencode(folder), b"overlay", 0, os.fsencode(layers))


def has_landlock() -> bool:
    """Version 3 is the first that can forbid truncation."""
    return bool(ctypes.CDLL(None).syscall(_LANDLOCK_CREATE, None, 0, 1) >= 3)


def _forbid_writes(protected: list[Path]) -> None:
    """Landlock can only allow, so allow all that lies beside the way to each protected path."""
    rights = _WRITE | _REMOVE | _MOVE | _TRUNCATE
    rules = _call("syscall", _LANDLOCK_CREATE, struct.pack("Q", rights), 8, 0)
    above = {parent for path in protected for parent in path.parents}
    for folder in above:
        if any(folder.is_relative_to(path) for path in protected):
            continue
        for entry in folder.glob("*"):
            if entry in above or entry in protected or entry.is_symlink():
                continue
            with contextlib.suppress(OSError):
                allowed = rights if entry.is_dir() else _WRITE | _TRUNCATE
                handle = os.open(entry, os.O_PATH)
                _call("syscall", _LANDLOCK_ADD, rules, 1, struct.pack("=Qi", allowed, handle), 0)
                os.close(handle)
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call("syscall", _LANDLOCK_RESTRICT, rules, 0)


def _call(function: str, *args: int | bytes | None) -> int:
    words = [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return result


if __name__ == "__main__":
    sys.exit(main(json.loads(sys.argv[1])))
