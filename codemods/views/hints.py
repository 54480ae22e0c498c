"""Signs, in the text of a function, of what type a value has."""

from __future__ import annotations

import ast
import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache

from codemods.program.module import Module
from codemods.program.scopes import Function, children
from codemods.views import operations
from codemods.views.state import Frame
from codemods.views.values import NUMBER, OTHER, TEXT, Data, Kind, Storage, Values

_OPTIONAL = re.compile(r"(?:\w+\.)?Optional\[(.*)\]|(.*) \| None|None \| (.*)")
_TENSOR = re.compile(r"(?:\w+\.)*(?:Float|Half|Double)?Tensor|(?:\w+\.)*Parameter")
_NO_GRADIENT = re.compile(r"(?:\w+\.)*(?:Long|Int|Byte|Bool)Tensor")
_ONE_TENSOR = re.compile(r"(?:\w+_)?(?:tensor|image|img)")
_WORD = re.compile(r"\w+")
_PLACED = ast.expr | ast.stmt
_STATISTIC = re.compile(r"\w*(?:mean|std)s?", re.IGNORECASE)


def declared(annotation: ast.expr | None) -> Values:
    """The value of a parameter of which only the annotation is known."""
    if annotation is None:
        return (Data(Storage(shared=True, given=True)),)
    text = annotation.id if isinstance(annotation, ast.Name) else ast.unparse(annotation).strip("'")
    if optional := _OPTIONAL.fullmatch(text):
        text = "".join(filter(None, optional.groups()))
    if text in ("int", "float", "bool"):
        return (NUMBER,)
    if text in ("str", "bytes"):
        return (TEXT,)
    if _NO_GRADIENT.fullmatch(text):
        return (OTHER,)
    if text.endswith("ndarray") and "|" not in text:
        return (Data(Storage(shared=True), Kind.NUMPY),)
    kind = Kind.TENSOR if _TENSOR.fullmatch(text) else Kind.UNKNOWN
    return (Data(Storage(shared=True, given=True), kind, leaf=text.endswith("Parameter")),)


def kind_by_use(frame: Frame, node: ast.expr) -> Kind:
    """What the other uses of a variable, between two assignments, say of its type."""
    if not isinstance(node, ast.Name) or frame.function is None:
        return Kind.UNKNOWN
    uses = _uses(frame.module, frame.function, node.id)
    if any(_callee(parent) in ("isinstance", "is_tensor", "type") for _, parent in uses):
        return Kind.UNKNOWN  # The function takes more than one type.
    stores = [
        name.lineno
        for name, parent in uses
        if isinstance(name.ctx, ast.Store) and not isinstance(parent, ast.AugAssign)
    ]
    first = max((line for line in stores if line < node.lineno), default=0)
    last = min((line for line in stores if line >= node.lineno), default=math.inf)
    kinds = (_kind_of_use(name, parent) for name, parent in uses if first < name.lineno <= last)
    return max(kinds, default=Kind.UNKNOWN)


def named_like_a_tensor(node: ast.expr, beside: Sequence[ast.expr]) -> bool:
    """Whether it is called ``tensor`` or ``image``, or is zipped with channel statistics."""
    if any(_STATISTIC.fullmatch(last_name(other)) for other in beside):
        return True
    return isinstance(node, ast.Name) and _ONE_TENSOR.fullmatch(node.id) is not None


def last_name(node: ast.expr) -> str:
    """``c`` for ``a.b.c``; empty for anything but a name or an attribute."""
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


@lru_cache(maxsize=16)  # Each turn of a loop asks again.
def _uses(module: Module, function: Function, name: str) -> list[tuple[ast.Name, ast.AST]]:
    """Each use of a name, with its parent. Only nodes on lines that hold the name are visited."""
    text, numbers = module.source.lines, range(function.lineno, (function.end_lineno or 0) + 1)
    lines = [n for n in numbers if name in text[n - 1] and name in _WORD.findall(text[n - 1])]
    found: list[tuple[ast.Name, ast.AST]] = []
    stack: list[ast.AST] = [*function.body]
    while stack:
        parent = stack.pop()
        for child in children(parent):
            if isinstance(child, ast.Name):
                if child.id == name:
                    found.append((child, parent))
            elif not isinstance(child, _PLACED) or (
                bisect_left(lines, child.lineno) < bisect_right(lines, child.end_lineno or 0)
            ):
                stack.append(child)
    return found


def _callee(node: ast.AST) -> str:
    return last_name(node.func) if isinstance(node, ast.Call) else ""


def _kind_of_use(name: ast.Name, parent: ast.AST) -> Kind:
    if isinstance(parent, ast.Attribute):
        if parent.attr == "size":  # An attribute of arrays and images too.
            return Kind.ARRAY
        if parent.attr in operations.TENSOR_METHODS or operations.written_by(parent.attr):
            return Kind.TENSOR
        return Kind.ARRAY if parent.attr in operations.ARRAY_METHODS else Kind.UNKNOWN
    if isinstance(parent, ast.Call) and isinstance(parent.func, ast.Attribute):
        is_torch = last_name(parent.func.value) in ("torch", "F", "functional")
        takes_tensor = parent.func.attr in operations.NEW_TENSOR - operations.TAKES_SEQUENCE
        if is_torch and takes_tensor and parent.args[:1] == [name]:
            return Kind.TENSOR
    return Kind.UNKNOWN
