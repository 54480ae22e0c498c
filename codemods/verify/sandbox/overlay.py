"""Gives a process a root of its own, in which an overlay covers every file system."""

import contextlib
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from codemods.verify.sandbox import libc

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_RDONLY, _REMOUNT, _BIND, _MOVE, _REC, _PRIVATE = 0x1, 0x20, 0x1000, 0x2000, 0x4000, 0x40000
_KERNEL = (Path("/proc"), Path("/sys"), Path("/dev"))
_SHARED_MEMORY = Path("/dev/shm")
_LARGEST_COPY = 2**20


def enter(scratch: Path, shared: Path, places: Iterable[Path], in_memory: bool) -> None:
    """Send all writes to layers in ``scratch``, but for those to ``shared``. Raises OSError.

    ``places`` are folders in which the command is likely to write.
    """
    places = _with_parents(places)
    foreign = _with_parents(filter(_is_foreign, places))
    _unshare()
    root, disk, memory = (scratch / name for name in ("root", "disk", "memory"))
    mounts = _mount_points()
    for folder in (root, disk, memory):
        folder.mkdir()
    libc.call("mount", "tmpfs", memory, "tmpfs", 0, None)
    tree = _Tree(root, memory if in_memory else disk, memory, mounts, places, foreign)
    tree.cover(Path("/"))
    for path in _sockets():
        with contextlib.suppress(OSError):
            _bind(path, tree.inside(path))
    _bind(shared, tree.inside(shared))
    os.chdir(root)
    libc.call("mount", ".", "/", None, _MOVE, None)
    os.chroot(".")


def _with_parents(paths: Iterable[Path]) -> set[Path]:
    return {way for path in paths for way in (path, *path.parents)}


def _is_foreign(folder: Path) -> bool:
    status = folder.stat()
    return (status.st_uid, status.st_gid) != (os.getuid(), os.getgid())


def _unshare() -> None:
    user, group = os.getuid(), os.getgid()
    try:
        libc.call("unshare", _CLONE_NEWNS)
    except PermissionError:
        libc.call("unshare", _CLONE_NEWNS | _CLONE_NEWUSER)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    libc.call("mount", None, "/", None, _REC | _PRIVATE, None)


@dataclass
class _Tree:
    _root: Path
    _layers: Path
    _memory: Path
    #: The type of each file system, by its mount point.
    _mounts: dict[Path, bytes]
    _places: set[Path]
    _foreign: set[Path]

    def inside(self, path: Path) -> Path:
        return self._root / path.relative_to("/")

    def cover(self, path: Path) -> None:
        """Show a file or a folder in the new root, with all that is mounted below it."""
        below = {mount for mount in self._mounts if path in mount.parents}
        if path in _KERNEL:
            _bind(path, self.inside(path))
            below = {_SHARED_MEMORY} if path == _SHARED_MEMORY.parent else set()
        elif self._mounts.get(path) == b"autofs" and not below:
            return  # It would be mounted outside this namespace.
        elif not os.path.isdir(path):
            self._cover_file(path)
        elif not self._overlay(path):
            if below:
                self._rebuild(path)
                return
            self._read_only(path)
        for mount in below:
            # One that is hidden by another, or closed to the user, is out of the command's reach.
            if below.isdisjoint(mount.parents) and os.path.exists(mount):
                self.cover(mount)

    def _overlay(self, folder: Path) -> bool:
        layer = self._new_layer(folder)
        # In a user namespace the kernel cannot copy up a folder of another user or group.
        for way in sorted({folder, *(way for way in self._foreign if folder in way.parents)}):
            _make_like(way, layer / "upper" / way.relative_to(folder))
        (layer / "work").mkdir()
        try:
            os.chdir(folder)  # Its name may hold the commas and colons that divide the options.
        except OSError:
            return False
        layers = f"lowerdir=.,upperdir={layer}/upper,workdir={layer}/work"
        # Only with redirect_dir can a folder be renamed. volatile saves a sync of the whole disk.
        mode = "redirect_dir=on" if _is_privileged() else "userxattr"
        for options in (f"{layers},{mode},volatile", f"{layers},{mode}", layers):
            with contextlib.suppress(OSError):
                libc.call("mount", "overlay", self.inside(folder), "overlay", 0, options)
                return True
        return False

    def _new_layer(self, path: Path) -> Path:
        is_memory = path.is_relative_to(_SHARED_MEMORY)
        return Path(tempfile.mkdtemp(dir=self._memory if is_memory else self._layers))

    def _rebuild(self, folder: Path) -> None:
        """A user namespace refuses an overlay that would hide a mount, so cover each entry."""
        copy = self._new_layer(folder) / "entries"
        _make_like(folder, copy)
        _bind(copy, self.inside(folder))
        try:
            entries = list(folder.iterdir())
        except PermissionError:  # It can be passed through, as /home often can, but not listed.
            known = _with_parents([*self._mounts, *self._places])
            entries = [way for way in known if way.parent == folder]
        for entry in entries:
            try:
                if entry.is_symlink():
                    (copy / entry.name).symlink_to(entry.readlink())
                    continue
                if _is_worth_copying(entry):
                    shutil.copy2(entry, copy)
                    continue
                (Path.mkdir if entry.is_dir() else Path.touch)(copy / entry.name)
            except OSError:  # It has gone, or is closed to the user.
                continue
            self.cover(entry)

    def _cover_file(self, path: Path) -> None:
        if _is_worth_copying(path):
            _bind(Path(shutil.copy2(path, self._new_layer(path))), self.inside(path))
        else:
            self._read_only(path)

    def _read_only(self, path: Path) -> None:
        target = self.inside(path)
        try:
            _bind(path, target)
        except OSError:  # It has gone, or is closed to the user.
            return
        locked = os.statvfs(target).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
        libc.call("mount", None, target, None, _REMOUNT | _BIND | _RDONLY | locked, None)


def _is_privileged() -> bool:
    """Whether this is the system's first user namespace, which maps every user."""
    return Path("/proc/self/uid_map").read_text().split()[2] == str(2**32 - 1)


def _is_worth_copying(path: Path) -> bool:
    is_open = os.path.isfile(path) and os.access(path, os.R_OK | os.W_OK)
    return is_open and path.stat().st_size <= _LARGEST_COPY


def _make_like(folder: Path, copy: Path) -> None:
    copy.mkdir(exist_ok=True)
    with contextlib.suppress(OSError):
        status = folder.stat()
        copy.chmod(stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
        os.chown(copy, status.st_uid, status.st_gid)


def _bind(source: Path, target: Path) -> None:
    libc.call("mount", source, target, None, _BIND | _REC, None)


def _mount_points() -> dict[Path, bytes]:
    found = {}
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        _, escaped, kind, *_ = line.split(b" ")
        name = re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), escaped)
        found[Path(os.fsdecode(name))] = kind
    return found


def _sockets() -> set[Path]:
    """Seen through an overlay, the socket of a database or a name service refuses connections."""
    rows = (line.split(None, 7) for line in Path("/proc/net/unix").read_bytes().splitlines())
    paths = (os.fsdecode(row[7]) for row in rows if row[7:] and row[7].startswith(b"/"))
    found = set()
    for path in paths:
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.stat(path).st_mode):
                found.add(Path(path).resolve())
    return found
