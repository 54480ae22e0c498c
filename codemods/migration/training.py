"""Trace each optimizer from ``initialize`` to its backward passes and its steps."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from codemods.analysis.calls import Calls
from codemods.analysis.flow import Flow
from codemods.analysis.names import within
from codemods.analysis.scopes import Function
from codemods.analysis.syntax import (
    arguments,
    flatten,
    is_constant,
    is_pure,
    last_name,
    position,
    receiver,
    root,
    same,
)
from codemods.analysis.syntax import calls as calls_in
from codemods.migration.obstacle import Obstacle
from codemods.migration.patch import Patch
from codemods.migration.setups import Setup, items, named_arguments
from codemods.migration.switch import Switch
from codemods.migration.uses import member_of_amp

_SCALE_LOSS = "loss optimizers loss_id model delay_unscale delay_overflow_check".split()
_OPTIMIZER_METHODS = {"add_param_group", "load_state_dict", "state_dict", "zero_grad"}
#: Callees that look at an optimizer, schedule it or save it, and never step it.
_NEVER_STEPS = re.compile(
    r"(?i)schedul|warmup|checkpoint|ParamsHandler|(?-i:LR)|_lr\b|\b(save|format|info|debug)$"
)


@dataclass(frozen=True)
class Backward:
    """One ``with amp.scale_loss(loss, optimizers) as scaled: scaled.backward()``."""

    statement: ast.With
    loss: ast.expr
    optimizers: list[ast.expr]
    call: ast.Call
    is_delayed: bool
    #: The ``loss.backward()`` in the other arm of the ``if`` around it.
    twin: ast.Call | None

    @property
    def calls(self) -> list[ast.Call]:
        return [self.call, self.twin] if self.twin else [self.call]


@dataclass(eq=False)
class Unit:
    """The optimizers that share one GradScaler, and everything that is done with them."""

    #: Each optimizer as ``initialize`` receives it.
    members: dict[ast.expr, Setup]
    holders: set[ast.expr]
    steps: list[ast.Call]
    backwards: list[Backward] = field(default_factory=list)
    #: Whether one expression stands for several optimizers in turn.
    is_plural: bool = False

    @property
    def is_joint(self) -> bool:
        """Whether one loss feeds several optimizers."""
        return any(len(backward.optimizers) > 1 for backward in self.backwards)

    @property
    def setups(self) -> list[Setup]:
        return list(dict.fromkeys(self.members.values()))


def read_backward(call: ast.Call, calls: Calls) -> Backward:
    program = calls.program
    named = named_arguments(call, _SCALE_LOSS)
    statement = program.statement(call)
    if not isinstance(statement, ast.With) or [i.context_expr for i in statement.items] != [call]:
        raise Obstacle(call, "`scale_loss` is not alone in a `with`", "give it its own `with`")
    if not is_constant(named.get("delay_overflow_check", ast.Constant(False)), False):
        raise Obstacle(call, "GradScaler has no `delay_overflow_check`", "leave it out")
    if not {"loss", "optimizers"} <= set(named) or not all(
        is_pure(value) for name, value in named.items() if name != "loss"
    ):
        raise Obstacle(call, "an argument of `scale_loss` comes from a call", "use a variable")
    target, first = statement.items[0].optional_vars, statement.body[0]
    backward = first.value if isinstance(first, ast.Expr) else None
    scaled = receiver(backward) if isinstance(backward, ast.Call) else None
    is_backward = target and scaled and same(target, scaled) and last_name(backward) == "backward"
    if not is_backward or len(statement.body) > 1:
        raise Obstacle(
            statement.body[-1],
            "the `scale_loss` block does more than call `backward`, on gradients that are scaled",
            "move the rest below the block",
        )
    assert target
    assert isinstance(backward, ast.Call)
    for use in program.references(target):
        outer = (a for a in program.ancestors(use) if isinstance(a, ast.With))
        if not any(same(item.optional_vars or call, use) for a in outer for item in a.items):
            raise Obstacle(use, "the scaled loss is used outside its block", "use the loss itself")
    is_delayed = not is_constant(named.get("delay_unscale", ast.Constant(False)), False)
    optimizers = items(named["optimizers"])
    twin = _twin(statement, named["loss"], calls)
    return Backward(statement, named["loss"], optimizers, backward, is_delayed, twin)


def _twin(statement: ast.With, loss: ast.expr, calls: Calls) -> ast.Call | None:
    parent = calls.program.parent(statement)
    if not isinstance(parent, ast.If):
        return None
    other = parent.orelse if statement in parent.body else parent.body
    for call in (call for s in other if isinstance(s, ast.Expr) for call in calls_in(s)):
        if last_name(call) == "backward" and same(receiver(call) or call, loss):
            return call
    return None


def trace(
    setups: Sequence[Setup], backwards: Sequence[Backward], calls: Calls, switch: Switch
) -> list[Unit]:
    units = [
        _trace_one(setup, index, calls, switch)
        for setup in setups
        for index in range(len(items(setup.optimizers)))
    ]
    for step in [step for unit in units for step in unit.steps]:
        _merge(units, [unit for unit in units if step in unit.steps])
    for backward in backwards:
        owners = [[unit for unit in units if node in unit.holders] for node in backward.optimizers]
        if not (owners and all(owners)):
            raise Obstacle(
                backward.statement,
                "the optimizer of this `scale_loss` cannot be traced to an `initialize`",
                "pass it along as a plain argument or attribute",
            )
        _merge(units, [unit for found in owners for unit in found]).backwards.append(backward)
    for unit in units:
        unit.steps.sort(key=position)
        _check(unit, calls)
    # Scripts that never run together can each make a scaler for the code that they share.
    scripts = [set(calls.above(unit.members)) for unit in units]
    if sum(map(len, scripts)) == len(set().union(*scripts)) and not any(u.is_joint for u in units):
        modules = [{calls.program.module(routine) for routine in script} for script in scripts]
        if sum(map(len, modules)) == len(set().union(*modules)):
            _merge(units, units[:])
    return units


def _merge(units: list[Unit], linked: list[Unit]) -> Unit:
    first, *rest = dict.fromkeys(linked)
    for unit in rest:
        units.remove(unit)
        first.members |= unit.members
        first.holders |= unit.holders
        first.steps += [step for step in unit.steps if step not in first.steps]
        first.backwards += unit.backwards
        first.is_plural |= unit.is_plural
    return first


def _trace_one(setup: Setup, index: int, calls: Calls, switch: Switch) -> Unit:
    program = calls.program
    node = items(setup.optimizers)[index]
    flow = Flow(calls)
    flow.add(setup.call, (1,) if node is setup.optimizers else (1, index))
    sources = [
        s for s in calls.sources(node) if program.statement(s) is not program.statement(node)
    ]
    for source in [node, *sources]:
        if isinstance(source, ast.List | ast.ListComp):
            raise Obstacle(node, "the list of optimizers is built at run time", "write it out")
        if not isinstance(source, ast.Constant):
            flow.add(source)
        if isinstance(source, ast.Attribute | ast.Subscript):
            flow.add_place(source)
    for exit_ in flow.exits:
        _check_exit(exit_, setup, calls, switch)
    steps = [s for holder in flow.holders if (s := _step(holder, flow, switch))]
    parents = (program.parent(source) for source in sources)
    homes = {
        (program.routine(p), ast.unparse(p.targets[0]))
        for p in parents
        if isinstance(p, ast.Assign)
    }
    is_plural = len({routine for routine, _ in homes}) < len(homes) or any(
        isinstance(n, ast.Subscript) or isinstance(program.parent(n), ast.For)
        for n in [node, *sources]
    )
    return Unit({node: setup}, set(flow.holders) - flow.doubtful, steps, is_plural=is_plural)


def _check_exit(node: ast.expr, setup: Setup, calls: Calls, switch: Switch) -> None:
    """The optimizer goes where we cannot follow. That is fine if nothing there would step it."""
    program = calls.program
    call = program.call_around(node)
    if switch.is_off(node):
        return
    if call is None:
        routine = program.routine(node)
        # Whoever gets it from an outside function was not written for this project's loop.
        if isinstance(routine, Function) and not calls.is_handed_out(routine):
            is_finished = any(
                last_name(c) == "step" for s in flatten(routine.body) for c in calls_in(s)
            )
            if is_finished or routine is not program.routine(setup.call):
                return
        raise Obstacle(node, "the optimizer leaves the code that can be traced here")
    name = program.qualified(call.func)
    if member_of_amp(name) is not None or within(name, "builtins") or within(name, "logging"):
        return
    cls = program.class_of(program.routine(call)) if last_name(call) == "__init__" else None
    labels = [name or ast.unparse(call.func), *map(ast.unparse, cls.bases if cls else ())]
    labels += map(ast.unparse, getattr(program.parent(call), "targets", ()))
    if not any(map(_NEVER_STEPS.search, labels)):
        raise Obstacle(
            node,
            f"the optimizer is handed to `{ast.unparse(call.func)}`, which may step it",
            "call `optimizer.step()` in the training loop itself",
        )


def _step(holder: ast.expr, flow: Flow, switch: Switch) -> ast.Call | None:
    program = flow.program
    attribute = program.parent(holder)
    if not isinstance(attribute, ast.Attribute) or switch.is_off(holder):
        return None
    call = program.call_of(attribute)
    if attribute.attr != "step":
        if call and attribute.attr not in _OPTIMIZER_METHODS and holder not in flow.doubtful:
            raise Obstacle(
                call, f"the optimizer's own `{attribute.attr}` may step it or read gradients"
            )
        return None
    routine = program.routine(holder)
    is_wrapper = getattr(routine, "name", "") == "step" and program.instance_of(root(holder))
    has_backward = any(
        last_name(c) == "backward" for s in flatten(routine.body) for c in calls_in(s)
    )
    if holder in flow.doubtful or (is_wrapper and not has_backward):
        raise Obstacle(
            holder,
            "the optimizer is stepped through another object",
            "call `optimizer.step()` in the training loop itself",
        )
    if call is None or arguments(call) or not isinstance(program.parent(call), ast.Expr):
        raise Obstacle(
            attribute, "GradScaler supports only a plain `step()`, with no closure", "drop it"
        )
    return call


def _check(unit: Unit, calls: Calls) -> None:
    program = calls.program
    first = next(iter(unit.members))
    if not unit.backwards:
        raise Obstacle(first, "no `scale_loss` was found for this optimizer")
    if not unit.steps:
        raise Obstacle(first, "no `step()` was found for this optimizer")
    spellings = {(program.routine(node), ast.unparse(node)) for node in unit.members}
    if not unit.is_joint:
        unit.is_plural |= len({routine for routine, _ in spellings}) < len(spellings)
        return
    block = program.block(program.statement(unit.steps[0]))
    stepped = sorted(ast.unparse(receiver(step) or step) for step in unit.steps)
    together = all(program.statement(step) in block for step in unit.steps)
    if not together or any(
        sorted(map(ast.unparse, b.optimizers)) != stepped for b in unit.backwards
    ):
        raise Obstacle(
            unit.steps[0],
            "optimizers that share a loss do not always step together, as a shared scaler needs",
            "step them one after the other",
        )


def note_other_optimizers(units: Sequence[Unit], calls: Calls, patch: Patch) -> None:
    known = {step for unit in units for step in unit.steps}
    for routine in dict.fromkeys(map(calls.program.routine, known)):
        for call in (call for s in flatten(routine.body) for call in calls_in(s)):
            owner = receiver(call) if last_name(call) == "step" and call not in known else None
            name = last_name(owner)
            is_optimizer = "opt" in name.lower() and not _NEVER_STEPS.search(name)
            if is_optimizer and not any(owner in unit.holders for unit in units):
                patch.note(
                    call,
                    f"`{name}` never went through `initialize` and is left alone; gradients that "
                    "it gets from a scaled loss are not unscaled, just as under apex",
                )
