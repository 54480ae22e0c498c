"""Variables and memory at one point of a run, and what holds where two paths meet."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeVar

from codemods.analysis.views.values import (
    Class,
    Data,
    Instance,
    Site,
    Storage,
    Values,
    data_in,
    transform,
    union,
)

if TYPE_CHECKING:
    from codemods.analysis.module import Module
    from codemods.analysis.scopes import Function
    from codemods.analysis.views.writes import Write

T = TypeVar("T")
#: What has been done to each storage.
Events: TypeAlias = dict[Storage, frozenset[T]]


@dataclass(eq=False)
class Frame:
    """One execution of a module, a function, a lambda or a comprehension."""

    module: Module
    node: ast.AST
    #: The innermost ``def`` that is or holds ``node``.
    function: Function | None = None
    #: Where its free variables are.
    parent: Frame | None = None
    cls: Class | None = None
    #: Its names that are declared ``global`` or ``nonlocal``.
    foreign: set[str] = field(default_factory=set)
    #: Whether a function made in it may still need its variables after it ends.
    captured: bool = False
    yielded: Values = ()
    exits: list[State] = field(default_factory=list)
    raises: list[State] = field(default_factory=list)
    #: When its current statement began.
    began: int = 0
    #: The expression of its last statement that threw a value away.
    discarded: ast.expr | None = None

    def site(self, node: ast.expr) -> Site:
        return Site(self.module, self.function, node)


#: The variable that holds what a function returns.
RESULT = "return"
#: A variable, or an attribute of an object.
Variable: TypeAlias = tuple[Frame | Instance, str]


class Saved(NamedTuple):
    """A tensor that autograd keeps for ``backward``."""

    data: Data
    #: False if we only lack proof that the operation saves nothing.
    surely: bool
    time: int


@dataclass
class State:
    variables: dict[Variable, Values] = field(default_factory=dict)
    written: Events[Write] = field(default_factory=dict)
    saved: Events[Saved] = field(default_factory=dict)
    #: When each storage was divided into parts.
    divided: Events[int] = field(default_factory=dict)
    grad_on: bool = True
    #: False after a ``return``, ``raise``, ``break`` or ``continue``.
    alive: bool = True

    def copy(self) -> State:
        written, saved, divided = dict(self.written), dict(self.saved), dict(self.divided)
        return State(dict(self.variables), written, saved, divided, self.grad_on, self.alive)


def join(first: State, others: Iterable[State]) -> State:
    """What holds after any of the paths. It may reuse and change the states that it is given."""
    for other in others:
        if not first.alive:
            first = other
        elif other.alive:
            _absorb(first, other)
    return first


def _absorb(state: State, other: State) -> None:
    ours, theirs = state.variables, other.variables
    changed = [variable for variable, values in theirs.items() if ours.get(variable) is not values]
    if changed or len(ours) != len(theirs):
        only_ours, only_theirs = _surplus(state, other), _surplus(other, state)
        for variable in (*changed, *(ours.keys() - theirs.keys())):
            one, two = ours.get(variable, ()), theirs.get(variable, ())
            if one != two:
                ours[variable] = union(_spare(one, two, only_theirs), _spare(two, one, only_ours))
    _merge(state.written, other.written)
    _merge(state.saved, other.saved)
    _merge(state.divided, other.divided)
    state.grad_on |= other.grad_on


def _merge(ours: Events[T], theirs: Events[T]) -> None:
    for storage, events in theirs.items():
        if ours.get(storage) is not events:
            ours[storage] = events.union(ours.get(storage, ()))


def _surplus(state: State, other: State) -> dict[Storage, set[int]]:
    """The times of what one path did to each storage, and the other did not."""
    times: dict[Storage, set[int]] = defaultdict(set)
    for storage, write in _extra(state.written, other.written):
        times[storage].add(write.time)
    for storage, saved in _extra(state.saved, other.saved):
        times[storage].add(saved.time)
    for storage, time in _extra(state.divided, other.divided):
        times[storage].add(time)
    return times


def _extra(ours: Events[T], theirs: Events[T]) -> list[tuple[Storage, T]]:
    unlike = [storage for storage, events in ours.items() if theirs.get(storage) is not events]
    return [(s, event) for s in unlike for event in ours[s].difference(theirs.get(s, ()))]


def _spare(values: Values, rivals: Values, missed: dict[Storage, set[int]]) -> Values:
    """Note on the values that only one path gives what only the other path did to their memory."""

    def note(data: Data) -> Data:
        times = missed.get(data.storage)
        return data._replace(spared=data.spared | times) if times else data

    if not missed or missed.keys().isdisjoint([data.storage for data in data_in(values)]):
        return values
    return tuple(v if v in rivals else transform((v,), note)[0] for v in values)
