"""Write the autocast blocks, each enabled in just the runs that use mixed precision there."""

from __future__ import annotations

import ast
from collections.abc import Collection, Sequence

from codemods.edits import Insert, Replace, Wrap
from codemods.migration.native.creation import Creation, creations
from codemods.migration.native.enabled import Term, render, terms_of_setup
from codemods.migration.native.operands import Operands
from codemods.migration.native.regions import Region, Regions
from codemods.migration.native.scalers import Scaler
from codemods.migration.native.wiring import Variable, Wiring
from codemods.program.syntax import position
from codemods.training.analysis import Training
from codemods.training.loop import Setup
from codemods.training.obstacle import Obstacle


class Blocks:
    """A block asks a scaler whether it is on, or else a flag that is set beside each setup.

    If ``only_at_o1``, the models cast themselves at the other levels.
    """

    def __init__(
        self,
        training: Training,
        regions: Regions,
        operands: Operands,
        emptied: Collection[ast.stmt],
        only_at_o1: bool = False,
    ) -> None:
        self.training, self.regions, self.casts = training, regions, regions.casts
        self.operands, self.spelling, self.patch = operands, operands.spelling, operands.patch
        self.program = training.program
        self.emptied, self.only_at_o1 = emptied, only_at_o1
        self.found = list(regions.found)
        self._asks: dict[Region, Scaler] = {}
        self._flagged: list[Region] = []
        self._flag_name = ""
        #: The variable that now holds each hoisted argument.
        self.hoisted: dict[ast.expr, str] = {}

    def write_with(self, scalers: Sequence[Scaler]) -> dict[Scaler, dict[ast.AST, str]]:
        """Write the scalers too, and return the name of each at the places that need it."""
        self._choose_conditions(scalers)
        self._name_hoisted()
        names = {scaler: scaler.write(self.spelling, self.hoisted) for scaler in scalers}
        self._write(names)
        return names

    def _choose_conditions(self, scalers: Sequence[Scaler]) -> None:
        for region in self.regions.found:
            if self.training.runs.is_added or self._is_always_on(region, scalers):
                continue
            scaler = next(
                (s for s in self._nearest(region, scalers) if self._can_ask(s, region)), None
            )
            if scaler:
                self._asks[region] = scaler
                scaler.needs.append(region.first)
            else:
                self._flag_or_drop(region)

    def _is_always_on(self, region: Region, scalers: Sequence[Scaler]) -> bool:
        if self.only_at_o1:
            return False
        marked = self.regions.marked(region)
        if all(map(self.casts.activity.is_always_on, marked)):
            return True
        is_fixed = not any(render(c.terms, "'") for scaler in scalers for c in scaler.wire()[1])
        return is_fixed and self.casts.is_in_iteration(region.first)

    def _nearest(self, region: Region, scalers: Sequence[Scaler]) -> list[Scaler]:
        def distance(scaler: Scaler) -> tuple[bool, int]:
            here, routine = region.first, self.program.routine(region.first)
            later = [
                b.statement.lineno - here.lineno
                for b in scaler.backwards
                if self.program.routine(b.statement) is routine
                and b.statement.lineno >= here.lineno
            ]
            return not later, min(later, default=0)

        return [] if self.only_at_o1 else sorted(scalers, key=distance)

    def _can_ask(self, scaler: Scaler, region: Region) -> bool:
        if not scaler.can_reach(region.first):
            return False
        wiring, _ = scaler.wire([region.first])
        calls, program = self.training.calls, self.program
        if self.casts.is_in_iteration(region.first):
            leading = calls.above(b.statement for b in scaler.backwards)
            if program.routine(region.first) in leading:
                return True
        others = [s for s in self.training.setups if not self._is_like_any(s, scaler.setups)]
        kin = {c for home in wiring.on_self if (c := program.class_of(home))}
        return not any(
            routine in wiring.homes or program.class_of(routine) in kin
            for routine in calls.above(setup.call for setup in others)
        )

    def _is_like_any(self, setup: Setup, others: Sequence[Setup]) -> bool:
        """Whether it is on in the same runs as one of the others."""
        runs = self.training.runs

        def runs_with(setup: Setup) -> object:
            terms = terms_of_setup(setup, self.training.calls)
            return runs.facts[setup.call], [runs.conditions.key(term.node) for term in terms]

        return setup in others or runs_with(setup) in map(runs_with, others)

    def _flag_or_drop(self, region: Region) -> None:
        try:
            self._wire_flag([*self._flagged, region])
            self._flagged.append(region)
        except Obstacle:
            marked = self.regions.marked(region)
            if not self.training.optimizers or self.casts.is_in_iteration(region.first):
                raise
            self.operands.widen(n for s in marked for n in self.casts.half_operands_in(s))
            self.found.remove(region)
            self.patch.note(
                region.first,
                "this evaluation now runs in float32, because nothing here tells whether "
                "`initialize` has run; put it under torch.autocast if it needs the memory",
            )

    def _wire_flag(self, regions: Sequence[Region]) -> tuple[Wiring, list[Creation]]:
        training = self.training
        if not self._flag_name:
            wishes = ["use_amp", "use_autocast", "autocast_enabled"]
            self._flag_name = self.patch.shared_name(wishes, list(self.casts.drivers))
        terms = {setup: self._terms(setup) for setup in training.setups}
        variable = Variable(self._flag_name, terms, training.models.flow.holders)
        wiring = Wiring(variable, [region.first for region in regions], training.runs)
        return wiring, sorted(creations(wiring, self.emptied), key=lambda made: made.after)

    def _terms(self, setup: Setup) -> tuple[Term, ...]:
        terms = tuple(terms_of_setup(setup, self.training.calls))
        if self.only_at_o1 and setup.level:
            return (*(t for t in terms if t.kind != "not O0"), Term(setup.level, "O1"))
        return terms

    def _name_hoisted(self) -> None:
        for region in self.found:
            for index, value in enumerate(sorted(region.hoisted, key=position)):
                is_loss = any(value is backward.loss for backward in self.training.backwards)
                wishes = ["loss", "total_loss"] if is_loss else [f"result{index or ''}"]
                self.hoisted[value] = self.patch.fresh_name(wishes, region.first)

    def _write(self, scaler_names: dict[Scaler, dict[ast.AST, str]]) -> None:
        conditions = {r: f"{scaler_names[s][r.first]}.is_enabled()" for r, s in self._asks.items()}
        conditions |= self._write_flag()
        for region in self.found:
            options = [f"enabled={conditions[region]}"] if region in conditions else []
            options += ["cache_enabled=False"] * self.regions.needs_cache_off(region)
            autocast = self.spelling.autocast(region.first, *options)
            if region.hoisted:
                self._hoist(region, autocast)
            else:
                self.patch.add(Wrap(region.first, region.statements[-1], autocast))

    def _write_flag(self) -> dict[Region, str]:
        if not self._flagged:
            return {}
        wiring, made = self._wire_flag(self._flagged)
        values = [render(c.terms, self.spelling.quote(c.statement)) for c in made]
        if not any(values):
            return {}
        self.patch.add(*wiring.edits)
        for creation, value in zip(made, values, strict=True):
            code = f"{creation.target} = {value or True}"
            self.patch.add(Insert(creation.statement, code, creation.after))
        return {region: wiring.at[region.first] for region in self._flagged}

    def _hoist(self, region: Region, autocast: str) -> None:
        lines = [f"with {autocast}:"]
        losses = [backward.loss for backward in self.training.backwards]
        for value in region.hoisted:
            if any(
                e.node is not value and self.program.contains(value, e.node)
                for e in self.patch.edits
            ):
                reason = "this argument runs a forward pass that needs more than autocast"
                raise Obstacle(value, reason, "compute it in a statement of its own")
            is_one_line = value.lineno == value.end_lineno
            text = self.program.module(value).text(value) if is_one_line else ast.unparse(value)
            lines.append(f"    {self.hoisted[value]} = {text}")
            if value not in losses or self.spelling.dtype != "float16":
                self.patch.add(Replace(value, self.hoisted[value]))
        self.patch.add(Insert(region.first, "\n".join(lines)))
