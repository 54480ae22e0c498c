"""Variables and memory at one point of a run, and what holds where two paths meet."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import compress, filterfalse
from operator import is_not
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeVar

from codemods.views.values import (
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
    from codemods.program.module import Module
    from codemods.program.scopes import Function
    from codemods.views.writes import Write

KeyT = TypeVar("KeyT")
T = TypeVar("T", "Write", "Saved", int)
#: What has been done to each storage.
Events: TypeAlias = dict[Storage, frozenset[T]]
#: The times of some of those events.
_Times: TypeAlias = dict[Storage, set[int]]


class Frame:
    """One execution of a module, a function, a lambda or a comprehension."""

    def __init__(
        self,
        module: Module,
        node: ast.AST,
        function: Function | None = None,
        parent: Frame | None = None,
        cls: Class | None = None,
    ) -> None:
        self.module = module
        self.node = node
        #: The innermost ``def`` that is or holds ``node``.
        self.function = function
        #: Where its free variables are.
        self.parent = parent
        self.cls = cls
        #: Its names that are declared ``global`` or ``nonlocal``.
        self.foreign: set[str] = set()
        #: Whether a function made in it may still need its variables after it ends.
        self.captured = False
        self.yielded: Values = ()
        self.exits: list[State] = []
        self.raises: list[State] = []
        #: When its current statement began.
        self.began = 0
        #: The expression of its last statement that threw a value away.
        self.discarded: ast.expr | None = None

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


class State:
    """What holds at one point of one path."""

    def __init__(self) -> None:
        self.variables: dict[Variable, Values] = {}
        self.written: Events[Write] = {}
        self.saved: Events[Saved] = {}
        #: When each storage was divided into parts.
        self.divided: Events[int] = {}
        self.grad_on = True
        #: False after a ``return``, ``raise``, ``break`` or ``continue``.
        self.alive = True

    def copy(self) -> State:
        twin = State()
        twin.variables, twin.written = self.variables.copy(), self.written.copy()
        twin.saved, twin.divided = self.saved.copy(), self.divided.copy()
        twin.grad_on, twin.alive = self.grad_on, self.alive
        return twin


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
    only_ours: _Times = defaultdict(set)
    only_theirs: _Times = defaultdict(set)
    _merge(state.written, other.written, only_ours, only_theirs)
    _merge(state.saved, other.saved, only_ours, only_theirs)
    _merge(state.divided, other.divided, only_ours, only_theirs)
    state.grad_on |= other.grad_on
    if ours == theirs:
        return
    changed = _differing(ours, theirs)
    if only_theirs:
        changed += filterfalse(theirs.__contains__, ours)
    for variable in changed:
        one, two = ours.get(variable, ()), theirs.get(variable, ())
        if one == two:
            continue
        if only_ours or only_theirs:
            one, two = _spare(one, two, only_theirs), _spare(two, one, only_ours)
        ours[variable] = union(one, two)


def _differing(ours: Mapping[KeyT, object], theirs: Mapping[KeyT, object]) -> list[KeyT]:
    """Their keys for which we do not hold the very same object."""
    return list(compress(theirs, map(is_not, map(ours.get, theirs), theirs.values())))


def _merge(ours: Events[T], theirs: Events[T], only_ours: _Times, only_theirs: _Times) -> None:
    """Add their events to ours, and note those that only one side had."""
    if ours == theirs:  # Most branches do nothing to memory.
        return
    for storage in (*_differing(ours, theirs), *filterfalse(theirs.__contains__, ours)):
        one, two = ours.get(storage, frozenset()), theirs.get(storage, frozenset())
        for times, events in ((only_ours, one - two), (only_theirs, two - one)):
            for event in events:
                times[storage].add(event if isinstance(event, int) else event.time)
        ours[storage] = one | two


def _spare(values: Values, rivals: Values, missed: _Times) -> Values:
    """Note on the values that only one path gives what only the other path did to their memory."""

    def note(data: Data) -> Data:
        times = missed.get(data.storage)
        return data._replace(spared=data.spared | times) if times else data

    if not missed or missed.keys().isdisjoint([data.storage for data in data_in(values)]):
        return values
    return tuple([v if v in rivals else transform((v,), note)[0] for v in values])
