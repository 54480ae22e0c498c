"""The plain forms: GradScaler and ``torch.autocast``, as PyTorch's manual shows them."""

from __future__ import annotations

import ast
from collections.abc import Collection, Mapping, Sequence

from codemods.edits import Code, Insert, Replace
from codemods.migration.loop import Step
from codemods.migration.native.enabled import unparse
from codemods.migration.native.regions import Region
from codemods.migration.native.scaler import Scaler
from codemods.migration.native.spelling import Spelling
from codemods.migration.native.switches import ALWAYS, NEVER, Asked, Switches
from codemods.migration.obstacle import NotPlain
from codemods.program.syntax import argument, last_name, receiver
from codemods.training.precision.analysis import Training
from codemods.training.precision.setups import Backward

#: GradScaler refuses the checkpoints of apex, and the empty state of a run in float32.
_LOAD = """\
{state} = {{0}}
if "loss_scaler0" in {state}:  # Saved under apex.
    {state} = {{{{"scale": float({state}["loss_scaler0"]["loss_scale"])}}}}
{scaler}.load_state_dict({{{{**{scaler}.state_dict(), **{state}}}}})"""


class Plain:
    """Raises NotPlain, before it has edited anything, if the scaler cannot reach all its uses.

    ``state`` are the places that save, load or read the loss scale.
    """

    def __init__(
        self,
        training: Training,
        steps: Sequence[Step],
        regions: Sequence[Region],
        state: Sequence[ast.expr],
        emptied: Collection[ast.stmt],
        spelling: Spelling,
    ) -> None:
        self.training, self.steps, self.spelling = training, steps, spelling
        self.program, self.patch = training.program, spelling.patch
        for node in state:
            self._check_state(node)
        needs: list[ast.AST] = [*(b.statement for b in training.backwards), *state]
        needs += (node for step in steps for node in (step.call, *step.clips))
        self.scaler = Scaler(training, needs, emptied, spelling)
        self._switches = Switches(training, self.scaler, spelling)
        ordered = sorted(regions, key=lambda region: region.first not in training.casts.span)
        self._enabled = {region: self._switches.of_block(region) for region in ordered}

    def _check_state(self, node: ast.expr) -> None:
        program = self.program
        is_load = last_name(node) == "load_state_dict"
        is_looked_into = isinstance(program.parent(node), ast.Subscript | ast.Attribute)
        if not self.steps or (is_load and not isinstance(program.parent(node), ast.Expr)):
            raise NotPlain(node, "there is no scaler to take the place of amp here")
        if last_name(node) == "state_dict" and (
            is_looked_into or program.mentioning("loss_scaler0")
        ):
            raise NotPlain(node, "the code may look into this state, which has other keys")

    def _ask(self, asked: Asked) -> str:
        return f"{self.scaler.at(asked.node)}.is_enabled()"

    def autocast(self, region: Region, *options: str) -> str | None:
        """None if the block could never be on."""
        switch = self._enabled[region]
        enabled = self._ask(switch) if isinstance(switch, Asked) else switch
        given = [] if enabled == ALWAYS else [f"enabled={enabled}"]
        return None if enabled == NEVER else self.spelling.autocast(region.first, *given, *options)

    def scale_holder(self, node: ast.expr) -> str:
        """What has ``state_dict`` and ``get_scale`` at one of the ``state`` places."""
        return self.scaler.at(node)

    def load_state(self, call: ast.Call, value: ast.expr) -> None:
        state = self.patch.fresh_name(["scaler_state"], call)
        code = self.spelling.quoted(_LOAD.format(state=state, scaler=self.scaler.at(call)), call)
        self.patch.add(Replace(self.program.statement(call), Code(code, (value,))))

    def write(self, hoisted: Mapping[ast.expr, str]) -> None:
        """``hoisted`` are the values that are now in variables."""
        self.scaler.write()
        self._switches.write(self._ask)
        for backward in self.training.backwards:
            self._backward(backward, hoisted.get(backward.loss))
        for step in self.steps:
            self._step(step)

    def _backward(self, backward: Backward, variable: str | None) -> None:
        scaler, call = self.scaler.at(backward.statement), backward.call
        code = Code(f"{scaler}.scale({variable or '{0}'})", () if variable else (backward.loss,))
        if backward.scaled:
            named = code._replace(template=f"{backward.scaled} = {code.template}")
            self.patch.add(Insert(self.program.statement(call), named))
        else:
            self.patch.add(Replace(receiver(call) or call, code))

    def _step(self, step: Step) -> None:
        patch, scaler, optimizer = self.patch, self.scaler.at(step.call), receiver(step.call)
        assert optimizer is not None
        for clip in step.clips:
            limit = argument(clip, "max_norm", 1) or clip
            patch.add(Replace(limit, Code(f"{{0}} * {scaler}.get_scale()", (limit,))))
            if self.training.ops.is_used(clip):
                patch.add(Replace(clip, Code(f"{{0}} / {scaler}.get_scale()", (clip,))))
        if step.unscaled:
            name = unparse(optimizer, self.spelling.quote(optimizer))
            patch.add(Insert(step.unscaled[0], f"{scaler}.unscale_({name})"))
        patch.add(Replace(step.call, Code(f"{scaler}.step({{0}})", (optimizer,))))
        patch.add(Insert(step.statement, f"{scaler}.update()", after=True))
