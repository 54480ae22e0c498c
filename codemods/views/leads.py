"""Find, in a file's text alone, the places where a run could meet a piece.

Parsing every file that writes in place would cost more than the whole of ``check`` may. So a
function is analysed only if it has a lead, or calls one that has: a call that makes pieces, or a
write to a name that a loop, an unpacking, a ``no_grad`` block or another file's function bound.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from functools import lru_cache

from codemods.views import operations
from codemods.views.tracing import NAME, FunctionText

_TEXT = r"""[rbuf]{0,2}['"]"""
#: Each scan of a whole file has its price, so one finds all the words that share a few letters.
#: The group that matches begins where the word does.
_CUTTING_WORDS = (
    re.compile(r"pl(?:(?<=(spl))it|(?<=(\.appl))y)"),
    re.compile(r"k(?<=[nc]k)(?:(?<=(chunk))|(?<=(check))point\(|(?<=(register_full_back))ward)"),
    re.compile(r"bind(?<=(unbind))"),
)
#: Matches at one of those words.
_PRODUCER = re.compile(
    r"split_with_sizes|unbind\b|register_full_backward|(?<!\w)(?<!def )chunk\("
    r"|(?<!\w)(?<!def )(?<!path\.)(?<!\b(?:re|np|tf)\.)(?<!osp\.)(?<!cv2\.)(?<!shlex\.)"
    rf"(?<!strip\(\)\.)split\((?!\s*(?:{_TEXT}|\)|os\.|None\b))"
    r"(?![^()\n]*\)\[-?\d+\]\.[lr]?strip\()"
)
_RETURN = re.compile(r"return (?:[\w.]+\.)?\Z")
_APPLY = re.compile(r"\.apply\b")
_CLASS_NAME = re.compile(r"(?<!\w)_*[A-Z]\w*\Z|(?<!\w)\w*(?:fn|func|function|op|cls)\Z")
#: Another name for a producer, from an import or from an assignment of the function itself.
_ALIAS = re.compile(r"(?:split|chunk|unbind) as (\w+)|(?:split|chunk|unbind|\.apply) *[#\r\n]")
_ASSIGNED = re.compile(r"(\w+)\W*= (?:torch\.|[\w.]+(?<!\.))\Z")

_WRITES = re.compile(rf"""=(?:(?<=[-+*/%]=)|(?<=[^'"]\] =)|(?<=[^'"]\]=))(?!=|\s*(?:{_TEXT}|\[))""")
_OPERATORS = re.compile(rf"=(?<=[-+*/%]=)(?!\s*(?:{_TEXT}|\[))")
_WRITTEN = re.compile(
    r"[ \t]*(?:(?:if|else|for)\b[^\n]*?: +)?(\w+)"
    rf"(?:\[(?!{_TEXT}[^\[\]\n]*\] *=)| *[-+*/%])"
)
_METHODS = re.compile(r"_\((?<!__\()")
_RECEIVER = re.compile(
    r"(?<![\w.])(\w+)(?:\[(?:[^\[\]]|\[[^\[\]]*\])*\]|\.(?!data|grad)\w+\b(?:\([^()]*\))?)*?"
    r"\.(\w+_)\("
)
_LONGEST_RECEIVER = 200
_LINK = re.compile(r"\.(\w+)\([^()]*\)(?=[.\[])")
_MAKES_MEMORY = operations.NEW_TENSOR | operations.FACTORIES | operations.COMPARISONS
_ARGUMENT = re.compile(r"(?:torch\.|init\.|F\.|self\.|(?<![\w.]))\w+_\((\w+)[,)\[]")
# A pattern that scans a whole file starts with a literal, which `re` finds fastest.
_LAYERS = (r"self\.\w*(?:act|lu|LU|af)\w*", r"F\.\w*lu6?", r"act(?<!\wact)", r"relu(?<!\wrelu)")

# Here that literal is the rarer letter of `LU`.
_POSITIONAL_FLAG = re.compile(r"U(?<=LU)6?\((?:[\d.e-]+, *)?True")

_HEADER = re.compile(r"def (?!forward|__)(\w+)\(\s*(?:(?:self|cls),\s*)?(\w+)")


@lru_cache(maxsize=1)
def find(text: str) -> tuple[int, ...]:
    """The offsets of the leads in a file's text."""
    words = _cutting_words(text)
    found = [offset for offset in words if _is_producer(text, offset)]
    for alias in filter(None, (_alias(text, offset) for offset in words)):
        found += (match.start() for match in re.finditer(rf"{alias}\(", text))
    if writes := list(_writes(text)):
        found += _suspects(text, writes)
    return tuple(found)


def _suspects(text: str, writes: list[tuple[int, str]]) -> Iterator[int]:
    """The leads among the writes. A call of a function that writes its argument is one more."""
    writers: set[str] = set()
    while writes:
        functions, writes = _by_function(text, writes), []
        for function, names in functions:
            header = _HEADER.match(text, function.start)
            if header and header[2] in names and header[1] not in writers:
                writers.add(header[1])
                writes += _first_arguments(text, header[1])
            yield from function.suspects(names)


def _by_function(
    text: str, writes: list[tuple[int, str]]
) -> Iterator[tuple[FunctionText, dict[str, int]]]:
    """Each function that holds writes, with the last write to each name."""
    pending = deque(sorted(writes))
    while pending:
        first = pending[0][0]
        start, end = text.rfind("def ", 0, first + len("def ")), text.find("def ", first + 1)
        function, names = FunctionText(text, max(start, 0), len(text) if end < 0 else end), {}
        while pending and pending[0][0] < function.end:
            offset, name = pending.popleft()
            names[name] = offset
        yield function, names


def _first_arguments(text: str, callee: str) -> Iterator[tuple[int, str]]:
    for offset in _occurrences(text, f"{callee}("):
        argument = NAME.match(text, offset + len(callee) + 1)
        if argument and not text.endswith("def ", 0, offset):
            yield offset, argument[0]


def makes_pieces(text: str) -> bool:
    return any(_is_producer(text, offset) for offset in _cutting_words(text))


@lru_cache(maxsize=1)
def has_writing_layer(text: str) -> bool:
    return "inplace" in text or _POSITIONAL_FLAG.search(text) is not None


def _cutting_words(text: str) -> list[int]:
    return [m.start(m.lastindex or 0) for words in _CUTTING_WORDS for m in words.finditer(text)]


def _occurrences(text: str, word: str) -> list[int]:
    found, offset = [], text.find(word)
    while offset >= 0:
        found.append(offset)
        offset = text.find(word, offset + 1)
    return found


def _is_producer(text: str, offset: int) -> bool:
    if _PRODUCER.match(text, offset):
        return not _line_up_to(text, offset).lstrip().startswith("#")
    if _APPLY.match(text, offset):
        return _CLASS_NAME.search(text, max(offset - 60, 0), offset) is not None
    is_checkpoint = text.startswith("checkpoint(", offset)
    return is_checkpoint and _RETURN.search(_line_up_to(text, offset)) is not None


def _alias(text: str, offset: int) -> str | None:
    match = _ALIAS.match(text, offset)
    if match is None or match[1]:
        return match and match[1]
    assigned = _ASSIGNED.search(_line_up_to(text, offset))
    is_torchs = text.endswith("torch.", 0, offset) or (text[offset] == "." and "torch" in text)
    return assigned[1] if assigned and is_torchs else None


def _line_up_to(text: str, offset: int) -> str:
    start = max(offset - _LONGEST_RECEIVER, 0)
    return text[max(text.rfind("\n", start, offset) + 1, start) : offset]


def _copies(chain: str) -> bool:
    """Whether a chain of methods leaves the memory of its receiver, as ``x.clone().add_(`` does."""
    return not _MAKES_MEMORY.isdisjoint(_LINK.findall(chain.partition("[")[0]))


def _writes(text: str) -> Iterator[tuple[int, str]]:
    """Where a variable, or a view of one, may be written in place."""
    for match in _METHODS.finditer(text):
        offset = match.start()
        start = max(text.rfind("\n", 0, offset) + 1, offset - _LONGEST_RECEIVER)
        for method in _RECEIVER.finditer(text, start, match.end()):
            if operations.written_by(method[2]) and not _copies(method[0]):
                yield offset, method[1]
        if call := _ARGUMENT.search(text, start, offset + 40):
            yield offset, call[1]
    for match in (_WRITES if "torch" in text else _OPERATORS).finditer(text):
        if written := _WRITTEN.match(text, text.rfind("\n", 0, match.start()) + 1):
            yield match.start(), written[1]
    if has_writing_layer(text):
        calls = (call for layer in _LAYERS for call in re.finditer(rf"{layer}\((\w+)", text))
        yield from ((call.start(), call[1]) for call in calls)
