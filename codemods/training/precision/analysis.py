"""All that is known of one program's training, for the code that rewrites it."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from functools import cached_property

from codemods.program.program import Program
from codemods.training.precision.amp_runs import AmpRuns
from codemods.training.precision.casts import Casts
from codemods.training.precision.effects import Effects
from codemods.training.precision.models import Models
from codemods.training.precision.operations import Operations
from codemods.training.precision.setups import Backward, Setup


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
        self.effects = Effects(self.models, [backward.optimizer for backward in backwards])
        self.ops = Operations(self.effects)

    @cached_property
    def casts(self) -> Casts:
        return Casts(self.ops, self.runs, self.backwards)
