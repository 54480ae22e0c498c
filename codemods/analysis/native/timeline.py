"""Questions about the order of events in one run through a training function."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from codemods.analysis.module import Module
from codemods.analysis.native.conditions import Condition
from codemods.analysis.native.events import Event, Events, Kind
from codemods.analysis.native.flow import keyword, stores
from codemods.analysis.native.scalers import Scalers

_SWITCH = re.compile(
    r"(?<![a-z])amp(?![a-z])|16|32|apex|autocast|cpu|cuda|deepspeed|device|dtype|gpu|half|mixed"
    r"|precision|scal|tpu|xla",
    re.IGNORECASE,
)
_TURNS_ON = re.compile(r"(?:\w+\.)*_?(?:use_|is_)?(?:amp|fp16|half|mixed|mixed_precision)")


@dataclass(frozen=True)
class Timeline:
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
            turns_on = test in enabled or _TURNS_ON.fullmatch(test)
            if test not in shared and (not holds if turns_on else _SWITCH.search(test)):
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


def timelines(module: Module) -> Iterator[Timeline]:
    """One for each function that uses a scaler and is not a mere part of another's."""
    events = Events(module)
    found = {function: events.of(function) for function in list(events.nodes)}
    for function, own in found.items():
        if function not in events.followed and any(event.scaler for event in own):
            yield Timeline(module, events.scalers, own)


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
