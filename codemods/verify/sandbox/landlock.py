"""Makes the file system read-only to a process and its children, which needs no privilege."""

import contextlib
import os
import struct
from pathlib import Path

from codemods.verify.sandbox import libc

_CREATE, _ADD, _RESTRICT = 444, 445, 446
_PR_SET_NO_NEW_PRIVS = 38
_WRITE, _REMOVE_FILE, _MAKE_FILE, _MOVE, _TRUNCATE = 0x2, 0x20, 0x100, 0x2000, 0x4000
_MAKE_OR_REMOVE = 0x1FF0


def version() -> int:
    """0 where there is no Landlock."""
    try:
        return libc.call("syscall", _CREATE, None, 0, 1)
    except OSError:
        return 0


def confine_to(folder: Path) -> None:
    """Devices stay open, and so does /dev/shm, in which a DataLoader's workers make files."""
    rights = _WRITE | _MAKE_OR_REMOVE | _MOVE * (version() >= 2) | _TRUNCATE * (version() >= 3)
    write = rights & (_WRITE | _TRUNCATE)
    allowed = {
        str(folder): rights,
        "/dev": write,
        "/proc": write,
        "/dev/shm": write | _MAKE_FILE | _REMOVE_FILE,
    }
    rules = libc.call("syscall", _CREATE, struct.pack("Q", rights), 8, 0)
    for path, access in allowed.items():
        with contextlib.suppress(FileNotFoundError):
            handle = os.open(path, os.O_PATH)
            libc.call("syscall", _ADD, rules, 1, struct.pack("=Qi", access, handle), 0)
            os.close(handle)
    libc.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    libc.call("syscall", _RESTRICT, rules, 0)
