"""Follow amp itself, where a script stores it or passes it on, as in ``self.amp = amp``."""

from __future__ import annotations

import ast

from codemods.migration.imports.uses import Use, member_of_amp
from codemods.migration.obstacle import Obstacle
from codemods.program.calls import Calls
from codemods.program.program import Program
from codemods.program.syntax import is_load
from codemods.program.values import Flow


def is_carried(use: Use, program: Program) -> bool:
    parent = program.parent(use.node)
    is_arm = isinstance(parent, ast.IfExp) and use.node is not parent.test
    is_kept = isinstance(parent, ast.Assign | ast.Dict | ast.Return | ast.Tuple)
    return not use.member and (is_arm or is_kept or program.call_around(use.node) is not None)


def uses_through(start: ast.expr, program: Program) -> list[Use]:
    """The members that are taken from the value of ``start``, wherever that goes.

    Apart from those it is only ever tested, so ``True`` can stand in for it.
    """
    calls = program.cached(Calls)
    for node in program.definitions(start):
        if not any(isinstance(outer, ast.ExceptHandler) for outer in program.ancestors(node)):
            raise Obstacle(
                node, "this name is sometimes amp and sometimes something else", "test a flag"
            )
    flow = Flow(calls)
    flow.add(start)
    for node in flow.exits:
        raise Obstacle(
            node, "amp itself goes where its uses cannot all be found", "import it there"
        )
    found = []
    for holder in flow.holders:
        node = holder
        names: list[str] = []
        while isinstance(parent := program.parent(node), ast.Attribute) and is_load(parent):
            node, names = parent, [*names, parent.attr]
        origins = [o for o in calls.origins.of(holder) if not isinstance(o, ast.Constant)]
        is_amp = [isinstance(o, str) and member_of_amp(o) == "" for o in origins]
        if names and not all(is_amp) and not _is_amps_alone(names[0]):
            raise Obstacle(holder, "this may or may not be amp", "import amp here")
        found += [Use(node, ".".join(names))] if names else []
    return found


def _is_amps_alone(member: str) -> bool:
    return member in ("initialize", "master_params", "scale_loss")
