"""Recognise gradients that are cleared at the start of an accumulation window, not at its end."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from codemods.program.program import Program
from codemods.program.syntax import flatten, last_name


def follows_every_step(branch: ast.If, steps: Sequence[ast.Call], program: Program) -> bool:
    """Whether ``branch`` is the ``if i % k == 0`` of a loop that steps if ``(i + 1) % k == 0``."""
    loop = program.parent(branch)
    match loop, branch.test:
        case (
            ast.For(
                target=ast.Tuple(elts=[ast.Name() as counter, _]),
                iter=ast.Call(args=[_], keywords=[]) as source,
            ),
            ast.Compare(
                ast.BinOp(ast.Name(id=name), ast.Mod(), size), [ast.Eq()], [ast.Constant(0)]
            ),
        ) if last_name(source) == "enumerate" and name == counter.id:
            pass
        case _:
            return False
    assert isinstance(loop, ast.For)
    earlier = flatten(loop.body[: loop.body.index(branch)])
    rebinds = sum(program.contains(loop, node) for node in program.definitions(counter)) > 1
    if rebinds or any(isinstance(statement, ast.Continue) for statement in earlier):
        return False
    k = ast.unparse(size)
    last = (
        str(size.value - 1)
        if isinstance(size, ast.Constant) and isinstance(size.value, int)
        else ""
    )
    ends = {f"({name} + 1) % {k} == 0", f"{name} % {k} == {k} - 1", f"{name} % {k} == {last}"}
    guards = (program.parent(program.statement(step)) for step in steps)
    return all(
        isinstance(guard, ast.If)
        and guard in loop.body
        and program.statement(step) in guard.body
        and ast.unparse(guard.test) in ends
        for step, guard in zip(steps, guards, strict=True)
    )
