"""Trace a written name back, in the text of its function, to a line that may bind a piece."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from functools import cached_property, lru_cache

from codemods.views import operations

NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*")
#: A loop or an assignment. Text that a look-ahead took is never backed into, which saves most of
#: the time. Python 3.10 has no `*+` for that.
_BINDING = re.compile(
    r"\n(?=(?P<indent>[ \t]*))(?P=indent)(?:for (?P<loop>[\w, *()]+?) in |"
    r"(?=(?P<targets>[\w, *()\[\]]+))(?P=targets)(?:: [\w.]+ *)?=(?!=))\s*(?P<value>.*)"
)
_COMPREHENSION = re.compile(r" for (\w[\w, ]*?) in (.*)")
_NO_GRAD = re.compile(r"with [^\n]*(?:no_grad|inference_mode|set_grad_enabled)\(")
_WITHOUT_GRAD = re.compile(r"@torch\.(?:no_grad|inference_mode)\(\)\s+def (\w+)")
_PARAMETER = re.compile(r"[(,]\s*(\w+)(: *[^,=\n]*)?")
_END_OF_HEADER = re.compile(r":\s*(?:#.*)?\n")
_OPERAND = re.compile(r"(?<![\w.])([A-Za-z_][\w.]*)(?![\w.(])")
_CALLEE = re.compile(r"([\w.]+)\(")
_CLASS = re.compile(r"((?:\w+\.)*[A-Z]\w*)\(")
_SIMPLE_LAYER = re.compile(r"(?:torch\.)?nn\.(?!Sequential|Module)")
_IMPORT = re.compile(r"import (\([^)]*\)|.*)")
_WRAPPER = re.compile(r"(?:zip|enumerate|reversed|list|tuple|iter|tqdm|map)\(")
_CHECKPOINT = re.compile(r"(?:[\w.]+\.)?checkpoint\(")
_DISPLAY = re.compile(r"[(\[]?\w+(?:\[[^\]]*\])?, [^()]*[)\]]?\s*")
_VIEW = re.compile(
    r"(?:list\(|tuple\(|[\w.]*rearrange\(|torch\.(\w+)\()?([\w.]+?)(?:\s*$|[\[,)]|\.(\w+)\()"
)
_NOT_A_TENSOR = re.compile(
    r"""(?:list\()?[xt]?range\(|np\.|[{'"\d-]|.*\.(?:items|values|keys|\w*parameters|\w*modules|size|split"""
    r"""|tolist|numpy|readlines)\([^()]*\)+:?\s*$|.*\.shape(?:\[[^\]]*\])?\s*$"""
)
_PLAIN = re.compile(r"[\d{]|\[\]|np\.|(?:default|Ordered)?[dD]ict\(")
_TENSOR_CODE = re.compile(r"torch\.|F\.|self\.\w+\(|model\(|\[:,| [-+*/@] |\.(\w+)\(")
_TAKES_VIEW = operations.VIEWS | operations.RESHAPES
_ALIASING = _TAKES_VIEW | operations.PASSES | operations.CASTS
_TENSOR_METHODS = operations.TENSOR_METHODS | operations.ARRAY_METHODS | operations.CASTS
_GIVES_TENSOR = (
    (_TENSOR_METHODS | operations.NEW_TENSOR | operations.WRITABLE_SPLITS)
    - operations.WITH_INDICES
    - {"size"}
)
_LIBRARIES = sys.stdlib_module_names | {
    *("torch", "torchvision", "numpy", "scipy", "einops", "cv2", "tensorflow", "jax", "yaml"),
    *("PIL", "librosa", "matplotlib", "pandas", "skimage", "sklearn", "soundfile", "triton"),
}


class FunctionText:
    """The text from one ``def`` to the next."""

    def __init__(self, text: str, start: int, end: int) -> None:
        self.text, self.start, self.end = text, start, end

    def suspects(self, written: dict[str, int]) -> Iterator[int]:
        """Go back from the writes, through aliases, to a binding that may give a piece."""
        body = self.text[self.start : self.end]
        written = {name: at for name, at in written.items() if not _is_plain(body, name)}
        if not written:
            return
        yield from self._spoiled_views(body, written)
        last = max(written.values())
        line_end = self.text.find("\n", last) % (len(self.text) + 1)
        for loop in _COMPREHENSION.finditer(self.text, last, line_end):
            if written.keys() & NAME.findall(loop[1]) and self._may_be_tensor(loop[2], True):
                yield last
        for match in reversed(list(_BINDING.finditer(self.text, self.start, line_end))):
            targets = match["targets"]
            if targets and "," not in targets and targets.rstrip() not in written:
                continue
            is_loop, targets, value = not targets, targets or match["loop"], match["value"]
            names = NAME.findall(targets.partition("[")[0] or targets)
            names = names[value.startswith("enumerate(") :]
            offset = max((written.get(name, -1) for name in names), default=-1)
            if (is_loop or len(names) > 1) and offset < match.start("value"):
                yield from self._base_written(match, written)
            elif offset < match.start("value") or _NOT_A_TENSOR.match(value):
                continue
            elif self._gives_piece(value, is_loop, len(names) > 1, offset):
                yield offset
                return
            elif is_loop:
                written.update(dict.fromkeys(_OPERAND.findall(value), offset))
            else:
                yield from self._follow(match, written, offset)

    def _base_written(self, loop: re.Match[str], written: dict[str, int]) -> Iterator[int]:
        """Writing to what a loop goes over spoils the elements to come."""
        value = loop["value"]
        for name in written.keys() & NAME.findall(value):
            is_later = written[name] > loop.end() and not _NOT_A_TENSOR.match(value)
            if is_later and "torch" in self.text and self._may_be_tensor(value, False):
                yield written[name]

    def _follow(self, binding: re.Match[str], written: dict[str, int], write: int) -> Iterator[int]:
        """Note what the bound name may be an alias of."""
        value = binding["value"]
        if value.startswith("map(") or _DISPLAY.fullmatch(value):
            written.update(dict.fromkeys(NAME.findall(value), write))
        elif base := _viewed(value):
            written[base] = write
            if self._is_untracked(binding, write):
                yield write

    def _gives_piece(self, value: str, is_loop: bool, is_unpacked: bool, write: int) -> bool:
        if self.text[write] == "=" and "torch" not in self.text:
            return is_unpacked and self._is_foreign(value, True)  # Nothing here shows a tensor.
        if _CHECKPOINT.match(value) or self._is_foreign(value, is_loop or is_unpacked):
            return True
        if is_loop or value.startswith(("list(", "tuple(")):
            return self._may_be_tensor(value, self.text[write] != "=" or self._is_called())
        return is_unpacked and not _DISPLAY.fullmatch(value) and self._may_be_tensor(value, False)

    def _may_be_tensor(self, value: str, any_parameter: bool) -> bool:
        """Whether anything suggests that an iterated expression is a tensor."""
        callee = _CALLEE.match(value)
        if callee and not _WRAPPER.match(value):
            name = callee[1].rpartition(".")[2]
            if callee[1].startswith("self."):
                return name in _TENSOR_METHODS or f"{callee[1]} = nn.Linear" in self.text
            return name in _GIVES_TENSOR
        if _is_tensor_code(value):
            return True
        body = self.text[self.start : self.end]
        parameters = dict(_PARAMETER.findall(_END_OF_HEADER.split(body, maxsplit=1)[0]))
        for name in _OPERAND.findall(value):
            if name.startswith("self."):
                if name.endswith(("weight", "mean", "std")) or f"{name} = nn.Par" in self.text:
                    return True
            elif _occurs_as_tensor(body, name):
                return True
            annotation = parameters.get(name)
            if annotation is not None and ("Tensor" in annotation if annotation else any_parameter):
                return True
        return False

    def _is_called(self) -> bool:
        """Whether a caller in the file could show that an argument is a tensor."""
        name = _CALLEE.match(self.text, self.start + len("def "))
        return name is not None and self.text.count(name[0]) > 1

    def _is_untracked(self, binding: re.Match[str], write: int) -> bool:
        """Whether a binding lies in a ``no_grad`` block that has ended before the write."""
        return any(start <= binding.start() < end < write for start, end in self._untracked_blocks)

    def _spoiled_views(self, body: str, written: dict[str, int]) -> Iterator[int]:
        """Views that outlive their ``no_grad`` block, where the view or its base is written."""
        for start, end in self._untracked_blocks:
            outside = body[: start - self.start] + body[end - self.start :]
            for binding in _BINDING.finditer(self.text, start, end):
                name, value = (binding["targets"] or "").strip(), binding["value"]
                takes_view = "[" in value or not _TAKES_VIEW.isdisjoint(re.findall(r"\w+", value))
                base = _viewed(value) if takes_view else None
                is_written = base and (name in written or base.partition(".")[0] in written)
                if is_written and name in NAME.findall(outside):
                    yield binding.start("value")

    @cached_property
    def _untracked_blocks(self) -> list[tuple[int, int]]:
        found = []
        for block in _NO_GRAD.finditer(self.text, self.start, self.end):
            line = self.text.rfind("\n", 0, block.start()) + 1
            dedent = re.compile(rf"\n[ \t]{{0,{block.start() - line}}}[^\s#]")
            end = dedent.search(self.text, block.end(), self.end)
            found.append((block.start(), end.start() if end else self.end))
        return found

    def _is_foreign(self, value: str, several: bool) -> bool:
        """Whether an expression starts with a call of something that another file may define."""
        callee = _CALLEE.match(value)
        if callee is None:
            return False
        root, *rest = callee[1].split(".")
        if root == "super":
            return several
        if [root, *rest][-1] in _without_gradients(self.text):
            return True  # Ours, but any view that it gives is one not to be written.
        if root != "self":
            is_constructor = [root, *rest][-1][:1].isupper()
            return not is_constructor and root in _imported(self.text)
        if not rest or (len(rest) > 1 and not several):
            return False
        is_assigned = f"self.{rest[0]} = " in self.text
        return (is_assigned or several) and is_from_another_file(self.text, rest[0])


def is_from_another_file(text: str, attribute: str) -> bool:
    """Whether an attribute of ``self`` is inherited, or is an object of an imported class."""
    assigned = text.find(f"self.{attribute} = ")
    if assigned < 0:
        return f"def {attribute}(" not in text
    maker = _CLASS.match(text, assigned + len(f"self.{attribute} = "))
    return maker is not None and maker[1].partition(".")[0] in _imported(text)


def is_simple_layer(text: str, name: str) -> bool:
    """Whether a variable or an attribute is one of torch's layers, and holds no others."""
    assigned = text.find(f"{name} = ")
    return assigned >= 0 and _SIMPLE_LAYER.match(text, assigned + len(f"{name} = ")) is not None


def _viewed(value: str) -> str | None:
    """What an expression may be a view of."""
    view = _VIEW.match(value)
    return view[2] if view and (view[1] or view[3] or "view") in _ALIASING else None


def _is_plain(body: str, name: str) -> bool:
    """Whether a name is assigned once, and to a number, a container or an array."""
    assignment = f" {name} = "
    start = body.find(assignment)
    if start < 0 or not _PLAIN.match(body, start + len(assignment)):
        return False
    return body.rfind(assignment) == start and f"{name} in " not in body


def _is_tensor_code(code: str) -> bool:
    return any(m[1] is None or m[1] in _TENSOR_METHODS for m in _TENSOR_CODE.finditer(code))


def _occurs_as_tensor(body: str, name: str) -> bool:
    for after in body.split(name)[1:]:
        if after.startswith(" = "):
            line = after.partition("\n")[0][3:]
            if not line.startswith("[") and not _NOT_A_TENSOR.match(line) and _is_tensor_code(line):
                return True
        elif (member := re.match(r"\.(\w+)", after)) and member[1] in _TENSOR_METHODS:
            return True
    return False


@lru_cache(maxsize=1)
def _without_gradients(text: str) -> list[str]:
    return _WITHOUT_GRAD.findall(text)


@lru_cache(maxsize=1)
def _imported(text: str) -> frozenset[str]:
    """The words of the imports that may be of the project's own code."""
    words: list[str] = []
    for match in _IMPORT.finditer(text):
        origin = text[text.rfind("\n", 0, match.start()) + 1 : match.start()].split()[-1:]
        if (origin or [match[1]])[0].partition(" ")[0].partition(".")[0].strip() not in _LIBRARIES:
            words += NAME.findall(match[1])
    return frozenset(words)
