"""The operations that need more than a block of autocast to run as they did."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from codemods.program.constants import numbers
from codemods.program.origins import Instance
from codemods.program.program import closure
from codemods.program.scopes import Function
from codemods.program.syntax import is_literal, items, last_name, receiver
from codemods.torch_api import precision
from codemods.training.precision.casts import Casts
from codemods.training.precision.dtypes import Dtypes, Kind
from codemods.training.precision.half_values import HalfValues
from codemods.training.precision.operations import Operations


def refused_calls(casts: Casts) -> Iterator[ast.Call]:
    """Binary cross entropy on probabilities, which CUDA autocast refuses even in float32."""
    calls, program = casts.calls, casts.program
    if not (program.mentioning("BCELoss") or program.named("binary_cross_entropy")):
        return
    for call in (node for node in casts.code_that_may_be_cast if isinstance(node, ast.Call)):
        is_forward = last_name(call) == "forward"
        if not (is_forward or calls.may_be_ours(call.func)):
            continue
        made = calls.origins.of((is_forward and receiver(call)) or call.func)
        names = {calls.library(o) if isinstance(o, ast.Call) else o for o in made}
        names.update(
            b for o in made if isinstance(o, Instance) for b in program.library_bases(o.cls)
        )
        is_constructor = calls.library(call).endswith("BCELoss")
        if not (is_constructor or precision.REFUSED.isdisjoint(names)):
            yield call


def unfound_losses(found: Sequence[ast.Call], casts: Casts) -> Iterator[ast.Call]:
    """Each ``BCELoss`` that may be called, though none of the calls that were found is of it."""
    program, origins = casts.program, casts.calls.origins
    called = {origin for call in found for origin in origins.of(call.func)}
    for made in filter(None, map(program.call_of, program.named("BCELoss"))):
        if casts.is_alive(made) and made not in called and program.call_around(made):
            yield made


def lowered_by_autocast(casts: Casts, registered: frozenset[str]) -> Iterator[ast.Call]:
    """apex ran these in the type of their operands. One float16 operand shows that all were."""
    program, dtypes = casts.program, casts.program.cached(Dtypes)
    for name in sorted(precision.LOWERED_BY_AUTOCAST - registered):
        for call in filter(None, map(program.call_of, program.named(name))):
            if not program.qualified(call.func).startswith("torch.") or not casts.may_be_cast(call):
                continue
            if Kind.LOWERED not in (dtypes.kind(n) for value in call.args for n in items(value)):
                yield call


def widened_operands(casts: Casts) -> list[ast.expr]:
    """The float16 values that go into something that apex gave float32."""
    half, ops = casts.half, casts.ops
    uses = [(node, use) for node, use in half.uses() if half.needs_float32(node, use)]
    if casts.training_only:  # Only numpy needs it, and only of what training gives.
        uses = [
            (node, use)
            for node, use in uses
            if ops.name(use) != "cpu" or _goes_to_numpy(use, ops)
            if casts.may_be_cast(use) or casts.is_in_iteration(use)
        ]
    found = [node for node, use in uses if _is_result(use, casts)]
    # What a module is given is mostly the output of another.
    named = (n for name in precision.FLOAT_UNDER_APEX for n in casts.program.attributes(name))
    above = casts.calls.above(filter(casts.may_be_cast, named))
    forwards = (f for f in above if isinstance(f, Function) and f.name == "forward")
    inputs = HalfValues(ops, (p for method in forwards for p in method.args.args[1:]))
    found += (
        node
        for node, use in inputs.uses()
        if ops.name(use) in precision.FLOAT_UNDER_APEX and inputs.needs_float32(node, use)
    )
    return [
        node
        for node in dict.fromkeys([*found, *casts.uncovered])
        if casts.is_alive(node) and not casts.runs.is_off(node)
    ]


def narrow_totals(casts: Casts) -> Iterator[tuple[ast.stmt, ast.Name]]:
    """Each ``loss += term`` that may round a float32 term to float16. apex widened the total."""
    program, half = casts.program, casts.half

    def terms(node: ast.AST) -> list[ast.AST]:
        if isinstance(node, ast.BinOp):
            return [node.left, node.right]
        stores = program.definitions(node) if isinstance(node, ast.Name) else []
        return [*stores, *filter(None, map(program.assigned, stores))]

    losses: list[ast.AST] = [backward.loss for backward in casts.backwards]
    for node in closure(losses, terms):
        statement = program.statement(node)
        match statement:
            case ast.AugAssign(ast.Name() as total, ast.Add() | ast.Sub(), term) if total is node:
                is_wide = term not in half and not is_literal(term)
                uses = (
                    use for store in program.definitions(total) for use in program.references(store)
                )
                if is_wide and statement in casts.span and any(use in half for use in uses):
                    yield statement, total


def _is_result(use: ast.expr, casts: Casts) -> bool:
    """Whether this use may meet a float16 value on a way that the script takes."""
    if casts.is_in_module(casts.program.routine(use)):
        return casts.ops.name(use) in precision.FLOAT_UNDER_APEX or _goes_to_numpy(use, casts.ops)
    return not casts.hosts.keys().isdisjoint(casts.calls.above([use]))


def _goes_to_numpy(node: ast.expr, ops: Operations) -> bool:
    return any(last_name(outer) == "numpy" for outer in ops.program.ancestors(node))


def beyond_range(half: HalfValues) -> Iterator[ast.expr]:
    """The float16 operands beside a number that float16 cannot hold, as in ``p + 1e-9``."""
    for node, use in half.uses():
        other = [operand for operand in half.ops.operands(use) if operand is not node]
        is_arithmetic = isinstance(use, ast.BinOp) or half.ops.name(use) in ("clamp", "clamp_min")
        sizes = (n for operand in other if is_arithmetic for n in numbers(half.program, operand))
        if any(
            size and not precision.HALF_TINY <= abs(size) <= precision.HALF_MAX for size in sizes
        ):
            yield node
