"""Sort the optimizers into units, each with one scaler, its backward passes and its steps."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass, field

from codemods.migration.apex.backwards import Backward
from codemods.migration.apex.setups import Setup, items
from codemods.migration.optimizers import NEVER_STEPS, Trail
from codemods.migration.patch import Patch
from codemods.migration.switch import Switch
from codemods.program.calls import Calls
from codemods.program.syntax import calls_under, last_name, position, receiver, same
from codemods.training.obstacle import Obstacle


@dataclass(eq=False)
class Unit:
    """The optimizers that share one GradScaler, and everything that is done with them."""

    #: Each optimizer as ``initialize`` receives it.
    members: dict[ast.expr, Setup]
    #: The expressions that are one of the optimizers, and those that are a list of them.
    holders: set[ast.expr]
    lists: set[ast.expr]
    steps: list[ast.Call]
    #: Whether one expression stands for several optimizers in turn.
    is_plural: bool
    backwards: list[Backward] = field(default_factory=list)
    #: For a list that shares its losses: each ``for optimizer in optimizers`` that steps them.
    rounds: dict[ast.Call, ast.For] = field(default_factory=dict)

    @property
    def is_joint(self) -> bool:
        """Whether one loss feeds several optimizers."""
        return any(len(b.optimizers) > 1 or b.optimizers[0] in self.lists for b in self.backwards)

    @property
    def setups(self) -> list[Setup]:
        return list(dict.fromkeys(self.members.values()))

    def ends_round(self, step: ast.Call) -> bool:
        """Whether all optimizers have stepped after this one, or after the loop around it."""
        return not self.is_joint or step in self.rounds or step is self.steps[-1]


def trace(setups: Sequence[Setup], backwards: Sequence[Backward], switch: Switch) -> list[Unit]:
    trails = [Trail(s, index, switch) for s in setups for index in range(len(items(s.optimizers)))]
    units = [
        Unit(
            {trail.node: trail.setup},
            trail.flow.holders.keys() - trail.flow.doubtful,
            trail.flow.containers,
            trail.steps,
            trail.is_plural,
        )
        for trail in trails
    ]
    for step in [step for unit in units for step in unit.steps]:
        _merge(units, [unit for unit in units if step in unit.steps])
    for backward in backwards:
        owners = [[u for u in units if node in u.holders | u.lists] for node in backward.optimizers]
        if not (owners and all(owners)):
            raise Obstacle(
                backward.statement,
                "the optimizer of this `scale_loss` cannot be traced to an `initialize`",
                "pass it along as a plain argument or attribute",
            )
        _merge(units, [unit for found in owners for unit in found]).backwards.append(backward)
    for unit in units:
        unit.steps.sort(key=position)
        _check(unit, switch.calls)
    if _are_separate_scripts(units, switch.calls):
        _merge(units, units[:])
    return units


def _merge(units: list[Unit], linked: list[Unit]) -> Unit:
    first, *rest = dict.fromkeys(linked)
    for unit in rest:
        units.remove(unit)
        first.members |= unit.members
        first.holders |= unit.holders
        first.lists |= unit.lists
        first.steps += [step for step in unit.steps if step not in first.steps]
        first.backwards += unit.backwards
        first.is_plural |= unit.is_plural
    return first


def _are_separate_scripts(units: Sequence[Unit], calls: Calls) -> bool:
    """Scripts that never run together can give their scalers one name in the code they share."""
    files = [set(map(calls.program.module, calls.above(unit.members))) for unit in units]
    are_disjoint = sum(map(len, files)) == len(set().union(*files))
    return are_disjoint and not any(unit.is_joint for unit in units)


def _check(unit: Unit, calls: Calls) -> None:
    first = next(iter(unit.members))
    if not unit.backwards:
        raise Obstacle(first, "no `scale_loss` was found for this optimizer")
    if not unit.steps:
        raise Obstacle(first, "no `step()` was found for this optimizer")
    spellings = {(calls.program.routine(node), ast.unparse(node)) for node in unit.members}
    has_several = len({routine for routine, _ in spellings}) < len(spellings)
    unit.is_plural = not unit.is_joint and (unit.is_plural or has_several)
    if unit.is_joint and not (_step_in_a_row(unit, calls) or _find_rounds(unit, calls)):
        raise Obstacle(
            unit.steps[0],
            "optimizers that share a loss do not always step together, as a shared scaler needs",
            "step them one after the other",
        )


def _step_in_a_row(unit: Unit, calls: Calls) -> bool:
    program = calls.program
    block = program.block(program.statement(unit.steps[0]))
    stepped = sorted(ast.unparse(receiver(step) or step) for step in unit.steps)
    return all(program.statement(step) in block for step in unit.steps) and all(
        sorted(map(ast.unparse, backward.optimizers)) == stepped for backward in unit.backwards
    )


def _find_rounds(unit: Unit, calls: Calls) -> bool:
    """Whether each step is in a plain loop over the very list that every ``scale_loss`` gets."""
    program = calls.program
    listed = [node for backward in unit.backwards for node in backward.optimizers]
    for step in unit.steps:
        loop = program.parent(program.statement(step))
        if not (isinstance(loop, ast.For) and same(loop.target, receiver(step) or step)):
            return False
        is_plain = not loop.orelse and all(isinstance(s, ast.Expr) for s in loop.body)
        if not is_plain or not all(same(loop.iter, node) for node in listed):
            return False
        unit.rounds[step] = loop
    made = {source for node in listed for source in calls.sources(node)}
    return sum(isinstance(source, ast.List | ast.ListComp) for source in made) == 1


def note_other_optimizers(units: Sequence[Unit], patch: Patch) -> None:
    known = {holder for unit in units for holder in unit.holders}
    routines = dict.fromkeys(patch.program.routine(step) for unit in units for step in unit.steps)
    for call in (call for routine in routines for call in calls_under(routine.body)):
        name = last_name(receiver(call))
        is_optimizer = "opt" in name.lower() and not NEVER_STEPS.match(name)
        if last_name(call) == "step" and is_optimizer and receiver(call) not in known:
            patch.note(
                call,
                f"`{name}` never went through `initialize` and is left alone; gradients that it "
                "gets from a scaled loss are not unscaled, just as under apex",
            )
