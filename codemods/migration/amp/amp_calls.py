"""Collect a program's calls of amp, and refuse the uses that have no native form."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from codemods.migration.amp import members
from codemods.migration.imports.uses import Use
from codemods.migration.native.spelling import Spelling
from codemods.program.calls import Calls
from codemods.program.program import Program
from codemods.program.syntax import is_constant, last_name
from codemods.training.obstacle import Obstacle

_CALLED = ("initialize", "scale_loss", "master_params")
_PRIVATE = ("_amp_stash", "_lazy_init_maybe_master_weights")


def calls_by_member(uses: Sequence[Use], spelling: Spelling) -> dict[str, list[ast.Call]]:
    called: dict[str, list[ast.Call]] = {member: [] for member in _CALLED}
    for use in uses:
        call = spelling.patch.program.call_of(use.node)
        if call and use.member in called:
            called[use.member].append(call)
        elif use.member in called:
            reason = f"`amp.{use.member}` is passed on or stored"
            raise Obstacle(use.node, reason, "call it directly")
        elif use.member not in (*members.OF_SCALER, *members.CASTS):
            raise Obstacle(use.node, f"`amp.{use.member}` has no native form")
    if not called["initialize"]:
        raise Obstacle(uses[0].node, "the `initialize` that goes with this is not in the project")
    if spelling.is_old and spelling.device != "cuda":
        raise Obstacle(uses[0].node, "before torch 2.3, GradScaler only works on CUDA")
    _check_private_names(spelling.patch.program)
    _check_other_passes(called["scale_loss"], spelling.patch.program)
    return called


def _check_private_names(program: Program) -> None:
    for name in _PRIVATE:
        for module in program.mentioning(name):
            nodes: list[ast.expr] = [*module.nodes(ast.Attribute), *module.nodes(ast.Constant)]
            for node in nodes:
                if last_name(node) == name or (
                    is_constant(node, name) and not _is_idle(node, program)
                ):
                    raise Obstacle(node, f"`{name}` is private to apex, and has no native form")


def _check_other_passes(known: Sequence[ast.Call], program: Program) -> None:
    """amp may also reach a file in a way that we do not follow."""
    calls = program.cached(Calls)
    for node in program.attributes("scale_loss"):
        call, owner = program.call_of(node), node.value
        is_undefined = isinstance(owner, ast.Name) and not program.resolve(owner)
        if call and call not in known and not (is_undefined or calls.targets(call)):
            raise Obstacle(call, "this may be amp's `scale_loss`", "import amp in this file")


def _is_idle(node: ast.expr, program: Program) -> bool:
    """Whether the statement of a node only prints, or is an ``if`` that does nothing."""
    match program.statement(node):
        case ast.Expr(ast.Call(ast.Name("print"))) | ast.If(body=[ast.Pass()], orelse=[]):
            return True
    return False
