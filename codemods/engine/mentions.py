"""The places that a message names: "line 7" in its own file, and "model.py:7" in another."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from pathlib import Path

_MENTION = re.compile(
    r"(?P<name>[\w./-]+\.(?:py|ipynb)):(?P<far>\d+)"
    r"|\bline (?P<near>\d+)(?: of (?P<of>[\w./-]+\.(?:py|ipynb)))?"
)


def renumber(
    message: str, own: Path, others: Iterable[Path], convert: Callable[[Path, int], object]
) -> str:
    """Put ``convert(file, line)`` for each line in ``own`` or in exactly one of ``others``."""

    def replace(match: re.Match[str]) -> str:
        name = match["name"] or match["of"]
        files = [path for path in others if path.as_posix().endswith(f"/{name}")] if name else [own]
        if len(files) != 1:
            return match.group()
        group = "far" if match["far"] else "near"
        before, after = (
            message[match.start() : match.start(group)],
            message[match.end(group) : match.end()],
        )
        return f"{before}{convert(files[0], int(match[group]))}{after}"

    return _MENTION.sub(replace, message)
