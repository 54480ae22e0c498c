"""What each function does with gradients and the scaler, in order, through the calls it makes."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache

from codemods.program.module import Module
from codemods.program.names import Definition
from codemods.program.scopes import Function
from codemods.training import flow, gradients
from codemods.training.conditions import Condition, condition
from codemods.training.flow import last_name
from codemods.training.scalers import Scalers, is_optimizer
from codemods.training.timeline import Event, Kind, Timeline

_SCALER_METHODS = {"unscale_": Kind.UNSCALE, "step": Kind.SCALER_STEP, "update": Kind.UPDATE}
_HARMLESS = re.compile(
    r"save|load|resume|restore|checkpoint|ckpt|state_dict|print|isinstance|^(?:get|set|is)_",
    re.IGNORECASE,
)
# Reading another file costs as much as checking it, so only a telling name leads there.
_WORTH_OPENING = re.compile(r"grad|clip|backward|scale|step|update|optimi[sz]e(?!r)")
_MAX_DEPTH = 8
_MAX_EVENTS = 200


@lru_cache(maxsize=1)  # Several rules ask in a row. An edit to any file makes new modules.
def timelines(module: Module) -> Sequence[Timeline]:
    """One for each function that uses a scaler and is not a mere part of another's."""
    events = Events(module)
    found = {function: events.of(function) for function in list(events.nodes)}
    return [
        Timeline(module, events.scalers, own)
        for function, own in found.items()
        if function not in events.followed and any(event.scaler for event in own)
    ]


class Events:
    """The events of one file's functions. The key None stands for the top level."""

    def __init__(self, module: Module, others: dict[Module, Events] | None = None) -> None:
        self.module = module
        self.scalers = Scalers(module)
        #: Functions whose events are part of a caller's.
        self.followed: set[ast.AST] = set()
        self._others = {} if others is None else others
        self._others[module] = self
        self._done: dict[Function | None, list[Event]] = {}
        self._corrections = gradients.corrections(module)
        self.nodes: dict[Function | None, list[ast.expr]] = defaultdict(list)
        reads = (node for node in module.nodes(ast.Attribute) if node.attr == "grad")
        nodes = {*module.nodes(ast.Call), *reads, *self._corrections}
        for node in sorted(nodes, key=lambda n: (n.end_lineno, n.end_col_offset)):
            self.nodes[module.function(node)].append(node)

    def of(self, function: Function | None, depth: int = 0) -> list[Event]:
        if function not in self._done:
            self._done[function] = []  # What a recursive call sees.
            nodes = self.nodes.get(function, [])
            self._done[function] = [event for n in nodes for event in self._events(n, depth)]
        return self._done[function]

    def _events(self, node: ast.expr, depth: int) -> Iterator[Event]:
        if node in self._corrections:
            yield self._event(Kind.CORRECTION, node)
        elif isinstance(node, ast.Attribute) and gradients.is_measured(self.module, node):
            yield self._event(Kind.READ, node)
        elif isinstance(node, ast.Call):
            event = self._method_event(node)
            yield from [event] if event else self._call_events(node, depth)

    def _event(
        self,
        kind: Kind,
        node: ast.expr,
        scaler: ast.expr | None = None,
        optimizer: ast.expr | None = None,
    ) -> Event:
        names = [self.module.text(part) if part else "" for part in (scaler, optimizer)]
        when = condition(self.module, node) & (Condition.of(names[0]) if scaler else Condition())
        return Event(kind, node, when, (node,), names[0], names[1])

    def _is_scaler(self, node: ast.expr) -> bool:
        return self.scalers.may_be(node) and node in self.scalers

    def _method_event(self, call: ast.Call) -> Event | None:
        if not isinstance(call.func, ast.Attribute):
            return None
        owner, method = call.func.value, call.func.attr
        if self._is_scaler(owner) and method != "scale" and not _HARMLESS.search(method):
            kind = _SCALER_METHODS.get(method, Kind.UNKNOWN)
            optimizer = None if kind is Kind.UPDATE else flow.keyword(call, "optimizer", 0)
            return self._event(kind, call, owner, optimizer)
        if method == "zero_grad":
            return self._event(Kind.ZERO, call, optimizer=owner)
        if method == "step" and not flow.arguments(call) and is_optimizer(self.module, owner):
            return self._event(Kind.PLAIN_STEP, call, optimizer=owner)
        if method == "backward" and last_name(owner) != "self":
            return self._backward(call, owner)
        return None

    def _backward(self, call: ast.Call, owner: ast.expr) -> Event | None:
        loss = call.args[0] if last_name(owner) == "autograd" and call.args else owner
        for source in (loss, *flow.values(self.module, loss)):
            for part in ast.walk(source):
                if isinstance(part, ast.Attribute) and self._is_scaler(part.value):
                    kind = Kind.SCALED_BACKWARD if part.attr == "scale" else Kind.UNKNOWN
                    return self._event(kind, call, part.value)
                if isinstance(part, ast.Call) and any(map(self._is_scaler, flow.arguments(part))):
                    return None
        # `engine.backward(loss)` and apex's `scaled_loss` do their own scaling, and the gradients
        # of chosen `inputs` are not the optimizer's.
        is_plain = not (call.args and loss is owner) and "scaled" not in last_name(loss)
        if is_plain and flow.keyword(call, "inputs") is None:
            return self._event(Kind.PLAIN_BACKWARD, call)
        return None

    def _call_events(self, call: ast.Call, depth: int) -> Iterator[Event]:
        module, name = self.module, last_name(call.func)
        scaler = next(filter(self._is_scaler, flow.arguments(call)), None)
        lends_scaler = scaler is not None and not _HARMLESS.search(name)
        other_files = lends_scaler or bool(_WORTH_OPENING.search(name))
        target = flow.callee(module, call, other_files=other_files) if depth < _MAX_DEPTH else None
        inner = self._follow(call, target, depth) if target else []
        yield from inner
        if lends_scaler and not any(event.scaler for event in inner):
            yield self._event(Kind.UNKNOWN, call, scaler)
        elif "unscale" in name:
            yield self._event(Kind.UNSCALE, call)
        elif not inner and gradients.looks_like_clip(module, call):
            yield self._event(Kind.CLIP, call)

    def _follow(self, call: ast.Call, target: Definition, depth: int) -> list[Event]:
        """The events of a callee, in the caller's terms."""
        assert isinstance(target.node, Function)
        events = self._others.get(target.module) or Events(target.module, self._others)
        inner = events.of(target.node, depth + 1)
        if not inner:
            return []
        if len(inner) > _MAX_EVENTS:
            return [self._event(Kind.UNKNOWN, call)]
        if target.node is not self.module.function(call):
            events.followed.add(target.node)
        passed = flow.parameters(target.node, call)
        spellings = {name: self.module.text(value) for name, value in passed.items()}

        def rename(text: str) -> str:
            return re.sub(r"(?<![\w.'])\w+", lambda word: spellings.get(word[0], word[0]), text)

        # A helper that knows nothing of the scaler is not at fault: the call of it is.
        is_helper = events is not self or not any(event.scaler for event in inner)
        when = condition(self.module, call)
        return [
            event._replace(
                node=call if is_helper else event.node,
                condition=when & event.condition.renamed(rename),
                path=(call, *event.path) if events is self else (call,),
                scaler=rename(event.scaler),
                optimizer=rename(event.optimizer),
                is_literal=event.is_literal and not is_helper,
            )
            for event in inner
        ]
