"""Which parts of a change the runs reached."""

from __future__ import annotations

import difflib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from types import CodeType
from typing import NamedTuple

from codemods.verify.records import Run

#: The contents of each changed file, before and after. None where there is no such file.
Texts = Mapping[str, tuple[bytes | None, bytes | None]]


class Coverage(NamedTuple):
    #: Whether anything that differs ran, or was read.
    is_any: bool
    #: The files, and blocks such as ``train.py:40-44``, that did not.
    missed: list[str]


def measure(texts: Texts, command: Sequence[str], before: Run, after: Run) -> Coverage:
    is_any, missed = False, []
    words = {os.path.basename(word) for argument in command for word in argument.split()}
    for name, (old, new) in sorted(texts.items()):
        ran_before, ran = before.lines.get(name, set()), after.lines.get(name, set())
        if not name.endswith(".py"):
            is_used = bool(ran_before or ran) or os.path.basename(name) in words
            is_any |= is_used
            missed += [name] * (not is_used)
            continue
        removed, added = _changed_lines(old or b"", new or b"")
        is_any |= bool(removed & ran_before or added & ran)
        if not (ran_before or ran):
            missed.append(name)
        elif old is not None:  # A new file is a library, of which a script uses a part.
            missed += _blocks(name, _code_lines(new or b""), added - ran)
    return Coverage(is_any, missed)


def _changed_lines(old: bytes, new: bytes) -> tuple[set[int], set[int]]:
    removed, added = set[int](), set[int]()
    matcher = difflib.SequenceMatcher(None, old.splitlines(), new.splitlines())
    for tag, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if tag != "equal":
            removed.update(range(old_start + 1, old_end + 1))
            added.update(range(new_start + 1, new_end + 1))
    return removed, added


def _blocks(name: str, code: set[int], missed: set[int]) -> Iterator[str]:
    for is_missed, block in groupby(sorted(code), missed.__contains__):
        if is_missed:
            first, *rest = block
            yield f"{name}:{first}-{rest[-1]}" if rest else f"{name}:{first}"


def _code_lines(source: bytes) -> set[int]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            pending = [compile(source, "", "exec", dont_inherit=True)]
    except (SyntaxError, ValueError):  # The command's Python may be newer than ours.
        lines = enumerate(map(bytes.strip, source.splitlines()), start=1)
        return {number for number, line in lines if line and not line.startswith(b"#")}
    found = set()
    while pending:
        code = pending.pop()
        found |= {line for _, _, line in code.co_lines() if line}
        pending += [each for each in code.co_consts if isinstance(each, CodeType)]
    return found
