"""The events of one training function, and questions about their order."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, cached_property

from codemods.findings import Finding, Fix, Message
from codemods.program.conditions import Condition, are_exclusive, conjuncts, guards, positive
from codemods.program.module import Module
from codemods.program.program import Program, Routine, closure
from codemods.program.syntax import Loop, argument, is_pure, last_name, parts, position
from codemods.torch_api import names
from codemods.training.order import gradients
from codemods.training.order.events import Event, EventWalk, Kind, Reference
from codemods.training.order.scalers import Scalers

_TURNS_ON = names("amp fp16 half mixed_precision use_amp use_fp16")
_MODES = names(
    "16 32 amp apex autocast cpu cuda deepspeed device dtype gpu half mixed precision scal tpu xla"
)


def timelines(program: Program, module: Module) -> list[Timeline]:
    """One for each routine that uses a scaler and is not a mere part of another in its file."""
    spellings = program.cached(Scalers).spellings(module)
    uses = (node for name in sorted(spellings) for node in module.named(name))

    def callers(routine: Routine) -> list[Routine]:
        return [program.routine(node) for node in module.named(getattr(routine, "name", ""))]

    routines = closure(map(program.routine, uses), callers)
    walks = {routine: EventWalk(program, routine) for routine in routines}
    return [
        Timeline(module, walk)
        for routine, walk in walks.items()
        if any(event.scaler for event in walk.previous)
        and not any(routine in other.entered for other in walks.values() if other is not walk)
    ]


class Timeline:
    def __init__(self, module: Module, walk: EventWalk) -> None:
        self.module, self.program, self.calls = module, walk.program, walk.calls
        self.scalers, self.conditions = walk.scalers, walk.conditions
        self.events = list(walk.previous)
        self._previous = dict(walk.previous)
        self._next: dict[Event, set[Event]] = defaultdict(set)
        for event, earlier in walk.previous.items():
            for other in earlier:
                self._next[other].add(event)
        self.guards = cache(self._list_guards)

    def all(self, *kinds: Kind) -> list[Event]:
        return [event for event in self.events if event.kind in kinds]

    def before(self, event: Event, *kinds: Kind, of: Reference | None = None) -> list[Event]:
        """On each path to an event, the last one of these kinds, and ``of`` that optimizer."""
        return self._nearest(self._previous, event, _matcher(kinds, of))

    def after(self, event: Event, *kinds: Kind) -> list[Event]:
        return self._nearest(self._next, event, _matcher(kinds, None))

    def _nearest(
        self, edges: Mapping[Event, set[Event]], start: Event, ends: Callable[[Event], bool]
    ) -> list[Event]:
        reached = closure(edges.get(start, ()), lambda e: () if ends(e) else edges.get(e, ()))
        return [event for event in self.events if event in reached and ends(event)]

    # Conditions

    def _list_guards(self, event: Event) -> dict[tuple[str, bool], Condition]:
        """What has to hold for an event to run, apart from the scaler being on."""
        found = (
            c for node in event.path for g in guards(self.program, node) for c in conjuncts(*g)
        )
        spellings = self.scalers.spellings(self.module)
        return {
            fact: (test, holds)
            for test, holds in found
            for fact in self.conditions.facts([(test, holds)]).items()
            or [(self.conditions.key(test), holds)]
            if fact not in self._enabled and spellings.isdisjoint(map(last_name, parts(test)))
        }

    @cached_property
    def _enabled(self) -> set[tuple[str, bool]]:
        scalers = {event.scaler.node for event in self.events if event.scaler}
        made = {
            o for node in scalers for o in self.calls.origins.of(node) if isinstance(o, ast.Call)
        }
        switches = filter(None, (argument(call, "enabled") for call in made))
        return set(self.conditions.facts((switch, True) for switch in switches).items())

    def exclude(self, *events: Event) -> bool:
        """Whether the events are in branches that cannot all run in one pass."""
        found = [condition for event in events for condition in self.guards(event).values()]
        known = {fact for event in events for fact in self.guards(event)} | self._enabled
        return any((key, not holds) in known for key, holds in known) or any(
            self.conditions.truth(test, dict(known)) == (not holds) for test, holds in found
        )

    def implies(self, event: Event, other: Event) -> bool:
        """Whether ``other`` has no condition that ``event`` lacks."""
        return self.guards(other).keys() <= self.guards(event).keys()

    def witness(self, event: Event, candidates: list[Event], *kinds: Kind) -> Event | None:
        """One of these kinds that can run in the same pass as ``event``.

        Two tests of the precision mode, such as ``args.amp`` and ``self.fp32``, are seldom
        independent, so an event under one that the other does not share gets the benefit of the
        doubt.
        """
        for other in (other for other in candidates if other.kind in kinds):
            own = (c for fact, c in self.guards(event).items() if fact not in self.guards(other))
            if not (self.exclude(event, other) or any(map(_may_turn_off, own))):
                return other
        return None

    def varies(self, test: ast.expr) -> bool:
        """Whether a test reads something that changes from one iteration to the next."""
        program = self.program
        # What a call gives may change, and an option that comes from a star import does not.
        has_call = any(isinstance(node, ast.Call) for node in parts(test))
        read = (node for node in parts(test) if isinstance(node, ast.Name))
        variables = (name for name in read if has_call or program.definitions(name))
        sources = (source for node in variables for source in self.calls.sources(node))
        return any(
            program.loops(node)
            or isinstance(program.parent(node), ast.AugAssign)
            or any(clip.path[-1] in ast.walk(node) for clip in self.all(Kind.CLIP))
            for node in (*self.conditions.stores(test), *sources)
        )

    # The scaler's own order

    def loops(self, event: Event) -> list[Loop]:
        """The loops around an event, innermost first, also those of its callers."""
        return [loop for node in reversed(event.path) for loop in self.program.loops(node)]

    def repeated(self, event: Event, *kinds: Kind) -> Event | None:
        """An event of these kinds, for the same optimizer, with no ``update`` since."""
        if event.optimizer is None or self.all(Kind.UNKNOWN):
            return None
        earlier = self.before(event, Kind.UPDATE, *kinds, of=event.optimizer)
        if not self.loops(event):
            earlier.append(event)  # The loop is in some caller.
        for other in (other for other in earlier if other.kind in kinds):
            between = self.events[self.events.index(other) : self.events.index(event)]
            if other == event:
                is_sure = self._loops_without_update(event, event.optimizer)
                is_sure = is_sure and (bool(self.loops(event)) or not self._has_unseen_update)
            else:
                is_nested = self.implies(event, other) or self.implies(other, event)
                is_sure = (
                    bool(between) and is_nested and Kind.UPDATE not in (e.kind for e in between)
                )
                is_sure &= not self._is_rebound(event.optimizer)
            if is_sure:
                return other
        return None

    def _loops_without_update(self, event: Event, optimizer: Reference) -> bool:
        loop = self.loops(event)[0] if self.loops(event) else None
        if self._is_rebound(optimizer, loop):
            return False
        updates = [u for u in self.all(Kind.UPDATE) if loop is None or loop in self.loops(u)]
        if loop is None and not (updates and self.module.function(event.path[0])):
            return False
        ours = self.guards(event)
        theirs = {
            fact: condition
            for fact, condition in (self.guards(updates[0]) if updates else {}).items()
            if all(fact in self.guards(update) for update in updates)
        }
        # A test of its own that changes may well pick the very passes that end in the update.
        own = (test for fact, (test, _) in ours.items() if fact not in theirs)
        if any(self.varies(test) or not is_pure(test) for test in own):
            return False
        skips = [test for fact, (test, _) in theirs.items() if fact not in ours]
        is_skipped = bool(skips) and all(map(self.varies, skips))
        return is_skipped or all(self._is_asked_again(event, update) for update in updates)

    def _is_asked_again(self, event: Event, update: Event) -> bool:
        """Whether the update depends on a flag that may be set anew after the event."""
        program, first, last = self.program, event.path[-1], update.path[-1]
        return event.path[:-1] == update.path[:-1] and any(
            position(first) < position(store) < position(test)
            for test, _ in guards(program, last)
            if isinstance(positive(test)[0], ast.Name) and position(test) > position(first)
            for store in program.definitions(positive(test)[0])
            if not are_exclusive(program, first, store)
        )

    def _is_rebound(self, optimizer: Reference, loop: Loop | None = None) -> bool:
        """Whether the same spelling may stand for another optimizer the next time."""
        program = self.program
        variables = [node for node in parts(optimizer.root) if isinstance(node, ast.Name)]
        stores = [store for node in variables for store in program.definitions(node)]
        if loop is None:
            return len(stores) > len(variables)
        outside = (program.routine(loop), *(program.module(node).tree for node in stores))
        return any(
            program.contains(loop, store)
            or not (program.routine(store) in outside or program.instance_of(store))
            for store in stores
        )

    def is_never_updated(self, step: Event) -> bool:
        """An update of a scaler that never steps is this scaler's, under another name."""
        scalers = {event.scaler.key for event in self.all(Kind.SCALER_STEP) if event.scaler}
        others = scalers - {step.scaler.key if step.scaler else ""}
        updates = self.all(Kind.UPDATE)
        if self.all(Kind.UNKNOWN) or any(u.scaler and u.scaler.key not in others for u in updates):
            return False
        return not self._has_unseen_update

    @cached_property
    def _has_unseen_update(self) -> bool:
        seen = {update.path[-1] for update in self.all(Kind.UPDATE)}
        spellings = self.scalers.spellings(self.module)
        return any(
            self.program.call_of(node) not in seen
            and (last_name(node.value) in spellings or "scaler" in last_name(node.value).lower())
            for node in self.program.whole.attributes("update")
        )

    def may_be_same(self, left: Reference | None, right: Reference | None) -> bool:
        if left is None or right is None or left.key == right.key:
            return True
        made = (set(self.calls.origins.of(side.node)) for side in (left, right))
        return not next(made).isdisjoint(next(made))

    @cached_property
    def corrects_for_scale(self) -> bool:
        modules = {self.program.module(node) for event in self.events for node in event.path}
        return any(gradients.corrects_for_scale(self.program, module) for module in modules)

    # Reporting

    def finding(self, event: Event, code: str, message: Message, fix: Fix | None) -> Finding:
        """A helper that knows nothing of the scaler is not at fault: the call of it is."""
        program = self.program
        knowing = {program.routine(node) for e in self.events if e.scaler for node in e.path}
        own = [node for node in event.path if program.module(node) is self.module]
        node = next((n for n in reversed(own) if program.routine(n) in knowing), own[-1])
        return self.module.finding(node, code, message, fix)

    def statement(self, event: Event) -> ast.stmt | None:
        """The statement of this file that consists of just the event's call."""
        parent = self.module.parent(event.path[-1])
        return parent if isinstance(parent, ast.Expr) else None

    def is_stable(self, name: ast.expr, first: ast.stmt, last: ast.stmt) -> bool:
        """Whether a dotted name, read at ``last``, has the same value from ``first`` on."""
        if not all(isinstance(part, ast.Name | ast.Attribute) for part in parts(name)):
            return False
        stores = (s for s in self.conditions.stores(name) if self.program.module(s) is self.module)
        return not any(first.lineno <= getattr(s, "lineno", 0) <= last.lineno for s in stores)


def _matcher(kinds: tuple[Kind, ...], optimizer: Reference | None) -> Callable[[Event], bool]:
    def matches(event: Event) -> bool:
        is_other = optimizer and event.optimizer and event.optimizer.key != optimizer.key
        return event.kind in kinds and not is_other

    return matches


def _may_turn_off(condition: Condition) -> bool:
    test, holds = condition
    if holds and last_name(test) in _TURNS_ON:
        return False
    words = (
        str(getattr(n, "value", "")) if isinstance(n, ast.Constant) else last_name(n)
        for n in parts(test)
    )
    return any(mode in word.lower() for word in words if not word.isdigit() for mode in _MODES)


def text(reference: Reference | None, default: str = "scaler") -> str:
    return reference.text if reference else default
