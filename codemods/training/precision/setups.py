"""The calls that make up mixed-precision training, as the analysis is given them."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, eq=False)
class Setup:
    """The call from which on mixed precision is in force, such as ``amp.initialize``."""

    call: ast.Call
    models: ast.expr
    optimizers: ast.expr | None
    enabled: ast.expr | None = None
    #: The level, if it may be O0. Any other level is O1.
    level: ast.expr | None = None
    #: What it asks of the loss scale, such as ``min_loss_scale``.
    scaling: Mapping[str, ast.expr] = field(default_factory=dict)
    num_losses: ast.expr | None = None
    #: Whether the program has no mixed precision yet, and ``call`` makes its optimizer.
    is_added: bool = False


@dataclass(frozen=True, eq=False)
class Backward:
    """A backward pass whose loss is scaled."""

    statement: ast.stmt
    loss: ast.expr
    #: The optimizer, or a list of them.
    optimizer: ast.expr
    #: The call of ``backward`` itself.
    call: ast.Call
    loss_id: ast.expr | None = None
    #: Whether apex left its gradients scaled until a later pass.
    is_delayed: bool = False
    #: The plain ``loss.backward()`` in the other arm of the ``if`` around it.
    plain: ast.Call | None = None
    #: The variable for the scaled loss, if other code reads it.
    scaled: str | None = None
