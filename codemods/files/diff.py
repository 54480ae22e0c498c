"""Compare two versions of a file: as a patch, and to follow a line from one to the other."""

from __future__ import annotations

import io
import re
from bisect import bisect_right
from difflib import SequenceMatcher, diff_bytes, unified_diff

from codemods.files.source import Source


class LineMap:
    """Where the lines of one version of a file are in another."""

    def __init__(self, old: Source, new: Source) -> None:
        self._old, self._new = old.lines, new.lines
        before, after = ([line.strip() for line in side] for side in (old.lines, new.lines))
        self._steps = [
            step
            for step in SequenceMatcher(None, before, after).get_opcodes()
            if step[0] != "insert"
        ]

    def line(self, line: int) -> int:
        """A changed line goes to what replaced it, and a deleted one to the line that follows."""
        found = bisect_right(self._steps, line - 1, key=lambda step: step[1]) - 1
        _, old_start, _, start, stop = self._steps[found]
        index = max(start, min(start + line - 1 - old_start, stop - 1))
        return max(1, min(index + 1, len(self._new)))

    def place(self, line: int, column: int) -> tuple[int, int]:
        moved = self.line(line)
        old, new = "".join(self._old[line - 1 : line]), "".join(self._new[moved - 1 : moved])
        into_code = column - 1 - _indent(old) if old.strip() == new.strip() else 0
        return moved, _indent(new) + max(into_code, 0) + 1


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip(" \t"))


def patch(name: bytes, before: bytes | None, after: bytes) -> bytes:
    """A unified diff for ``git apply`` and ``patch -p1``, to which only LF ends a line."""
    old, new = io.BytesIO(before or b"").readlines(), io.BytesIO(after).readlines()
    old_name = b"/dev/null" if before is None else _quoted(b"a/" + name)
    lines = diff_bytes(unified_diff, old, new, old_name, _quoted(b"b/" + name))
    open_end = b"\n\\ No newline at end of file\n"
    return b"".join(line if line.endswith(b"\n") else line + open_end for line in lines)


def _quoted(name: bytes) -> bytes:
    escaped = re.sub(rb'[^ -~]|["\\]', lambda match: b"\\%03o" % ord(match.group()), name)
    if escaped != name:
        return b'"%s"' % escaped
    return name + b"\t" if b" " in name else name
