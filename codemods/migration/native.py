"""Plan the native form of one group, or raise the Obstacle that prevents it."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from codemods.analysis.calls import Calls
from codemods.analysis.program import Program
from codemods.analysis.syntax import arguments, last_name, parts, receiver, same
from codemods.edits import Code, Insert, Replace, Unwrap, Wrap
from codemods.migration import hazards, members, unimport
from codemods.migration.arms import Arms
from codemods.migration.creation import creations
from codemods.migration.enabled import render
from codemods.migration.forwards import Forwards
from codemods.migration.gradients import Gradients, Reads
from codemods.migration.obstacle import Obstacle
from codemods.migration.operations import Operations
from codemods.migration.parameters import is_all_of
from codemods.migration.patch import Patch, names_in
from codemods.migration.regions import Regions
from codemods.migration.setups import leftover, note_level, read_setup
from codemods.migration.spelling import Spelling
from codemods.migration.switch import Switch
from codemods.migration.training import Backward, Unit, note_other_optimizers, read_backward, trace
from codemods.migration.uses import AmpFile, Use
from codemods.migration.wiring import Wiring
from codemods.model import Options

_CALLED = ("initialize", "scale_loss", "master_params")


def go_native(files: Sequence[AmpFile], program: Program, options: Options) -> Patch:
    patch = Patch(program)
    answers = {file: unimport.known_answers(file) for file in files}
    uses = [use for file in files for use in file.uses if use.member]
    if uses:
        known = {test: answer for found in answers.values() for test, answer in found.items()}
        _Rewrite(uses, known, Spelling(options, patch), patch).run()
    for file in files:
        unimport.remove_imports(file, answers[file], patch)
    return patch


class _Rewrite:
    def __init__(
        self, uses: Sequence[Use], answers: dict[ast.expr, bool], spelling: Spelling, patch: Patch
    ) -> None:
        self.uses, self.spelling, self.patch = uses, spelling, patch
        self.program = patch.program
        self.calls = Calls(self.program)
        self._check_members()
        self.setups = [read_setup(call, self.calls) for call in self._calls_of("initialize")]
        self.switch = Switch(self.calls, [setup.call for setup in self.setups], answers)
        backwards = [read_backward(call, self.calls) for call in self._calls_of("scale_loss")]
        self.units = trace(self.setups, backwards, self.calls, self.switch)
        self.ops = Operations(self.calls, self.setups)
        self.reads = {u: Gradients(u, self.units, self.ops, self.switch).plan() for u in self.units}
        self.regions = Regions(Forwards(self.units, self.ops, self.switch).marks, self.ops)
        self.leftovers = {self.program.statement(s.call): leftover(s, patch) for s in self.setups}
        self.names: set[str] = set()

    def _calls_of(self, member: str) -> list[ast.Call]:
        found = (self.program.call_of(use.node) for use in self.uses if use.member == member)
        return [call for call in found if call]

    def _check_members(self) -> None:
        for use in self.uses:
            if use.member not in (*_CALLED, *members.CHECKPOINTS, *members.CASTS):
                raise Obstacle(use.node, f"`amp.{use.member}` has no native form")
            if use.member in _CALLED and not self.program.call_of(use.node):
                raise Obstacle(
                    use.node, f"`amp.{use.member}` is passed on or stored", "call it directly"
                )
        if not self._calls_of("initialize"):
            raise Obstacle(
                self.uses[0].node, "the `initialize` that goes with this is not in the project"
            )
        if self.spelling.is_old and self.spelling.device != "cuda":
            raise Obstacle(self.uses[0].node, "before torch 2.3, GradScaler only works on CUDA")
        hazards.check_private_state(self.program)

    def run(self) -> None:
        if any(setup.levels != {"O0"} for setup in self.setups):
            hazards.check_casts(self.regions, self.switch, self.patch)
        note_other_optimizers(self.units, self.calls, self.patch)
        for setup in self.setups:
            note_level(setup, self.patch)
        for unit in self.units:
            self._rewrite_unit(unit, self.reads[unit])
        for statement, code in self.leftovers.items():
            if code is not None and code.parts:
                self.patch.add(Replace(statement, code))
            elif code is not None:
                self.patch.remove(statement)
        for use in self.uses:
            if use.member in members.CASTS:
                members.rewrite_cast(use, self.spelling, self.patch)
        self._rewrite_master_params()

    def _rewrite_unit(self, unit: Unit, reads: Reads) -> None:
        patch, program = self.patch, self.program
        steps = reads.timeline.scaled_steps()
        checkpoints = [use for use in self.uses if use.member in members.CHECKPOINTS]
        if checkpoints and len(self.units) > 1:
            raise Obstacle(checkpoints[0].node, "one saved state cannot serve several scalers")
        needs: list[ast.AST] = [backward.statement for backward in unit.backwards]
        needs += [*steps, *reads.unscales, *reads.limits, *reads.results]
        scaler, is_always_on = self._wire(unit, [*needs, *(use.node for use in checkpoints)])

        def autocast(at: ast.stmt, *more: str) -> str:
            enabled = [] if is_always_on else [f"enabled={scaler[at]}.is_enabled()"]
            return self.spelling.autocast(at, *enabled, *more)

        for region in (region for region in self.regions.found if region.unit is unit):
            first, last = region.statements[0], region.statements[-1]
            patch.add(
                Wrap(
                    first, last, autocast(first, *["cache_enabled=False"] * region.needs_cache_off)
                )
            )
        for backward in unit.backwards:
            self._rewrite_backward(
                backward, scaler[backward.statement], autocast(backward.statement)
            )
        for statement, optimizers in reads.unscales.items():
            lines = (f"{scaler[statement]}.unscale_({ast.unparse(node)})" for node in optimizers)
            patch.add(Insert(statement, "\n".join(lines)))
        for operator, nodes in (("*", reads.limits), ("/", reads.results)):
            for node in nodes:
                patch.add(
                    Replace(node, Code(f"{{0}} {operator} {scaler[node]}.get_scale()", (node,)))
                )
        for step in steps:
            patch.add(Replace(step, Code(f"{scaler[step]}.step({{0}})", (receiver(step) or step,))))
            if step is steps[-1] or not unit.is_joint:
                patch.add(Insert(program.statement(step), f"{scaler[step]}.update()", after=True))
        if unit.is_joint:
            patch.note(
                steps[0], "an overflow now skips only the optimizers that it reaches, not all"
            )
        for call in reads.timeline.after_discarding if len(unit.backwards) > 1 else ():
            patch.note(
                call, "an overflow in an earlier pass that was cleared no longer skips the step"
            )
        for use in checkpoints:
            members.rewrite_checkpoint(use, scaler[use.node], self.spelling, patch)

    def _wire(self, unit: Unit, needs: list[ast.AST]) -> tuple[dict[ast.AST, str], bool]:
        """Make the scaler. Returns its name at each need, and whether it is always enabled."""
        starts = [r.statements[0] for r in self.regions.found if r.unit is unit]
        emptied = [s for s, code in self.leftovers.items() if code is not None and not code.parts]
        name = self._name(unit, [*needs, *starts])
        wiring = Wiring(unit, name, needs, self.switch)
        is_always_on = not any(render(c.terms, "'") for c in creations(wiring, emptied))
        if not is_always_on:
            wiring = Wiring(unit, name, [*needs, *starts], self.switch)
        self.patch.add(*wiring.edits)
        for creation in sorted(creations(wiring, emptied), key=lambda creation: creation.after):
            at = creation.statement
            enabled = render(creation.terms, self.spelling.quote(at))
            code = self.spelling.new_scaler(creation.target, enabled, at)
            is_attribute = isinstance(self.program.parent(at), ast.ClassDef)
            if is_attribute:  # Set apart from the docstring or the first method.
                code = f"\n{code}" if creation.after else f"{code}\n\n"
            self.patch.add(Insert(at, code, creation.after))
        return wiring.at, is_always_on

    def _name(self, unit: Unit, needs: Sequence[ast.AST]) -> str:
        program = self.program
        optimizer = last_name(next(iter(unit.members))) or "optimizer"
        derived = re.sub(r"(?i)opt(?:im(?:i[sz]er)?)?", "scaler", optimizer, count=1)
        names = ["scaler", "grad_scaler", "amp_scaler"]
        if len(self.units) > 1:
            names = [derived] * (derived != optimizer) + [f"{optimizer}_scaler"]
        routines = [*self.reads[unit].timeline.routines, *map(program.routine, needs)]
        classes = [
            kin for r in routines if (cls := program.class_of(r)) for kin in program.family(cls)
        ]
        trees = {program.module(node).tree for node in (*routines, *classes)}
        taken = self.names.union(*map(names_in, trees))
        while set(names) <= taken:
            names.append(f"{names[-1]}_")
        name = next(name for name in names if name not in taken)
        self.names.add(name)
        return name

    def _rewrite_backward(self, backward: Backward, scaler: str, autocast: str) -> None:
        patch, statement, loss = self.patch, backward.statement, backward.loss
        scaled = Code(f"{scaler}.scale({{0}})", (loss,))
        if any(self.calls.leads_to(node, self.ops.computes) for node in parts(loss)):
            name = "loss"
            while name in names_in(self.program.module(statement).tree):
                name += "_"
            patch.add(Insert(statement, Code(f"with {autocast}:\n    {name} = {{0}}", (loss,))))
            scaled = Code(f"{scaler}.scale({name})", ())
        patch.add(Unwrap(statement), Replace(receiver(backward.call) or loss, scaled))
        if backward.twin and not self.switch.is_off(backward.twin):
            plain = receiver(backward.twin) or loss
            patch.add(Replace(plain, Code(f"{scaler}.scale({{0}})", (plain,))))

    def _rewrite_master_params(self) -> None:
        patch = self.patch
        masters = {call: (arguments(call) or [call])[0] for call in self._calls_of("master_params")}
        backwards = [backward for unit in self.units for backward in unit.backwards]
        spelled: dict[ast.Call, ast.expr] = {}
        for merge in Arms(backwards, masters, self.ops).merges():
            branch = merge.branch
            spelled |= merge.parameters
            if isinstance(branch, ast.If):
                patch.add(Unwrap(branch, "body" if merge.keeps_body else "orelse"))
            else:
                patch.add(
                    Replace(
                        branch, Code("{0}", (branch.body if merge.keeps_body else branch.orelse,))
                    )
                )
        for call, optimizer in masters.items():
            if plain := spelled.get(call) or self._model_parameters(call, optimizer):
                patch.add(Replace(call, ast.unparse(plain)))
            else:
                code = '[p for group in {0}.param_groups for p in group["params"]]'
                patch.add(Replace(call, Code(self.spelling.quoted(code, call), (optimizer,))))

    def _model_parameters(self, call: ast.Call, optimizer: ast.expr) -> ast.expr | None:
        """The ``model.parameters()`` that the optimizer was made from, if it still means that."""
        program = self.program
        for maker in self.calls.sources(optimizer):
            for value in arguments(maker)[:1] if isinstance(maker, ast.Call) else ():
                model = receiver(value) if isinstance(value, ast.Call) else None
                is_at_hand = model and any(
                    same(holder, model) and program.routine(holder) is program.routine(call)
                    for holder in self.ops.models.holders
                )
                if is_at_hand and is_all_of(value, optimizer, self.ops):
                    return value
        return None
