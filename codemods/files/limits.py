"""How large and how deeply nested a file may be.

libcst's parser overflows the C stack on code that ``ast`` accepts, so the refusal comes first.
"""

from __future__ import annotations

import ast
import gc
import symtable
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

MEGABYTE = 1_000_000
MAX_CODE_SIZE = 10 * MEGABYTE
#: A notebook is mostly outputs, which are never analysed.
MAX_FILE_SIZE = 250 * MEGABYTE
MAX_DEPTH = 1000
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"

_FRAMES_PER_LEVEL = 8
_PLACED = (ast.expr, ast.stmt, ast.arg, ast.keyword)


@contextmanager
def room_to_recurse() -> Iterator[None]:
    """Let recursive code reach the bottom of any tree that is within the limit."""
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(max(before, MAX_DEPTH * _FRAMES_PER_LEVEL))
    try:
        yield
    finally:
        sys.setrecursionlimit(before)


@contextmanager
def room_for_trees() -> Iterator[None]:
    """Also collect garbage less often. By default that is a third of the time on a large tree."""
    before = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        with room_to_recurse():
            yield
    finally:
        gc.set_threshold(*before)


def parse(text: str) -> ast.Module:
    """``ast.parse``, but raising RecursionError where that of Python 3.10 would crash."""
    if sys.version_info < (3, 11) and len(text) > 50 * MAX_DEPTH:
        with suppress(SyntaxError):
            symtable.symtable(text, "", "exec")  # This way through the tree watches its depth.
    return ast.parse(text)


def line_past_depth(tree: ast.Module, starts: Sequence[int]) -> int | None:
    """The line of a node that lies deeper than the limit, if there is one.

    ``starts`` holds the offset of each line in the text, and then the text's length.
    """
    stack: list[tuple[ast.AST, int, int]] = [(tree, 0, 1)]
    while stack:
        node, depth, line = stack.pop()
        if depth > MAX_DEPTH:
            return line
        # `a or b or c` is flat here, but nests in libcst.
        depth += len(node.values) - 1 if isinstance(node, ast.BoolOp) else 1
        for child in ast.iter_child_nodes(node):
            if isinstance(child, _PLACED):
                decorators = getattr(child, "decorator_list", None)
                first = (decorators[0] if decorators else child).lineno
                # A level takes at least one character, so short code needs no look inside.
                if depth + starts[child.end_lineno or 0] - starts[first - 1] > MAX_DEPTH:
                    stack.append((child, depth, child.lineno))
            elif child._fields or depth > MAX_DEPTH:
                stack.append((child, depth, line))
    return None
