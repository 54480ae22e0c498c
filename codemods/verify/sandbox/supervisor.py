"""A program that runs one command apart from the user's files, and ends all that it started.

The command lasts until it exits or our standard input closes, which also happens if ``verify``
itself is killed.
"""

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from codemods.verify.sandbox import landlock, libc, overlay

_PR_SET_CHILD_SUBREAPER = 36
_CANNOT_START = 127
_SHARED_MEMORY = Path("/dev/shm")


def main(spec_file: str) -> int:
    spec = json.loads(Path(spec_file).read_text())
    had = _shared_files()
    try:
        # Orphans now become our children, even those that left the process group.
        libc.call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        _isolate(spec)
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
    theirs = _kill_descendants()
    with contextlib.suppress(FileNotFoundError):
        theirs.update(os.listdir(Path(spec["shared"], "shm")))  # Python's, as its guard noted them.
    # Without an overlay /dev/shm is the system's, in which other programs make files too.
    for name in _shared_files() - had:
        if name in theirs or name.rsplit("_", 2)[0] in theirs:
            (_SHARED_MEMORY / name).unlink(missing_ok=True)
    return status if status >= 0 else 128 - status


def _isolate(spec: dict[str, Any]) -> None:
    scratch = Path(spec["scratch"])
    changes = {Path(path): Path(copy).read_bytes() for path, copy in spec["changes"].items()}
    if spec["method"].startswith("overlay"):
        in_memory = spec["method"] == "overlay in memory"
        overlay.enter(scratch, Path(spec["shared"]), map(Path, spec["places"]), in_memory)
    elif spec["method"] == "landlock":
        landlock.confine_to(scratch)
    for path, content in changes.items():
        _replace(path, content)


def _replace(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    old = path.stat() if path.exists() else None
    with contextlib.suppress(OSError):  # A file that is a mount point can only be written to.
        path.unlink()
    path.write_bytes(content)
    if old:
        path.chmod(old.st_mode)
        # Python takes cached bytecode for a file of the same size from the same second.
        os.utime(path, (old.st_atime, old.st_mtime + 2))


def _shared_files() -> set[str]:
    return {path.name for path in _SHARED_MEMORY.glob("*")}


def _kill_descendants() -> set[str]:
    """Return the names of their shared memory. Of torch's, only the start: ``torch_PID``."""
    names = set()
    with contextlib.suppress(ChildProcessError):
        while True:
            for pid in _children():  # Parents die first, so no shell goes on to its next line.
                names.add(f"torch_{pid}")
                with contextlib.suppress(OSError):
                    maps = os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes())
                    names.update(re.findall(r"(?m) /dev/shm/(.+)$", maps))
                os.kill(pid, signal.SIGKILL)
            os.wait()
    return names


def _children() -> Iterator[int]:
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                yield int(stat.parent.name)
