"""Edits as data. Rules describe a change on ``ast`` nodes; ``rewrite`` carries it out.

Equal edits are made once. Named tuples compare without their class, so each edit ends in a tag.
"""

from __future__ import annotations

import ast
import sys
from typing import Literal, NamedTuple, TypeAlias

if sys.version_info >= (3, 11):
    _Try: TypeAlias = ast.Try | ast.TryStar
else:
    _Try: TypeAlias = ast.Try


class Code(NamedTuple):
    """New code that reuses expressions of the old: ``Code("{0} * {1}", (left, right))``.

    A part keeps its layout and the edits inside it, and gets parentheses only where it needs
    them. Literal braces are doubled, as for ``str.format``.
    """

    template: str
    parts: tuple[ast.expr, ...]


#: Statements may span lines, and nest by four spaces whatever the file's own indent is.
Snippet: TypeAlias = Code | str


class Replace(NamedTuple):
    """Put an expression in place of an expression, or statements in place of a statement."""

    node: ast.expr | ast.stmt
    code: Snippet
    tag: Literal["replace"] = "replace"


class Insert(NamedTuple):
    """Add statements before (and above the comments of) a statement, or after it."""

    node: ast.stmt
    code: Snippet
    after: bool = False
    tag: Literal["insert"] = "insert"


class Remove(NamedTuple):
    """Delete a statement, a name of an import or a keyword argument. Comments above stay."""

    node: ast.stmt | ast.alias | ast.keyword
    tag: Literal["remove"] = "remove"


class Wrap(NamedTuple):
    """Indent ``node`` to ``last``, two statements of one block, under ``with <item>:``."""

    node: ast.stmt
    last: ast.stmt
    item: str
    tag: Literal["wrap"] = "wrap"


class Unwrap(NamedTuple):
    """Put one block of a compound statement in its place.

    A ``try`` keeps its body and its ``else``, and loses its handlers with their comments. An
    ``if`` keeps the comments of both arms.
    """

    node: ast.If | _Try | ast.With
    keep: Literal["body", "orelse"] = "body"
    tag: Literal["unwrap"] = "unwrap"


class Append(NamedTuple):
    """Add a last positional or keyword argument to a call, or a last named parameter.

    A parameter that is written as ``*, name`` can only be given by keyword.
    """

    node: ast.Call | ast.FunctionDef
    code: str
    tag: Literal["append"] = "append"


class Rename(NamedTuple):
    """Give a keyword argument another name."""

    node: ast.keyword
    name: str
    tag: Literal["rename"] = "rename"


Edit: TypeAlias = Replace | Insert | Remove | Wrap | Unwrap | Append | Rename
