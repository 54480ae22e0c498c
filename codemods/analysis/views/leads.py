"""Find, in a file's text alone, the places where a run could meet a piece.

Parsing every file that writes in place would cost more than the whole of ``check`` may. So a
function is analysed only if it has a lead, or calls one that has: a call that makes pieces, or a
write to a name that a loop, an unpacking, a ``no_grad`` block or another file's function bound.
"""

from __future__ import annotations

import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

from codemods.analysis.views import operations
from codemods.analysis.views.tracing import NAME, FunctionText

_TEXT = r"""[rbuf]{0,2}['"]"""
# Every pattern that scans a whole file starts with a literal, which `re` finds fastest.
_PRODUCERS = [
    re.compile(pattern)
    for pattern in (
        r"split(?:_with_sizes|(?<!\wsplit)(?<!path\.split)(?<!\bre\.split)(?<!\bnp\.split)"
        rf"(?<!\btf\.split)(?<!osp\.split)\((?!\s*(?:{_TEXT}|\)|os\.)))",
        r"chunk\((?<!\wchunk\()",
        r"unbind\b",
        r"register_full_backward",
        r"return (?:[\w.]+\.)?checkpoint\(",
    )
]
_APPLY = re.compile(r"\.apply\b")
_CLASS_NAME = re.compile(r"(?<!\w)_*[A-Z]\w*\Z|(?<!\w)\w*(?:fn|func|function|op|cls)\Z")
#: Another name for a producer, from an import or from an assignment of the function itself.
_IMPORT_ALIAS = re.compile(r" as (?:(?<=split as )|(?<=chunk as )|(?<=unbind as ))(\w+)")
_ALIAS = re.compile(r"= (?:torch\.(?:split|chunk|unbind)|[\w.]+\.apply) *(?:#.*)?\r?\n")

_WRITES = re.compile(rf"""=(?:(?<=[-+*/%]=)|(?<=[^'"]\] =)|(?<=[^'"]\]=))(?!=|\s*(?:{_TEXT}|\[))""")
_OPERATORS = re.compile(rf"=(?<=[-+*/%]=)(?!\s*(?:{_TEXT}|\[))")
_WRITTEN = re.compile(r"[ \t]*(?:(?:if|else|for)\b[^\n]*?: +)?(\w+)(?:\[| *[-+*/%])")
_METHODS = re.compile(r"_\((?<!__\()")
_RECEIVER = re.compile(
    r"(?<![\w.])(\w+)(?:\[(?:[^\[\]]|\[[^\[\]]*\])*\]|\.(?!data|grad)\w+\b(?:\([^()]*\))?)*?"
    r"\.(\w+_)\("
)
_LONGEST_RECEIVER = 200
_ARGUMENT = re.compile(r"(?:torch\.|init\.|F\.|self\.|(?<![\w.]))\w+_\((\w+)[,)\[]")
_LAYER_CALL = re.compile(r"(?:self\.\w*(?:act|lu|LU|af)\w*|F\.\w*lu6?|\bact|\brelu)\((\w+)")

_POSITIONAL_FLAG = re.compile(r"LU6?\((?:[\d.e-]+, *)?True")

_FUNCTION = re.compile(r"def ")
_HEADER = re.compile(r"def (?!forward|__)(\w+)\(\s*(?:(?:self|cls),\s*)?(\w+)")


@lru_cache(maxsize=1)
def find(text: str) -> tuple[int, ...]:
    """The offsets of the leads in a file's text."""
    found = list(_producers(text))
    aliases = _IMPORT_ALIAS.findall(text)
    if "torch" in text:
        aliases += [_word_before(text, match.start()) for match in _ALIAS.finditer(text)]
    for alias in filter(None, aliases):
        found += (match.start() for match in re.finditer(rf"{alias}\(", text))
    if writes := list(_writes(text)):
        found += _suspects(text, writes)
    return tuple(found)


def _suspects(text: str, writes: list[tuple[int, str]]) -> Iterator[int]:
    """The leads among the writes. A call of a function that writes its argument is one more."""
    starts = [0, *(match.start() for match in _FUNCTION.finditer(text)), len(text)]
    writers: set[str] = set()
    while writes:
        by_function: dict[int, dict[str, int]] = defaultdict(dict)
        for offset, name in sorted(writes):
            by_function[bisect(starts, offset)][name] = offset
        writes = []
        for index, names in by_function.items():
            header = _HEADER.match(text, starts[index - 1])
            if header and header[2] in names and header[1] not in writers:
                writers.add(header[1])
                writes += _first_arguments(text, header[1])
            yield from FunctionText(text, starts[index - 1], starts[index]).suspects(names)


def _first_arguments(text: str, callee: str) -> Iterator[tuple[int, str]]:
    offset = text.find(f"{callee}(")
    while offset >= 0:
        argument = NAME.match(text, offset + len(callee) + 1)
        if argument and not text.endswith("def ", 0, offset):
            yield offset, argument[0]
        offset = text.find(f"{callee}(", offset + 1)


def makes_pieces(text: str) -> bool:
    return next(_producers(text), None) is not None


@lru_cache(maxsize=1)
def has_writing_layer(text: str) -> bool:
    return "inplace" in text or _POSITIONAL_FLAG.search(text) is not None


def _producers(text: str) -> Iterator[int]:
    for pattern in _PRODUCERS:
        yield from (match.start() for match in pattern.finditer(text))
    for match in _APPLY.finditer(text):
        if _CLASS_NAME.search(text, max(match.start() - 60, 0), match.start()):
            yield match.start()


def _word_before(text: str, offset: int) -> str:
    words = re.findall(r"\w+", text[text.rfind("\n", 0, offset) + 1 : offset])
    return words[-1] if words else ""


def _writes(text: str) -> Iterator[tuple[int, str]]:
    """Where a variable, or a view of one, may be written in place."""
    for match in _METHODS.finditer(text):
        offset = match.start()
        start = max(text.rfind("\n", 0, offset) + 1, offset - _LONGEST_RECEIVER)
        for method in _RECEIVER.finditer(text, start, match.end()):
            if operations.written_by(method[2]):
                yield offset, method[1]
        if call := _ARGUMENT.search(text, start, offset + 40):
            yield offset, call[1]
    for match in (_WRITES if "torch" in text else _OPERATORS).finditer(text):
        if written := _WRITTEN.match(text, text.rfind("\n", 0, match.start()) + 1):
            yield match.start(), written[1]
    if has_writing_layer(text):
        yield from ((match.start(), match[1]) for match in _LAYER_CALL.finditer(text))
