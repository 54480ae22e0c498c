"""What a user's names suggest. A guess can rule out a fix or give advice, but never allow a fix."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from codemods.program.syntax import last_name
from codemods.views.data import Leaf

_PARAMETER = re.compile(r"(?:\w+_)?(?:weight|bias|param)s?(?:_\w+)?")
_LOOKUP = re.compile(r"_*(?:get|pop|peek|fetch|load|lookup|cached?|last|sample|read)(?:attr|_\w*)?")
_ONE_TENSOR = re.compile(r"(?:\w+_)?(?:tensor|image|img)")
_STATISTIC = re.compile(r"\w*(?:mean|std)s?", re.IGNORECASE)


def leaf(attribute: str) -> Leaf:
    return Leaf.MAYBE if _PARAMETER.fullmatch(attribute) else Leaf.NO


def is_lookup(callee: str) -> bool:
    """Whether a call may hand back a tensor that other code holds."""
    return _LOOKUP.fullmatch(callee) is not None


def is_tensor(node: ast.expr, beside: Sequence[ast.expr]) -> bool:
    """Whether it is called ``tensor`` or ``image``, or is zipped with channel statistics."""
    if any(_STATISTIC.fullmatch(last_name(other)) for other in beside):
        return True
    return isinstance(node, ast.Name) and _ONE_TENSOR.fullmatch(node.id) is not None
