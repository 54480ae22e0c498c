"""Find, in a file's text alone, the places where a run could meet a piece.

Parsing every file that writes in place would cost more than the whole of ``check`` may. So a
function is analysed only if it has a lead, or calls one that has: a call that makes pieces, or a
write to a name that a loop, an unpacking, a ``no_grad`` block or another file's function bound.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from functools import lru_cache

from codemods.analysis.views import operations

# Every pattern that scans a whole file starts with a literal, which `re` finds fastest.
_PRODUCERS = [
    re.compile(pattern)
    for pattern in (
        r"""split(?<!path\.split)(?<!\bre\.split)(?<!\bnp\.split)(?<!\wsplit)"""
        r"""\s*\((?!\s*(?:[rbuf]{0,2}['"]|\)))""",
        r"split_with_sizes",
        r"chunk(?<!\wchunk)\s*\(",
        r"unbind\b",
        r"\.apply\b(?<!self\.apply)(?<!model\.apply)(?<!module\.apply)(?<!df\.apply)",
        r"checkpoint(?<!\wcheckpoint)\((?![^\n]*use_reentrant=False)",
        r"register_full_backward",
    )
]
#: Another name for a producer: an import's, or that of an assignment of the function itself.
_IMPORT_ALIAS = re.compile(r" as (?:(?<=split as )|(?<=chunk as )|(?<=unbind as ))(\w+)")
_ALIAS = re.compile(r"= *(?:torch\.(?:split|chunk|unbind)|[\w.]+\.apply) *(?:#.*)?$", re.MULTILINE)
_WRITES = [
    re.compile(pattern)
    for pattern in (
        r"""=(?<=[-+*/%]=)(?!\s*(?:[rbuf]{0,2}['"]|\[))""",
        r"""\](?<!['"]\]) *=(?!=)""",
        r"_\((?<!__\()",
    )
]
_IN_PLACE_LAYER = re.compile(r"inplace|LU6?\((?:[\d.e-]+, *)?True")
_FUNCTION = re.compile(r"def \w+\(")
_ROOT = re.compile(r"[ \t]*(?:(?:if|else|for)\b[^\n]*?: +)?([A-Za-z_]\w*)")
_CALL_WRITE = re.compile(r"(\w+)(?:\[[^\n=]*\]|\.\w+(?:\([^()]*\))?)*?\.(\w+_)\(|\w_\((\w+)")
_BINDING = re.compile(
    r"\n[ \t]*([\w*(\[][\w, *()\[\]]*?)(?:: [\w.]+)? *=(?!=)\s*([^\n]*)"
    r"|for ([\w, *()]+?) in ([^\n]*)"
)
_NO_GRAD = re.compile(r"no_grad\(|inference_mode\(|set_grad_enabled\(")
_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*")
_CALLEE = re.compile(r"([\w.]+)\(")
_NOT_A_TENSOR = re.compile(
    r"""x?range\(|t?range\(|np\.|[\[{'"\d-]|.*\.(?:items|values|keys|\w*parameters|\w*modules"""
    r"""|size|split|tolist|numpy|readlines)\([^()]*\)+:?\s*$|.*\.shape(?:\[[^\]]*\])?\s*$"""
)
_LIBRARY_ROOTS = ("torch", "np", "F", "nn", "math", "os", "time", "copy", "json", "re", "random")


@lru_cache(maxsize=1)
def find(text: str) -> tuple[int, ...]:
    """The offsets of the leads in a file's text."""
    found = [match.start() for pattern in _PRODUCERS for match in pattern.finditer(text)]
    aliases = _IMPORT_ALIAS.findall(text)
    if found or "torch.split" in text or "torch.chunk" in text:
        aliases += [_name_before(text, match.start()) for match in _ALIAS.finditer(text)]
    for alias in filter(None, aliases):
        found += (match.start() for match in re.finditer(rf"{alias}\(", text))
    writes = sorted(match.start() for pattern in _WRITES for match in pattern.finditer(text))
    return (*found, *_suspect_writes(text, writes))


def makes_pieces(text: str) -> bool:
    return any(pattern.search(text) for pattern in _PRODUCERS)


def _name_before(text: str, offset: int) -> str:
    words = re.findall(r"\w+", text[text.rfind("\n", 0, offset) + 1 : offset])
    return words[-1] if words else ""


def _suspect_writes(text: str, writes: list[int]) -> Iterator[int]:
    uses_torch = "torch" in text
    has_layer = uses_torch and _IN_PLACE_LAYER.search(text) is not None
    if not (writes or has_layer):
        return
    starts = [0, *(match.start() for match in _FUNCTION.finditer(text)), len(text)]
    position = 0
    for start, end in itertools.pairwise(starts):
        names: dict[str, int] = {}
        while position < len(writes) and writes[position] < end:
            offset = writes[position]
            position += 1
            if uses_torch or text[offset] == "_":
                names.update(dict.fromkeys(_written(text, offset), offset))
        if has_layer:
            for match in _LAYER_CALL.finditer(text, start, end):
                names.setdefault(match[1], match.start())
        if names and (lead := _traced(text, start, end, names)) is not None:
            yield lead


_LAYER_CALL = re.compile(r"(?:self\.\w*(?:act|lu|LU|af)\w*|F\.\w*lu6?)\((\w+)")


def _written(text: str, offset: int) -> Iterator[str]:
    """The variables behind the write at an offset."""
    start = text.rfind("\n", 0, offset) + 1
    if text[offset] != "_":
        if root := _ROOT.match(text, start):
            yield root[1]
        return
    for match in _CALL_WRITE.finditer(text, start, offset + 40):
        if match[3] or operations.written_by(match[2]):
            yield match[1] or match[3]


def _traced(text: str, start: int, end: int, names: dict[str, int]) -> int | None:
    """The offset of a write whose variable, or one that it is an alias of, may hold a piece."""
    last = max(names.values())
    grad_off = _NO_GRAD.search(text, start, last)
    for match in reversed(list(_BINDING.finditer(text, start, min(end, last + 200)))):
        targets, value = match[1] or match[3], match[2] or match[4] or ""
        bound = [names[name] for name in _NAME.findall(targets) if name in names]
        if match[3] and not _NOT_A_TENSOR.match(value):
            bound += [names[name] for name in _NAME.findall(value) if name in names]
        offset = max(bound, default=-1)
        if offset < match.start() or _NOT_A_TENSOR.match(value):
            continue
        if match[3] or "," in targets or _is_foreign(text, value):
            return offset
        if grad_off and grad_off.start() < match.start():
            return offset
        if source := _aliased(value):
            names[source] = offset
    return None


def _aliased(value: str) -> str | None:
    """The variable of which an expression may be a view."""
    match = re.match(r"(?:list\(|tuple\(|\w*\.?rearrange\()?(\w+)(?:\s*$|[\[,)]|\.(\w+))", value)
    if match and (match[2] is None or match[2] in _ALIASING):
        return match[1]
    return None


_ALIASING = operations.VIEWS | operations.RESHAPES | operations.PASSES | operations.CASTS


def _is_foreign(text: str, value: str) -> bool:
    """Whether an expression starts with a call of something that another file may define."""
    if value.startswith(("list(", "tuple(")):
        return True
    callee = _CALLEE.match(value)
    if callee is None:
        return False
    root, _, rest = callee[1].partition(".")
    if root == "self":
        name = rest.partition(".")[0]
        made = re.search(rf"self\.{name} *= *([\w.]+)\(", text) if name else None
        if made is None:
            return f"def {name}(" not in text and f"self.{name} =" not in text
        root = made[1].partition(".")[0]
    return root not in _LIBRARY_ROOTS and root in _imported(text)


@lru_cache(maxsize=1)
def _imported(text: str) -> frozenset[str]:
    clauses = re.findall(r"import (\([^)]*\)|[^\n]*)", text)
    return frozenset(re.findall(r"\w+", " ".join(clauses)))
