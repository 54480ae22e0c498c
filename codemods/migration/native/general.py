"""The general form: calls of ``added/mixed_precision.py``, which needs no step to be found."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from pathlib import Path

from codemods.edits import Code, Insert, Replace
from codemods.migration.native import placement
from codemods.migration.native.enabled import render, terms_of_setup, unparse
from codemods.migration.native.regions import Region
from codemods.migration.native.spelling import Spelling
from codemods.migration.obstacle import NotPlain, Obstacle
from codemods.program.syntax import is_constant
from codemods.training.precision.analysis import Training
from codemods.training.precision.setups import Backward, Setup

_SOURCE = Path(__file__).with_name("added") / "mixed_precision.py"
_BACKWARD_PARAMETERS = ("gradient", "retain_graph", "create_graph", "inputs")


class General:
    """``cause`` is why the plain forms do not fit."""

    def __init__(
        self,
        training: Training,
        regions: Sequence[Region],
        state: Sequence[ast.expr],
        cause: NotPlain,
        spelling: Spelling,
    ) -> None:
        self.training, self.spelling = training, spelling
        self.program, self.patch = training.program, spelling.patch
        if not spelling.options.supports(1, 10):
            raise Obstacle(cause.node, f"{cause}, and the form for that needs torch 1.10")
        source = _SOURCE.read_text(encoding="utf-8")
        if spelling.is_old:
            source = source.replace("amp.GradScaler(device_type, ", "cuda.amp.GradScaler(")
        users: list[ast.AST] = [*(setup.call for setup in training.setups), *state]
        users += [*(b.statement for b in training.backwards), *(r.first for r in regions)]
        self._names = placement.provide(source, users, spelling)
        self.patch.note(cause.node, f"{cause}, so this program gets the general form")

    def scale_holder(self, node: ast.AST) -> str:
        return self._names[self.program.module(node)]

    def autocast(self, region: Region, *options: str) -> str:
        return f"{self.scale_holder(region.first)}.autocast({', '.join(options)})"

    def load_state(self, call: ast.Call, value: ast.expr) -> None:
        code = Code(f"{self.scale_holder(call)}.load_state_dict({{0}})", (value,))
        self.patch.add(Replace(call, code))

    def write(self, hoisted: Mapping[ast.expr, str]) -> None:
        for setup in self.training.setups:
            code = f"{self.scale_holder(setup.call)}.setup({', '.join(self._options(setup))})"
            self.patch.add(Insert(self.program.statement(setup.call), code))
        for backward in self.training.backwards:
            self._backward(backward, hoisted.get(backward.loss))

    def _options(self, setup: Setup) -> list[str]:
        spelling, quote = self.spelling, self.spelling.quote(setup.call)
        enabled = render([*terms_of_setup(setup, self.training.calls)], quote)
        options = [f"enabled={enabled}"] if enabled else []
        options += (f"{name}={unparse(value, quote)}" for name, value in setup.scaling.items())
        if setup.num_losses and not is_constant(setup.num_losses, 1):
            options.append(f"num_losses={unparse(setup.num_losses, quote)}")
        if spelling.device != "cuda":
            options.append(spelling.quoted(f'device_type="{spelling.device}"', setup.call))
        return options

    def _backward(self, backward: Backward, variable: str | None) -> None:
        call, loss_id = backward.call, backward.loss_id
        given: list[tuple[str, ast.expr]] = [("", backward.optimizer)]
        if loss_id and not is_constant(loss_id, 0):
            given.append(("loss_id=", loss_id))
        given += ((f"{n}=", v) for n, v in zip(_BACKWARD_PARAMETERS, call.args, strict=False))
        given += ((f"{k.arg}=" if k.arg else "**", k.value) for k in call.keywords)
        given[:0] = [] if variable else [("", backward.loss)]
        values = [variable] if variable else []
        values += (f"{prefix}{{{index}}}" for index, (prefix, _) in enumerate(given))
        template = f"{self.scale_holder(call)}.backward({', '.join(values)})"
        template = f"{backward.scaled} = {template}" if backward.scaled else template
        code = Code(template, tuple(node for _, node in given))
        self.patch.add(Replace(self.program.statement(call), code))
