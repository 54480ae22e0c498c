"""For one use of a part of apex, the code of torch's that does the same, or why there is none."""

from __future__ import annotations

import ast
from collections.abc import Callable

from codemods.findings import Options
from codemods.migration.parts import data_parallel, normalization, optimizers
from codemods.migration.parts.arguments import Replacement, direct_call
from codemods.migration.parts.uses import Use
from codemods.program.calls import Calls
from codemods.program.origins import DISPLAYS, Added
from codemods.program.program import Program
from codemods.program.syntax import last_name
from codemods.training.obstacle import Obstacle


def _to_python_float(use: Use, calls: Calls, options: Options) -> Replacement:
    call = direct_call(use)
    if call.keywords or len(call.args) != 1 or isinstance(call.args[0], ast.Starred):
        raise Obstacle(call, "its argument is not written out")
    for origin in calls.origins.of(call.args[0]):
        is_listed = isinstance(origin, ast.Call) and last_name(origin) == "tolist"
        if is_listed or isinstance(origin, DISPLAYS | Added):
            raise Obstacle(call, "its argument may be a list, which has no `item()`")
    return Replacement("Tensor.item", is_method=True)


def _clip_grad_norm(use: Use, calls: Calls, options: Options) -> Replacement:
    return Replacement("nn.utils.clip_grad_norm_")


_FINDERS: dict[str, Callable[[Use, Calls, Options], Replacement]] = {
    "DistributedDataParallel": data_parallel.replacement,
    "FusedAdam": optimizers.adam,
    "FusedLayerNorm": normalization.layer_norm,
    "FusedSGD": optimizers.sgd,
    "SyncBatchNorm": normalization.sync_batch_norm,
    "clip_grad_norm": _clip_grad_norm,
    "convert_syncbn_model": normalization.conversion,
    "to_python_float": _to_python_float,
}


def replacement(use: Use, program: Program, options: Options) -> Replacement:
    """Raises Obstacle, with a reason that names the part."""
    try:
        return _find(use, program, options)
    except Obstacle as obstacle:
        raise Obstacle(obstacle.node, f"for {use.name or use.dotted}, {obstacle}") from None


def _find(use: Use, program: Program, options: Options) -> Replacement:
    is_current = use.dotted.endswith(f".{use.name}") and ".contrib." not in use.dotted
    if use.name not in _FINDERS or not is_current:
        raise Obstacle(use.node, "torch has nothing that does the same")
    if not options.supports(2, 0):
        raise Obstacle(use.node, "torch's counterpart behaved differently before 2.0")
    return _FINDERS[use.name](use, program.cached(Calls), options)
