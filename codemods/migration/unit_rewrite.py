"""Write the native calls of one unit: its scaler, autocast, backward, unscale and step."""

from __future__ import annotations

import ast
from collections.abc import Collection, Sequence

from codemods.edits import Code, Insert, Replace, Unwrap, Wrap
from codemods.migration.apex import members
from codemods.migration.apex.backwards import Backward
from codemods.migration.apex.uses import Use
from codemods.migration.gradients import Reads
from codemods.migration.native.creation import creations
from codemods.migration.native.enabled import render
from codemods.migration.native.spelling import Spelling
from codemods.migration.native.wiring import Wiring
from codemods.migration.regions import Regions
from codemods.program.syntax import parts, receiver


class UnitRewrite:
    def __init__(self, reads: Reads, regions: Regions, spelling: Spelling) -> None:
        self.reads, self.unit, self.switch = reads, reads.timeline.unit, reads.timeline.switch
        self.ops, self.spelling, self.patch = regions.ops, spelling, spelling.patch
        self.regions = [region for region in regions.found if region.unit is self.unit]
        self.arguments = [node for node, unit in regions.arguments.items() if unit is self.unit]
        self.steps = reads.timeline.scaled_steps()
        #: The code that means the scaler at each place that needs it.
        self.scaler: dict[ast.AST, str] = {}
        self.is_always_on = False

    def run(self, name: str, checkpoints: Sequence[Use], emptied: Collection[ast.stmt]) -> None:
        self._make_scaler(name, [use.node for use in checkpoints], emptied)
        for region in self.regions:
            first, last = region.statements[0], region.statements[-1]
            options = ["cache_enabled=False"] if region.needs_cache_off else []
            self.patch.add(Wrap(first, last, self._autocast(first, *options)))
        for argument in self.arguments:
            self.patch.add(Replace(argument, self._compute_first(argument)))
        for backward in self.unit.backwards:
            self._backward(backward)
        self._unscale()
        self._step()
        for use in checkpoints:
            members.rewrite_checkpoint(use, self.scaler[use.node], self.spelling, self.patch)

    def _make_scaler(
        self, name: str, more: Sequence[ast.AST], emptied: Collection[ast.stmt]
    ) -> None:
        reads = self.reads
        needs: list[ast.AST] = [backward.statement for backward in self.unit.backwards]
        needs += [*self.steps, *reads.unscales, *reads.limits, *reads.results, *more]
        wiring = Wiring(self.unit, name, needs, self.switch)
        self.is_always_on = not any(render(c.terms, "'") for c in creations(wiring, emptied))
        if not self.is_always_on:  # Then each autocast block has to ask the scaler.
            needs += [region.statements[0] for region in self.regions]
            needs += map(self.patch.program.statement, self.arguments)
            wiring = Wiring(self.unit, name, needs, self.switch)
        self.scaler = wiring.at
        self.patch.add(*wiring.edits)
        for creation in sorted(creations(wiring, emptied), key=lambda creation: creation.after):
            at = creation.statement
            enabled = render(creation.terms, self.spelling.quote(at))
            code = self.spelling.new_scaler(creation.target, enabled, at)
            self.patch.add(Insert(at, code, creation.after))

    def _autocast(self, at: ast.stmt, *options: str) -> str:
        enabled = [] if self.is_always_on else [f"enabled={self.scaler[at]}.is_enabled()"]
        return self.spelling.autocast(at, *enabled, *options)

    def _compute_first(self, loss: ast.expr) -> str:
        """Compute a loss under autocast ahead of its statement. Returns the variable for it."""
        statement = self.patch.program.statement(loss)
        name = self.patch.fresh_name(["loss", "total_loss"], statement)
        text = self.patch.program.module(loss).text(loss)
        value = text if loss.lineno == loss.end_lineno else ast.unparse(loss)
        self.patch.add(
            Insert(statement, f"with {self._autocast(statement)}:\n    {name} = {value}")
        )
        return name

    def _backward(self, backward: Backward) -> None:
        patch, statement, loss = self.patch, backward.statement, backward.loss
        scale = f"{self.scaler[statement]}.scale({{0}})"
        scaled = Code(scale, (loss,))
        if any(self.ops.calls.find(node, self.ops.computes) for node in parts(loss)):
            scaled = Code(scale.format(self._compute_first(loss)), ())
        patch.add(Unwrap(statement), Replace(receiver(backward.call) or loss, scaled))
        plain = receiver(backward.twin) if backward.twin else None
        if plain and not self.switch.is_off(plain):
            patch.add(Replace(plain, Code(scale, (plain,))))
        if backward.call in self.reads.timeline.after_discarding:
            patch.note(
                statement, "an overflow in the pass that was cleared no longer skips the step"
            )

    def _unscale(self) -> None:
        for statement, optimizers in self.reads.unscales.items():
            unscale = f"{self.scaler[statement]}.unscale_"
            lines = [f"{unscale}({ast.unparse(node)})" for node in optimizers]
            if self.unit.rounds:
                name = self.patch.fresh_name(["optimizer", "opt", "each"], statement)
                lines = [f"for {name} in {ast.unparse(optimizers[0])}:", f"    {unscale}({name})"]
            self.patch.add(Insert(statement, "\n".join(lines)))
        for operator, nodes in (("*", self.reads.limits), ("/", self.reads.results)):
            for node in nodes:
                code = Code(f"{{0}} {operator} {self.scaler[node]}.get_scale()", (node,))
                self.patch.add(Replace(node, code))

    def _step(self) -> None:
        patch, unit = self.patch, self.unit
        for step in self.steps:
            scaler = self.scaler[step]
            patch.add(Replace(step, Code(f"{scaler}.step({{0}})", (receiver(step) or step,))))
            if unit.ends_round(step):
                last = unit.rounds.get(step) or patch.program.statement(step)
                patch.add(Insert(last, f"{scaler}.update()", after=True))
        if unit.is_joint:
            patch.note(self.steps[0], "an overflow now skips only the optimizers that it reaches")
