"""The calls that make up mixed-precision training, as the analysis is given them."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field

LEVELS = frozenset({"O0", "O1", "O2", "O3"})


@dataclass(frozen=True)
class Setup:
    """The call from which on mixed precision is in force, such as ``amp.initialize``."""

    call: ast.Call
    models: ast.expr
    optimizers: ast.expr | None
    enabled: ast.expr | None = None
    level: ast.expr | None = None
    #: The levels that ``level`` may turn out to be.
    levels: frozenset[str] = frozenset({"O1"})
    #: An option that may ask for a static loss scale.
    loss_scale: ast.expr | None = None
    init_scale: ast.expr | None = None
    #: The least and the greatest loss scale.
    bounds: tuple[float | None, float | None] = (None, None)
    #: Whether the model only predicts, with all its weights in float16.
    halves_model: bool = False
    #: Whether the program has no mixed precision yet, and ``call`` makes its optimizer.
    is_added: bool = False

    @property
    def is_always_on(self) -> bool:
        return self.enabled is None and "O0" not in self.levels

    @property
    def casts_model(self) -> bool:
        """Whether apex may have cast the model alone, and run all else in float32."""
        return not self.levels <= {"O0", "O1"}


@dataclass(frozen=True)
class Backward:
    """A backward pass whose loss is scaled."""

    statement: ast.stmt
    loss: ast.expr
    optimizers: list[ast.expr]
    #: The call of ``backward`` itself.
    call: ast.Call
    loss_id: ast.expr | None = None
    #: Whether apex left its gradients scaled until a later pass.
    is_delayed: bool = False
    #: The plain ``loss.backward()`` in the other arm of the ``if`` around it.
    plain: ast.Call | None = None
    #: The variable for the scaled loss, if other code reads it.
    scaled: str | None = None


@dataclass(eq=False)
class Optimizer:
    """One optimizer, or several that the code does not tell apart."""

    #: Each expression for it in a setup.
    given: dict[ast.expr, Setup]
    #: The expressions that are the optimizer, and those that are a list with it.
    holders: set[ast.expr]
    lists: set[ast.expr]
    steps: list[ast.Call]
    #: Whether it stands for several optimizers.
    is_plural: bool
    #: The calls of unknown code that are given it.
    handed: list[ast.Call]
    backwards: list[Backward] = field(default_factory=list)

    @property
    def setups(self) -> list[Setup]:
        return list(dict.fromkeys(self.given.values()))
