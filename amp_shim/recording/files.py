"""Lets Python write as it would alone, where the kernel's part of the sandbox falls short.

It is loaded by its path, also where there is no torch, so it imports only the standard library.
"""

import errno
import fcntl
import functools
import os
import shutil
import sys
import threading
from collections.abc import Callable
from typing import Any

# For each audit event that makes or removes names: where its paths and their folders' handles are.
_NAMES = {
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.link": [(1, 3)],
    "os.symlink": [(1, 2)],
}
_CHANGES = ("os.truncate", "os.chmod", "os.chown", "os.utime")
_SHARED_MEMORY = "/dev/shm"


def install(settings: dict[str, Any]) -> None:
    for name in ("rename", "replace"):
        # A partial, since pathlib keeps these in a class, where a function would become a method.
        setattr(os, name, functools.partial(_rename, getattr(os, name)))
    if settings["mirror"]:
        mirror = Mirror(settings)
        sys.path[:] = map(mirror.redirected, sys.path)  # Editable installs name the project.
        sys.addaudithook(mirror)


def _rename(rename: Callable[..., None], src: Any, dst: Any, **folders: Any) -> None:
    """Without privileges an overlay cannot rename a folder, and no rename joins two overlays."""
    try:
        rename(src, dst, **folders)
    except OSError as error:
        if error.errno != errno.EXDEV or any(folders.values()):
            raise
        if os.path.isdir(src) and not os.path.islink(src):
            if os.path.lexists(dst):
                os.rmdir(dst)  # Which fails where the rename would have.
            shutil.copytree(src, dst, symlinks=True)
            shutil.rmtree(src)
        else:
            if os.path.lexists(dst):
                os.remove(dst)
            shutil.copy2(src, dst, follow_symlinks=False)
            os.remove(src)


class Mirror:
    """An audit hook that replaces each link of the mirror before Python writes through it.

    A write that does not go through the mirror is refused.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        self._root, self._project = settings["mirror"], settings["project"]
        self._shared, self._scratch = settings["shared"], os.path.dirname(settings["shared"])
        self._originals = {os.path.join(self._project, name) for name in settings["changed"]}
        self._thread = threading.local()

    def redirected(self, path: str) -> str:
        return self._root + path if _inside(path, self._project) else path

    def __call__(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
            self._prepare(self._open_file, args[0], keep=not args[2] & os.O_TRUNC)
        elif event == "torch.save" or event in _CHANGES:
            self._prepare(self._open_file, args[0], keep=event in _CHANGES)
        elif event in ("os.chdir", "shutil.rmtree"):
            self._prepare(self._open_folder, args[0])
        elif event in _NAMES:
            for path, folder in _NAMES[event]:
                self._prepare(self._open_name, args[path], args[folder], event=event)
        elif event == "exec" and (file := getattr(args[0], "co_filename", "")) in self._originals:
            raise RuntimeError(
                f"amp-migrate verify cannot replace {file}, which the command reaches by its "
                "absolute path. Use a path relative to the current folder."
            )

    def _prepare(
        self, work: Callable[..., object], file: Any, folder: int = -1, **how: Any
    ) -> None:
        if isinstance(file, int) or getattr(self._thread, "is_busy", False):
            return
        start = os.getcwd() if folder < 0 else os.readlink(f"/proc/self/fd/{folder}")
        path = os.path.join(start, os.fsdecode(file)).rstrip("/") or "/"
        self._thread.is_busy = True
        try:
            with open(os.path.join(self._shared, "lock"), "a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # Ranks race for the same link.
                work(path, **how)
        finally:
            self._thread.is_busy = False

    def _open_folder(self, path: str) -> str:
        """Give each folder on the way a link for each entry. Return the real path."""
        if not _inside(path, self._root) or path == self._root:
            return os.path.realpath(path)
        parent, name = os.path.split(path)
        path = os.path.normpath(os.path.join(self._open_folder(parent), name))
        if _inside(path, self._root) and os.path.islink(path) and os.path.isdir(path):
            target = os.path.join(os.path.dirname(path), os.readlink(path))
            if _inside(target, self._scratch):
                return self._open_folder(target)
            if not _is_device(target):
                self._expand(path, target)
        return os.path.realpath(path)

    def _expand(self, link: str, folder: str) -> None:
        os.mkdir(new := f"{link}.{os.getpid()}")
        for entry in os.scandir(folder):
            target = self._root + os.path.realpath(entry) if entry.is_symlink() else entry.path
            os.symlink(target, os.path.join(new, entry.name))
        os.remove(link)
        os.rename(new, link)

    def _in_open_folder(self, path: str) -> str:
        return os.path.join(self._open_folder(os.path.dirname(path)), os.path.basename(path))

    def _open_name(self, path: str, event: str) -> None:
        path = self._in_open_folder(path)
        exists = os.path.lexists(path)
        if (event, exists) not in (("os.mkdir", True), ("os.remove", False), ("os.rmdir", False)):
            self._require_ours(path)

    def _open_file(self, path: str, keep: bool) -> None:
        path = self._in_open_folder(path)
        real = os.path.realpath(path)
        if _inside(path, self._scratch) and os.path.islink(path):
            target = os.path.join(os.path.dirname(path), os.readlink(path))
            if _inside(target, self._scratch) and os.path.exists(path):
                return self._open_file(target, keep)
            if os.path.isdir(real):
                self._open_folder(path)
            elif os.path.isfile(real):
                shutil.copyfile(real if keep else os.devnull, new := f"{path}.{os.getpid()}")
                shutil.copymode(real, new)
                os.replace(new, path)
        return self._require_ours(os.path.realpath(path))

    def _require_ours(self, path: str) -> None:
        if _inside(path, self._scratch) or _is_device(path):
            return
        if os.path.dirname(path) == _SHARED_MEMORY:  # The supervisor removes what is noted here.
            note = os.path.join(self._shared, "shm", os.path.basename(path))
            if os.path.exists(note) or not os.path.lexists(path):
                os.makedirs(note, exist_ok=True)
                return
        raise PermissionError(
            errno.EACCES, "amp-migrate verify cannot discard a write here on this system", path
        )


def _is_device(path: str) -> bool:
    is_kernels = any(_inside(path, folder) for folder in ("/dev", "/proc", "/sys"))
    return is_kernels and not _inside(path, _SHARED_MEMORY)


def _inside(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder + os.sep)
