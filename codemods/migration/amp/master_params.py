"""Replace ``amp.master_params``, merging the arms of ``if args.fp16:`` that become the same."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from codemods.edits import Code, Insert, Replace, Unwrap
from codemods.migration.amp.arms import Merge
from codemods.migration.native.enabled import unparse
from codemods.migration.native.spelling import Spelling
from codemods.program.scopes import Comprehension
from codemods.program.syntax import arguments, blocks, receiver, same
from codemods.training.precision.analysis import Training
from codemods.training.precision.parameters import holds_exactly


def rewrite_masters(
    calls: Sequence[ast.Call], merges: Sequence[Merge], training: Training, spelling: Spelling
) -> None:
    patch = spelling.patch
    optimizers = {call: (arguments(call) or [call])[0] for call in calls}
    spelled: dict[ast.Call, ast.expr] = {}
    for merge in merges:
        branch = merge.branch
        spelled |= merge.parameters
        if isinstance(branch, ast.If):
            patch.add(Unwrap(branch, "body" if merge.keeps_body else "orelse"))
        else:
            kept = branch.body if merge.keeps_body else branch.orelse
            patch.add(Replace(branch, Code("{0}", (kept,))))
    for call, optimizer in optimizers.items():
        if plain := spelled.get(call) or _model_parameters(call, optimizer, training):
            patch.add(Replace(call, unparse(plain, spelling.quote(call))))
        else:
            _list_parameters(call, optimizer, spelling)


def _model_parameters(call: ast.Call, optimizer: ast.expr, training: Training) -> ast.expr | None:
    """The ``model.parameters()`` that the optimizer was made from, if it still means that."""
    program, models = training.program, training.models
    holders = models.flow.holders.keys() - models.flow.doubtful
    at_hand = [node for node in holders if program.routine(node) is program.routine(call)]
    for maker in training.calls.sources(optimizer):
        for value in arguments(maker)[:1] if isinstance(maker, ast.Call) else ():
            model = receiver(value) if isinstance(value, ast.Call) else None
            is_at_hand = model is not None and any(same(model, node) for node in at_hand)
            if is_at_hand and holds_exactly(optimizer, value, models):
                return value
    return None


def _list_parameters(call: ast.Call, optimizer: ast.expr, spelling: Spelling) -> None:
    patch, program = spelling.patch, spelling.patch.program
    template = spelling.quoted('[p for group in {0}.param_groups for p in group["params"]]', call)
    statement, around = program.statement(call), program.call_around(call)
    is_consumed = getattr(program.parent(call), "iter", None) is call or (
        around is not None and program.qualified(around.func) != "builtins.next"
    )
    if not is_consumed:  # apex gave a generator, which runs out.
        patch.add(Replace(call, Code(f"({template[1:-1]})", (optimizer,))))
        return
    is_conditional = ast.IfExp | ast.BoolOp | ast.Lambda | Comprehension
    is_movable = not blocks(statement) and not any(
        isinstance(outer, is_conditional) for outer in program.ancestors(call)
    )
    if is_movable and around:
        name = patch.fresh_name(["params", "optimized_params"], call)
        patch.add(
            Insert(statement, Code(f"{name} = {template}", (optimizer,))), Replace(call, name)
        )
    else:
        patch.add(Replace(call, Code(template, (optimizer,))))
