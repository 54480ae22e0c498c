"""How a call changes on its way from apex to torch."""

from __future__ import annotations

import ast
from collections.abc import Collection, Mapping
from typing import NamedTuple

from codemods.edits import Append
from codemods.migration.imports.uses import member_of_amp
from codemods.migration.parts.uses import Use
from codemods.program.binding import has_splat
from codemods.program.program import Program
from codemods.program.syntax import is_constant
from codemods.training.obstacle import Obstacle


class Replacement(NamedTuple):
    #: Under ``torch``.
    name: str
    dropped: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    #: Whether it is a method of the one argument.
    is_method: bool = False
    #: Arguments for other calls.
    elsewhere: tuple[Append, ...] = ()
    #: A difference that the code cannot rule out.
    caveat: str = ""


def direct_call(use: Use) -> ast.Call:
    if use.call is None:
        raise Obstacle(use.node, "it is passed on or tested, and torch's takes other arguments")
    return use.call


def options_to_drop(
    call: ast.Call,
    positional: int,
    shared: Collection[str],
    neutral: Mapping[str, tuple[object, ...]],
) -> tuple[str, ...]:
    """The keywords of apex alone.

    So many ``positional`` arguments, and the ``shared`` keywords, mean the same in torch. Any
    other must have one of its ``neutral`` values.
    """
    if has_splat(call) or len(call.args) > positional:
        raise Obstacle(call, "its arguments are not all named here, and torch's differ")
    dropped = []
    for item in call.keywords:
        assert item.arg is not None
        if item.arg not in shared:
            if not is_constant(item.value, *neutral.get(item.arg, ())):
                raise Obstacle(item.value, f"torch has no equivalent of this `{item.arg}`")
            dropped.append(item.arg)
    return tuple(dropped)


def refuse_amp(program: Program) -> None:
    """At O2 and O3 amp halves the weights, which the shim's own classes allow for."""
    for module in program.mentioning("initialize"):
        for node in module.named("initialize"):
            if member_of_amp(program.qualified(node)) == "initialize":
                raise Obstacle(node, "it works together with amp, which has not gone native")
