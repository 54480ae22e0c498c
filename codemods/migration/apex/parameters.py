"""Say ``amp.master_params(optimizer)`` without amp."""

from __future__ import annotations

import ast

from codemods.migration.operations import Operations
from codemods.program.syntax import is_constant, last_name, receiver, same


def is_all_of(call: ast.expr, optimizer: ast.expr, ops: Operations) -> bool:
    """Whether ``call`` is ``model.parameters()``, and the optimizer is known to hold just those.

    If it held fewer, the rest would count towards a norm with gradients that are still scaled.
    """
    if not isinstance(call, ast.Call) or last_name(call) != "parameters":
        return False
    models = list(ops.models.holders)
    is_only_model = sum(map(len, ops.model_lists)) == 1
    if (
        receiver(call) not in models
        or not is_only_model
        or ops.program.mentioning("add_param_group(")
    ):
        return False
    made = constructors(optimizer, ops)
    return bool(made) and all(
        isinstance(maker, ast.Call)
        and not ops.calls.find(maker, lambda node: last_name(node).endswith("parameters"))
        and _lists_everything(
            next(iter([*maker.args, *(k.value for k in maker.keywords)]), maker), ops
        )
        for maker in made
    )


def constructors(optimizer: ast.expr, ops: Operations) -> list[ast.AST]:
    """Where an optimizer comes from, not counting its way through ``initialize``."""
    program = ops.program
    setups = {program.statement(call) for call in ops.setup_calls}
    return [s for s in ops.calls.sources(optimizer) if program.statement(s) not in setups]


def _lists_everything(params: ast.expr, ops: Operations) -> bool:
    [source, *others] = ops.calls.sources(params) or [params]
    if others or (isinstance(params, ast.Name) and _is_edited(params, ops)):
        return False
    if isinstance(source, ast.Call):
        return last_name(source) == "parameters" and receiver(source) in ops.models.holders
    groups = [_params_of(item) for item in source.elts] if isinstance(source, ast.List) else []
    tests = [test for group in groups if (test := _selection(group, ops))]
    return len(groups) == len(tests) == 2 and any(
        isinstance(a, ast.UnaryOp) and isinstance(a.op, ast.Not) and same(a.operand, b)
        for a, b in (tests, tests[::-1])
    )


def _is_edited(name: ast.Name, ops: Operations) -> bool:
    uses = (
        use for binding in ops.program.definitions(name) for use in ops.program.references(binding)
    )
    return any(not ops.program.call_around(use) for use in uses)


def _params_of(group: ast.expr) -> ast.expr | None:
    pairs = zip(group.keys, group.values, strict=True) if isinstance(group, ast.Dict) else ()
    return next((value for key, value in pairs if is_constant(key, "params")), None)


def _selection(node: ast.expr | None, ops: Operations) -> ast.expr | None:
    """The test of ``[p for name, p in model.named_parameters() if test]``."""
    match node:
        case ast.ListComp(generators=[ast.comprehension(iter=ast.Call() as source, ifs=[test])]):
            is_model = receiver(source) in ops.models.holders
            return test if is_model and last_name(source) == "named_parameters" else None
    return None
