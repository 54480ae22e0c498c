"""All that is known of one program's training, for the code that rewrites it."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from functools import cached_property

from codemods.program.program import Program
from codemods.training.amp_runs import AmpRuns
from codemods.training.casts import Casts
from codemods.training.effects import Effects
from codemods.training.iterations import Iterations
from codemods.training.loop import Backward, Setup
from codemods.training.models import Models
from codemods.training.operations import Operations
from codemods.training.optimizers import find_optimizers
from codemods.training.unscaling import Unscaling, plan_unscaling


class Training:
    """``answers`` are the tests whose outcome the rewrite settles."""

    def __init__(
        self,
        program: Program,
        setups: Sequence[Setup],
        backwards: Sequence[Backward],
        answers: Mapping[ast.expr, bool],
    ) -> None:
        self.program, self.setups, self.backwards = program, setups, backwards
        self.runs = AmpRuns(program, setups, answers)
        self.calls = self.runs.calls
        self.models = Models(self.calls, setups)
        self.optimizers = find_optimizers(backwards, self.runs)
        steps = [step for optimizer in self.optimizers for step in optimizer.steps]
        iterations = Iterations(self.calls, [backward.call for backward in backwards], steps)
        self.effects = Effects(self.models, self.optimizers, iterations)
        self.ops = Operations(self.effects)

    @cached_property
    def unscalings(self) -> list[Unscaling]:
        return [plan_unscaling(optimizer, self.effects, self.runs) for optimizer in self.optimizers]

    @cached_property
    def casts(self) -> Casts:
        return Casts(self.ops, self.runs, self.backwards)
