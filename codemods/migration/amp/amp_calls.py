"""Collect a program's calls of amp, and refuse the uses that have no native form."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from codemods.migration.amp import members
from codemods.migration.imports.uses import Use
from codemods.migration.native.spelling import Spelling
from codemods.migration.obstacle import Obstacle
from codemods.program.calls import Calls
from codemods.program.program import Program
from codemods.program.syntax import is_constant, last_name

_CALLED = ("initialize", "scale_loss", "master_params")
_PRIVATE = ("_amp_stash", "_lazy_init_maybe_master_weights")


def calls_of(member: str, uses: Sequence[Use], program: Program) -> list[ast.Call]:
    found = (program.call_of(use.node) for use in uses if use.member == member)
    return list(filter(None, found))


def unsupported(uses: Sequence[Use], spelling: Spelling) -> Iterator[Obstacle]:
    program = spelling.patch.program
    for use in uses:
        if use.member in _CALLED and not program.call_of(use.node):
            yield Obstacle(
                use.node, f"`amp.{use.member}` is passed on or stored", "call it directly"
            )
        elif use.member not in (*_CALLED, *members.OF_SCALER, *members.CASTS):
            yield Obstacle(use.node, f"`amp.{use.member}` has no native form", "remove it")
    if not any(use.member in ("init", "initialize") for use in uses):
        yield Obstacle(uses[0].node, "the `initialize` that goes with this is not in the project")
    if spelling.is_old and spelling.device != "cuda":
        yield Obstacle(uses[0].node, "before torch 2.3, GradScaler only works on CUDA")
    for node in program.named("ApexScaler"):
        if program.qualified(node) and program.call_of(node):
            yield Obstacle(node, "this library's class calls apex itself", "use its NativeScaler")
    yield from _private_names(program)
    yield from _other_passes(calls_of("scale_loss", uses, program), program)


def _private_names(program: Program) -> Iterator[Obstacle]:
    for name in _PRIVATE:
        for module in program.mentioning(name):
            nodes: list[ast.expr] = [*module.nodes(ast.Attribute), *module.nodes(ast.Constant)]
            for node in nodes:
                if last_name(node) == name or (
                    is_constant(node, name) and not _is_idle(node, program)
                ):
                    yield Obstacle(node, f"`{name}` is private to apex", "remove its use")


def _other_passes(known: Sequence[ast.Call], program: Program) -> Iterator[Obstacle]:
    """amp may also reach a file in a way that we do not follow."""
    calls = program.cached(Calls)
    for node in program.attributes("scale_loss"):
        call, owner = program.call_of(node), node.value
        is_undefined = isinstance(owner, ast.Name) and not program.resolve(owner)
        if call and call not in known and not (is_undefined or calls.targets(call)):
            yield Obstacle(call, "this may be amp's `scale_loss`", "import amp in this file")


def _is_idle(node: ast.expr, program: Program) -> bool:
    """Whether the statement of a node only prints, or is an ``if`` that does nothing."""
    match program.statement(node):
        case ast.Expr(ast.Call(ast.Name("print"))) | ast.If(body=[ast.Pass()], orelse=[]):
            return True
    return False
