"""The events of one run through a training function, and questions about their order."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from codemods.program.module import Module
from codemods.training.conditions import Condition
from codemods.training.flow import keyword, stores
from codemods.training.scalers import Scalers

_SWITCH = (
    r"(?i)(?<![a-z])amp(?![a-z])|16|32|apex|autocast|cpu|cuda|deepspeed|device|dtype|gpu|half|mixed"
    r"|precision|scal|tpu|xla"
)
_TURNS_ON = r"(?:\w+\.)*_?(?:use_|is_)?(?:amp|fp16|half|mixed|mixed_precision)"


class Kind(Enum):
    SCALED_BACKWARD = auto()
    PLAIN_BACKWARD = auto()
    UNSCALE = auto()
    #: Arithmetic with the loss scale.
    CORRECTION = auto()
    CLIP = auto()
    READ = auto()
    SCALER_STEP = auto()
    PLAIN_STEP = auto()
    UPDATE = auto()
    ZERO = auto()
    #: The scaler goes to code that we cannot read, which may do any of the above.
    UNKNOWN = auto()


class Event(NamedTuple):
    kind: Kind
    #: Where to report it: the node itself, or the call of the helper that holds it.
    node: ast.expr
    condition: Condition
    #: The calls that lead to it and then the node itself, as far as they are in this file.
    path: tuple[ast.expr, ...]
    #: How the function spells the scaler and the optimizer, where the event has one.
    scaler: str = ""
    optimizer: str = ""
    #: Whether ``node`` is the operation itself, and not the call of a helper.
    is_literal: bool = True


class Timeline(NamedTuple):
    module: Module
    scalers: Scalers
    events: Sequence[Event]

    def all(self, *kinds: Kind) -> list[Event]:
        return self.between(None, None, *kinds)

    def between(self, first: Event | None, last: Event | None, *kinds: Kind) -> list[Event]:
        """The events of these kinds strictly between two others. None is an open end."""
        start = self.events.index(first) + 1 if first else 0
        end = self.events.index(last) if last else None
        return [event for event in self.events[start:end] if event.kind in kinds]

    def runs_with(self, event: Event, witness: Event) -> bool:
        """Whether ``event`` can run in a pass in which ``witness`` uses an active scaler.

        Two tests of the precision mode, such as ``args.amp`` and ``self.fp32``, are seldom
        independent, so an event under one that the witness does not share gets the benefit of
        the doubt.
        """
        shared = {test for test, _ in witness.condition.facts}
        switches = [keyword(call, "enabled") for call in self.scalers.constructions]
        enabled = {self.module.text(switch) for switch in switches if switch}
        for test, holds in event.condition.facts:
            turns_on = test in enabled or re.fullmatch(_TURNS_ON, test)
            if test not in shared and (not holds if turns_on else re.search(_SWITCH, test)):
                return False
        return not exclude(event, witness)

    def latest(self, kind: Kind, event: Event) -> Event | None:
        """The last event of a kind that runs before ``event`` in the same pass."""
        earlier = reversed(self.between(None, event, kind))
        return next((other for other in earlier if self.runs_with(event, other)), None)

    def following(self, kind: Kind, event: Event) -> Event | None:
        """The first event of a kind that runs after ``event`` in the same pass."""
        later = self.between(event, None, kind)
        return next((other for other in later if self.runs_with(event, other)), None)


def exclude(*events: Event) -> bool:
    """Whether the events are in branches that cannot all run."""
    together = Condition()
    for event in events:
        together &= event.condition
    return not together.is_possible()


def own_statement(module: Module, event: Event) -> ast.stmt | None:
    """The statement that consists of just this call, with no use of its result."""
    parent = module.parent(event.node)
    return parent if event.is_literal and isinstance(parent, ast.Expr) else None


def is_stable(module: Module, name: ast.expr, first: ast.AST, last: ast.AST) -> bool:
    """Whether a plain name, read at ``last``, has the same value from ``first`` on."""
    if not re.fullmatch(r"[\w.]+", module.text(name)):
        return False
    root = next(node for node in ast.walk(name) if isinstance(node, ast.Name))
    start, end = module.statement(first).lineno, module.statement(last).lineno
    lines = (getattr(store, "lineno", 0) for n in (name, root) for store in stores(module, n))
    return not any(start <= line <= end for line in lines)


def scaler_of(event: Event) -> ast.expr | None:
    """The scaler in ``scaler.step(...)`` or ``scaler.scale(...).backward()``."""
    match event.node if event.is_literal else None:
        case ast.Call(ast.Attribute(ast.Call(ast.Attribute(scaler, "scale")), "backward")):
            return scaler
        case ast.Call(ast.Attribute(scaler, "step")):
            return scaler
    return None
