"""The one GradScaler of the plain forms: where it is made, and how it gets to its uses."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Sequence

from codemods.edits import Append, Insert
from codemods.migration.native.creation import Creation, creations
from codemods.migration.native.enabled import OFF, Term, render, terms_of_setup, unparse
from codemods.migration.native.spelling import Spelling
from codemods.migration.native.wiring import Variable, Wiring
from codemods.migration.obstacle import NotPlain
from codemods.program.constants import number
from codemods.training.precision.analysis import Training
from codemods.training.precision.setups import Setup


class Scaler:
    """``emptied`` are the statements of the setups that the rewrite removes."""

    def __init__(
        self,
        training: Training,
        needs: Sequence[ast.AST],
        emptied: Collection[ast.stmt],
        spelling: Spelling,
    ) -> None:
        self.training, self.emptied, self.spelling = training, emptied, spelling
        setups = [setup for setup in training.setups if setup.optimizers]
        around = [*training.calls.above(needs), *(setup.call for setup in setups)]
        name = spelling.patch.shared_name(["scaler", "grad_scaler", "amp_scaler"], around)
        terms = {setup: tuple(self._terms(setup)) for setup in setups}
        passes = [backward.statement for backward in training.backwards]
        self._variable = Variable(name, terms, passes, training.casts.activity.is_off)
        self._wiring, self._creations = self._wire(needs)

    def _terms(self, setup: Setup) -> Iterator[Term]:
        yield from terms_of_setup(setup, self.training.calls)
        for name, value in setup.scaling.items():
            yield Term(value, "loss_scale" if name == "loss_scale" else "init_scale")

    def _wire(self, needs: Sequence[ast.AST]) -> tuple[Wiring, list[Creation]]:
        wiring = Wiring(self._variable, needs, self.training.runs)
        return wiring, sorted(creations(wiring, self.emptied), key=lambda made: made.after)

    def offer(self, node: ast.AST, is_needed: bool = False, may_move: bool = False) -> bool:
        """Make it available at one more place, if that is needed or takes no new parameter."""
        try:
            wiring, made = self._wire([*self._wiring.at, node])
        except NotPlain:
            return False
        is_free = len(wiring.edits) == len(self._wiring.edits)
        if is_needed or (is_free and (may_move or len(made) == len(self._creations))):
            self._wiring, self._creations = wiring, made
        return node in self._wiring.at

    def is_always_on(self) -> bool:
        return not any(render(creation.terms, "'") for creation in self._creations)

    def at(self, node: ast.AST) -> str:
        return self._wiring.at[node]

    def write(self) -> None:
        patch = self.spelling.patch
        for edit in self._wiring.edits:
            patch.add(edit)
            patch.explain(edit.node, "passes the scaler on")
        for creation in self._creations:
            code = f"{creation.target} = {self._new(creation.statement, creation.terms)}"
            patch.add(Insert(creation.statement, code, creation.after))
            patch.explain(creation.statement, "makes the scaler")
        for call in self._wiring.without:
            patch.add(Append(call, f"{self._variable.name}={self._new(call, OFF)}"))
            patch.explain(call, "passes a scaler that is off")
        for setup in (setup for setup in self._variable.terms if "loss_scale" in setup.scaling):
            patch.note(
                setup.call,
                "with a static loss scale, an overflow now skips the step and halves the scale, "
                "where it used to put inf into the weights",
            )

    def _new(self, at: ast.AST, terms: Sequence[Term]) -> str:
        spelling, quote = self.spelling, self.spelling.quote(at)
        values = spelling.device_argument(at)
        if enabled := render(terms, quote):
            values.append(f"enabled={enabled}")
        for term in terms:
            if term.kind == "init_scale":
                values.append(f"init_scale={unparse(term.node, quote).replace(' ** ', '**')}")
            elif term.kind == "loss_scale":
                size = number(self.training.program, term.node)
                values += [f"init_scale={size}", "growth_interval=2**31 - 1"]
        return f"{spelling.scaler_class(at)}({', '.join(values)})"
