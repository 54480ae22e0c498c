"""Variables and memory at one point of a run, and what holds where two paths meet."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple, TypeAlias, TypeVar

from codemods.views.data import Data, Storage, Write
from codemods.views.values import Frame, Instance, Values, data_in, transform, union

T = TypeVar("T", Write, "Saved", int)
#: What has been done to each storage.
Events: TypeAlias = dict[Storage, frozenset[T]]
#: The times of some of those events.
_Times: TypeAlias = dict[Storage, set[int]]


#: The variable that holds what a function returns.
RESULT = "return"
#: A variable, or an attribute of an object.
Variable: TypeAlias = tuple[Frame | Instance, str]


class Saved(NamedTuple):
    """A tensor that autograd keeps for ``backward``."""

    data: Data
    #: False if we only cannot show that the operation saves nothing.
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

    def copy(self) -> State:
        other = State()
        other.variables, other.written = self.variables.copy(), self.written.copy()
        other.saved, other.divided = self.saved.copy(), self.divided.copy()
        other.grad_on = self.grad_on
        return other


def join(left: State, other: State) -> State:
    """What holds after either path."""
    state = left.copy()
    ours, theirs = state.variables, other.variables
    only_ours: _Times = defaultdict(set)
    only_theirs: _Times = defaultdict(set)
    _merge(state.written, other.written, only_ours, only_theirs)
    _merge(state.saved, other.saved, only_ours, only_theirs)
    _merge(state.divided, other.divided, only_ours, only_theirs)
    state.grad_on |= other.grad_on
    for variable in {**ours, **theirs} if ours != theirs else ():
        one, two = ours.get(variable, ()), theirs.get(variable, ())
        if one == two:
            continue
        if only_ours or only_theirs:
            one, two = _unaffected(one, two, only_theirs), _unaffected(two, one, only_ours)
        ours[variable] = union(one, two)
    return state


def _merge(ours: Events[T], theirs: Events[T], only_ours: _Times, only_theirs: _Times) -> None:
    """Add their events to ours, and note those that only one side had."""
    for storage in {**ours, **theirs} if ours != theirs else ():
        one, two = ours.get(storage, frozenset()), theirs.get(storage, frozenset())
        for times, events in ((only_ours, one - two), (only_theirs, two - one)):
            for event in events:
                times[storage].add(event if isinstance(event, int) else event.time)
        ours[storage] = one | two


def _unaffected(values: Values, others: Values, missed: _Times) -> Values:
    """Note on the values that only one path gives what only the other path did to their memory."""

    def note(data: Data) -> Data:
        times = missed.get(data.storage)
        return data._replace(unaffected=data.unaffected | times) if times else data

    if not missed or missed.keys().isdisjoint([data.storage for data in data_in(values)]):
        return values
    return tuple([v if v in others else transform((v,), note)[0] for v in values])
