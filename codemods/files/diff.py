"""Compare two versions of a file: as a patch, and to follow a line from one to the other."""

from __future__ import annotations

import io
import re
from bisect import bisect_right
from collections.abc import Hashable, Iterator, Sequence
from difflib import Match, SequenceMatcher

from codemods.files.source import Source

# difflib is trusted with a change of up to this many lines.
_SMALL = 200


class LocalMatcher(SequenceMatcher[Hashable]):
    """difflib's matcher, run on one change at a time. Over a whole file it is quadratic."""

    def __init__(self, old: Sequence[Hashable], new: Sequence[Hashable], calm: int = 3) -> None:
        """``calm`` equal lines in a row end a change."""
        super().__init__(None, old, new)
        self._old, self._new, self._calm = old, new, calm

    def get_matching_blocks(self) -> list[Match]:
        blocks: list[Match] = []
        for i, j, size in self._matches():
            if blocks and (i, j) == (
                blocks[-1].a + blocks[-1].size,
                blocks[-1].b + blocks[-1].size,
            ):
                i, j, size = blocks[-1].a, blocks[-1].b, blocks.pop().size + size
            blocks.append(Match(i, j, size))
        return [*blocks, Match(len(self._old), len(self._new), 0)]

    def _matches(self) -> Iterator[tuple[int, int, int]]:
        old, new = self._old, self._new
        i = j = 0
        while i < len(old) and j < len(new):
            if old[i] == new[j]:
                yield i, j, 1
                i, j = i + 1, j + 1
                continue
            next_i, next_j = self._end_of_change(i, j)
            if self._calm > 1:  # Otherwise the two sides of a change have no line in common.
                sides = old[i:next_i], new[j:next_j]
                is_small = max(map(len, sides)) <= _SMALL
                inside = SequenceMatcher(None, *sides) if is_small else LocalMatcher(*sides, calm=1)
                yield from ((i + a, j + b, n) for a, b, n in inside.get_matching_blocks() if n)
            i, j = next_i, next_j

    def _end_of_change(self, i: int, j: int) -> tuple[int, int]:
        """The nearest places from which the two sides agree again."""
        in_old: dict[Hashable, int] = {}
        in_new: dict[Hashable, int] = {}
        for step in range(max(len(self._old) - i, len(self._new) - j) + 1):
            old = tuple(self._old[i + step : i + step + self._calm])
            new = tuple(self._new[j + step : j + step + self._calm])
            in_old.setdefault(old, i + step)
            in_new.setdefault(new, j + step)
            for run in (old, new):
                if run in in_old and run in in_new:
                    return in_old[run], in_new[run]
        raise AssertionError("both sides end in an empty run")


class LineMap:
    """Where the lines of one version of a file are in another."""

    def __init__(self, old: Source, new: Source) -> None:
        self._old, self._new = old.lines, new.lines
        before, after = ([line.strip() for line in side] for side in (old.lines, new.lines))
        self._steps = [
            step for step in LocalMatcher(before, after).get_opcodes() if step[0] != "insert"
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


def patch(name: bytes, before: bytes, after: bytes) -> bytes:
    """A unified diff for ``git apply`` and ``patch -p1``, to which only LF ends a line."""
    old, new = io.BytesIO(before).readlines(), io.BytesIO(after).readlines()
    lines = [b"--- %s\n" % _quoted(b"a/" + name), b"+++ %s\n" % _quoted(b"b/" + name)]
    for hunk in LocalMatcher(old, new).get_grouped_opcodes():
        ranges = _range(hunk[0][1], hunk[-1][2]), _range(hunk[0][3], hunk[-1][4])
        lines.append(b"@@ -%s +%s @@\n" % ranges)
        for kind, old_start, old_stop, start, stop in hunk:
            lines += [
                (b" " if kind == "equal" else b"-") + line for line in old[old_start:old_stop]
            ]
            if kind != "equal":
                lines += [b"+" + line for line in new[start:stop]]
    open_end = b"\n\\ No newline at end of file\n"
    return b"".join(line if line.endswith(b"\n") else line + open_end for line in lines)


def _range(start: int, stop: int) -> bytes:
    return b"%d,%d" % (start + 1 if stop > start else start, stop - start)


def _quoted(name: bytes) -> bytes:
    escaped = re.sub(rb'[^ -~]|["\\]', lambda match: b"\\%03o" % ord(match.group()), name)
    if escaped != name:
        return b'"%s"' % escaped
    return name + b"\t" if b" " in name else name
