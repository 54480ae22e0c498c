"""Code that no block of autocast makes run as it did. Each function yields its obstacles."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from codemods.migration.obstacle import Obstacle
from codemods.migration.patch import Patch
from codemods.program.calls import Code
from codemods.program.program import methods
from codemods.program.scopes import Function
from codemods.program.syntax import argument, expressions, flatten, is_constant, items, last_name
from codemods.torch_api import libraries, precision
from codemods.training.precision.casts import Casts
from codemods.training.precision.models import Callee
from codemods.training.precision.special_operations import unfound_losses


def find_conflicts(casts: Casts, refused: Sequence[ast.Call]) -> Iterator[Obstacle]:
    """``refused`` are the calls of binary cross entropy that were found."""
    for made in unfound_losses(refused, casts):
        reason = "CUDA autocast refuses this loss, and the place that calls it cannot be found"
        yield Obstacle(made, reason, "use BCEWithLogitsLoss")
    yield from _backward_code(casts)
    yield from _lazy_passes(casts)
    yield from _missing_passes(casts)


def _backward_code(casts: Casts) -> Iterator[Obstacle]:
    """apex also cast during the backward pass. Autocast has ended by then."""
    program, ops = casts.program, casts.ops

    def multiplies(node: ast.expr) -> bool:
        is_recomputed = last_name(node) == "enable_grad"
        is_product = ops.name(node) in precision.LOWERED | precision.LOWERED_BY_AUTOCAST
        return (
            is_recomputed or is_product or ops.models.callee(node) not in (None, Callee.WEIGHTLESS)
        )

    classes = dict.fromkeys(program.parent(f) for f in casts.live if f.name == "backward")
    for cls in (cls for cls in classes if isinstance(cls, ast.ClassDef)):
        if not any(base.endswith("Function") for base in program.library_bases(cls)):
            continue
        for method in methods([cls], "backward"):
            is_cast = "custom_bwd" in map(last_name, method.decorator_list)
            if not is_cast and any(ops.calls.find(n, multiplies) for n in ops.calls.body(method)):
                yield Obstacle(
                    method,
                    "this `backward` multiplies tensors after autocast has ended",
                    "decorate the Function with torch.amp.custom_fwd and custom_bwd",
                )
    for node in (node for name in libraries.BACKWARD_HOOKS for node in program.attributes(name)):
        call = program.call_of(node)
        hooks = (o for value in (call.args if call else ()) for o in ops.calls.origins.of(value))
        inside = (n for hook in hooks if isinstance(hook, Code) for n in ops.calls.body(hook))
        if casts.is_alive(node) and any(ops.calls.find(n, multiplies) for n in inside):
            reason = "this hook multiplies tensors after autocast has ended"
            yield Obstacle(node, reason, "give it an autocast block of its own")


def _lazy_passes(casts: Casts) -> Iterator[Obstacle]:
    """A generator or a ``map`` in a variable runs when it is consumed, maybe outside the block."""
    program = casts.program
    for statement in casts.marks:
        if not (isinstance(statement, ast.Assign) and len(items(statement.targets[0])) == 1):
            continue
        value, uses = statement.value, program.references(statement.targets[0])
        is_lazy = isinstance(value, ast.GeneratorExp) or last_name(value) == "map"
        is_kept = not uses or any(program.statement(use) not in casts.span for use in uses)
        if is_lazy and is_kept and casts.calls.does(statement, casts.ops.runs_module):
            yield Obstacle(value, "this forward pass runs later, when it is iterated", "use a list")


def _missing_passes(casts: Casts) -> Iterator[Obstacle]:
    program, calls = casts.program, casts.calls
    for setup in () if casts.marks or casts.backwards else casts.runs.setups:
        yield Obstacle(setup.call, "no call of this model was found")
    for backward in casts.backwards:
        if casts.activity.is_off(backward.statement):  # As in a notebook out of order.
            reason = "no `initialize` is seen to run before this"
            yield Obstacle(backward.statement, reason, "move it above the loop")
        above = calls.above([backward.call])
        made = (o for o in calls.origins.of(backward.loss) if isinstance(o, ast.Call | ast.BinOp))
        if not (
            casts.calls.does(backward.statement, casts.ops.may_run_model)
            or any(program.routine(statement) in above for statement in casts.marks)
            or any(program.statement(node) in casts.marks for node in made)
        ):
            yield Obstacle(
                backward.statement,
                "the forward pass behind this loss cannot be found",
                "compute the loss in this function or in its caller",
            )


def existing_autocast(casts: Casts, patch: Patch) -> Iterator[Obstacle]:
    """The program's own autocast and the new blocks would override each other."""
    program, calls = casts.program, casts.calls
    starts = {program.routine(statement) for statement in casts.marks}
    for manager, owner in _autocast_users(casts):
        body = list(flatten(owner.body))
        nodes = [node for statement in body for node in expressions(statement)]
        is_around = not (
            casts.marks.keys().isdisjoint(body) and starts.isdisjoint(calls.below(nodes))
        )
        is_first = calls.library(manager).startswith(("torch.cuda.", "torch.cpu."))
        flag = argument(manager, "enabled", 0 if is_first else 2)
        is_inside = casts.may_be_cast(owner.body[0]) and (
            program.routine(owner.body[0]) not in casts.drivers or owner in casts.marks
        )
        is_switched = not (flag is None or isinstance(flag, ast.Constant))
        is_inside = is_inside and not casts.runs.is_off(manager)
        if (is_around and not is_inside) or (is_inside and is_switched):
            yield Obstacle(
                manager,
                "this autocast and the one that replaces apex would override each other",
                "delete the apex branch and keep this one",
            )
        elif is_inside and is_constant(flag, False):
            patch.note(manager, "apex ignored this, and now it does turn mixed precision off")


def _autocast_users(casts: Casts) -> Iterator[tuple[ast.Call, ast.With | Function]]:
    """Each call of autocast that a ``with`` or a decorator may get, with what that governs."""
    program = casts.program
    for module in program.mentioning("autocast"):
        found: list[tuple[ast.expr, ast.With | Function]] = []
        found += ((item.context_expr, w) for w in module.nodes(ast.With) for item in w.items)
        found += ((item, f) for f in module.nodes(ast.FunctionDef) for item in f.decorator_list)
        for manager, owner in (pair for pair in found if casts.is_alive(pair[1].body[0])):
            made = (o for o in casts.calls.origins.of(manager) if isinstance(o, ast.Call))
            for call in made:
                names = (name for name in casts.calls.outside(call) if isinstance(name, str))
                yield from [(call, owner)] if any(n.endswith(".autocast") for n in names) else ()
