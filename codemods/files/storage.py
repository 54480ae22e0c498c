"""Read files, and replace them so that no failure leaves a file or a group half written."""

from __future__ import annotations

import os
import shutil
import signal
import stat
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from codemods.files import limits
from codemods.files.notebook import Notebook, is_notebook
from codemods.files.source import Source
from codemods.findings import FileError


def read(path: Path) -> Source:
    """Raises FileError."""
    return decode(path, _read_bytes(path))


def decode(path: Path, data: bytes) -> Source:
    return (Notebook if is_notebook(path) else Source).decode(path, data)


def _read_bytes(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise FileError(path, "is not a regular file")
        if status.st_size > limits.MAX_FILE_SIZE:
            raise FileError(path, f"is larger than {limits.MAX_FILE_SIZE // limits.MEGABYTE} MB")
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError as error:
        raise FileError(path, f"cannot be read: {error.strerror}") from error


def write_together(changes: Sequence[tuple[Source, Source]]) -> None:
    """Turn each first source into the second on disk: all of them, or none. Raises FileError.

    All that takes space, the way back included, is done before the first file is replaced.
    """
    with signals_held(), _scratch_files() as scratch:
        staged = []
        for before, after in (change for change in changes if change[0].exists):
            with _writing(before.path):
                target, old = Path(os.path.realpath(before.path)), before.encode()
                _require_replaceable(before.path, old)
                new = _stage(target, after.encode(), scratch)
                staged.append((before.path, old, target, new, _stage(target, old, scratch)))
        with ExitStack() as undo:
            for after in (after for before, after in changes if not before.exists):
                with _writing(after.path), open(after.path, "xb") as file:
                    undo.callback(after.path.unlink)
                    file.write(after.encode())
            for path, old, target, new, backup in staged:
                with _writing(path):
                    _require_replaceable(path, old)  # Staging takes time enough for a save.
                    os.replace(new, target)
                undo.callback(_restore, path, backup, target, scratch)
            undo.pop_all()


@contextmanager
def _scratch_files() -> Iterator[set[Path]]:
    """Files that are deleted at the end of the block."""
    paths: set[Path] = set()
    try:
        yield paths
    finally:
        for path in paths:
            with suppress(OSError):
                path.unlink()


@contextmanager
def signals_held() -> Iterator[None]:
    """Make Ctrl-C, ``kill`` and a closed terminal wait for the end of the block."""
    received: list[int] = []
    try:
        with ExitStack() as handlers:
            for name in ("SIGINT", "SIGTERM", "SIGHUP"):
                # Windows has no SIGHUP, and only the main thread is ever interrupted.
                with suppress(AttributeError, ValueError):
                    number = getattr(signal, name)
                    previous = signal.signal(number, lambda number, _: received.append(number))
                    handlers.callback(signal.signal, number, previous)
            yield
    finally:
        for number in received:
            signal.raise_signal(number)


@contextmanager
def _writing(path: Path, failure: str = "cannot be written") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(path, f"{failure}: {error.strerror}") from error


def _restore(path: Path, backup: Path, target: Path, scratch: set[Path]) -> None:
    scratch.remove(backup)  # If this fails too, it is the only copy of the old text.
    with _writing(path, f"was changed without its group, and its old text is in {backup.name}"):
        os.replace(backup, target)


def _require_replaceable(path: Path, expected: bytes) -> None:
    # A rename needs no permission on the file, and root needs none at all.
    if not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise FileError(path, "is read-only")
    if _read_bytes(path) != expected:
        raise FileError(path, "changed on disk while amp-migrate ran; run it again")


def _stage(target: Path, data: bytes, scratch: set[Path]) -> Path:
    """A file beside ``target``, with its owner and permissions, ready to take its place."""
    handle, name = tempfile.mkstemp(prefix=".amp-migrate-", dir=target.parent)
    staged = Path(name)
    scratch.add(staged)
    with open(handle, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(handle)
    owner = target.stat()
    for user, group in ((-1, owner.st_gid), (owner.st_uid, -1)):
        with suppress(AttributeError, OSError):  # Not everyone may give a file away.
            os.chown(staged, user, group)
    shutil.copystat(target, staged)
    os.utime(staged)  # With the old time, Python could go on using a stale .pyc.
    return staged
