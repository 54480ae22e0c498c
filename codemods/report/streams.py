"""Write to standard output and standard error: all of the text, or else raise OutputError."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Iterable
from contextlib import suppress

import click


class OutputError(Exception):
    """The disk is full, or the stream is closed."""


def echo(lines: Iterable[str], err: bool = False) -> None:
    """Colour is kept for a terminal only."""
    stream = sys.stderr if err else sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    text = "".join(f"{line}\n" for line in lines)
    if not is_terminal(err) or os.environ.get("NO_COLOR"):
        text = click.unstyle(text)
    data = text.encode(encoding, "backslashreplace")
    if is_terminal(err):  # click knows how to colour a console on Windows.
        with suppress(OSError):  # The terminal was closed, and nobody is left to tell.
            click.echo(data.decode(encoding), err=err, nl=False)
    else:
        write(data, err)


def write(data: bytes, err: bool = False) -> None:
    stream = sys.stderr if err else sys.stdout
    rest = memoryview(data)
    try:
        while rest:
            if stream is None:
                raise OSError(errno.EBADF, "it is closed")
            # Without a buffer, as under PYTHONUNBUFFERED, a write may take only a part.
            rest = rest[stream.buffer.write(rest) or 0 :]
            stream.buffer.flush()
    except OSError as error:
        give_up(err)
        name = "standard error" if err else "standard output"
        raise OutputError(f"cannot write to {name}: {error.strerror}") from error


def give_up(err: bool = False) -> None:
    """Keep Python from trying the rest of a stream's buffer again when it exits."""
    with suppress(AttributeError, OSError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), (sys.stderr if err else sys.stdout).fileno())


def is_terminal(err: bool = False) -> bool:
    stream = sys.stderr if err else sys.stdout
    return stream is not None and stream.isatty()
