"""What the analysis knows about a value: which memory it lies in, and how it was cut."""

from __future__ import annotations

import ast
import builtins
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, IntEnum, auto
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from codemods.program.module import Module
    from codemods.program.scopes import Function
    from codemods.views.state import Frame
    from codemods.views.writes import Write

#: Orders cuts, saves and writes. Only the order of two readings matters.
now = itertools.count().__next__


class Grad(IntEnum):
    NO = auto()
    MAYBE = auto()
    YES = auto()


class Kind(IntEnum):
    """The kind of an operation's result is the greatest among its operands."""

    UNKNOWN = auto()
    ARRAY = auto()  # A tensor or a numpy array.
    NUMPY = auto()
    TENSOR = auto()


class Link(IntEnum):
    """How much of a write to an alias autograd notices."""

    GRAPH = auto()
    VERSION = auto()  # `detach()` shares only the version counter.
    NONE = auto()  # `.data` and `.numpy()`.


class Origin(Enum):
    SPLIT = auto()
    ITERATION = auto()
    FUNCTION = auto()
    NO_GRAD = auto()


class Proof(Enum):
    """What shows that the thing cut was a tensor."""

    SHOWN = auto()
    PENDING = auto()  # Treating a piece as a tensor settles it.
    NAME = auto()  # Only its name: enough for a report, not for a rewrite.


class Site(NamedTuple):
    """A node, and the innermost ``def`` around it."""

    module: Module
    function: Function | None
    node: ast.expr


class Storage:
    """A block of memory, which views share."""

    def __init__(self, shared: bool = False, given: bool = False) -> None:
        #: Whether code that we do not follow can reach it.
        self.shared = shared
        #: Whether its type and gradient follow from the arguments of the function that was run.
        self.given = given


class Cut:
    """One execution of something that makes views which autograd refuses to update."""

    def __init__(
        self,
        origin: Origin,
        site: Site,
        operation: str,
        proof: Proof = Proof.SHOWN,
        even: bool | None = None,
        base: ast.expr | None = None,
    ) -> None:
        self.origin, self.site, self.operation, self.proof = origin, site, operation, proof
        #: For ``split``, whether it was given one size (True) or a list (False), if that is known.
        self.even = even
        #: The expression that was cut, where the code spells it out.
        self.base = base
        self.time = now()


class Slot(NamedTuple):
    """Which piece of a cut: one of ``first`` to ``last``, met on some turn of a walk over them."""

    first: float = 0
    last: float = math.inf
    walk: int | None = None
    turn: int = 0

    def excludes(self, other: Slot) -> bool:
        if self.walk is not None and self.walk == other.walk:
            return self.turn != other.turn
        return self.last < other.first or other.last < self.first


#: The slot of a value that stands for every element of a sequence of pieces.
EACH = Slot(walk=-1)


class Data(NamedTuple):
    """A tensor, or an object of unknown type."""

    storage: Storage
    kind: Kind = Kind.UNKNOWN
    grad: Grad = Grad.MAYBE
    link: Link = Link.GRAPH
    leaf: bool = False
    is_view: bool = False
    #: Whether its pieces may share memory with each other, as after `expand`.
    repeats: bool = False
    #: Values of one storage with equal tags have one dtype. A string names it.
    dtype: object = None
    #: The attributes and keys that led here through objects of unknown type, and the nodes of
    #: operations that may have made a copy.
    route: tuple[object, ...] = ()
    #: The part of the storage that it covers: the time of each division, and its slot in that.
    path: tuple[tuple[int, Slot], ...] = ()
    #: Why it may not be written. Empty for an ordinary tensor or view.
    cuts: tuple[Cut, ...] = ()
    #: Writes that it would see even if they were made out of place.
    sees: frozenset[Write] = frozenset()
    #: Those of them that it sees through the variable written, and not through a call's result.
    rereads: frozenset[Write] = frozenset()
    #: Those of them since which it has passed an operation that copies or not, by strides.
    fragile: frozenset[Write] = frozenset()
    #: The times of the writes, saves and cuts on branches other than those that this value took.
    spared: frozenset[int] = frozenset()
    #: The write that would give this very variable memory of its own.
    owner: Write | None = None

    def overlaps(self, other: Data) -> bool:
        slots = dict(other.path)
        if self.storage is not other.storage or not self.spared.isdisjoint(slots):
            return False
        return not any(cut in slots and slot.excludes(slots[cut]) for cut, slot in self.path)

    def at(self, old: Slot, new: Slot) -> Data:
        path = tuple((cut, new if slot == old else slot) for cut, slot in self.path)
        return self if path == self.path else self._replace(path=path)


class Plain(NamedTuple):
    """A number, a string or anything else that holds no tensor."""

    type: builtins.type = object
    #: True or False, where the code spells it out.
    truth: bool | None = None


NUMBER, TEXT, NONE, OTHER = Plain(float), Plain(str), Plain(type(None), False), Plain()


class Items(NamedTuple):
    """A container: the elements in ``head``, then any number of elements like ``rest``."""

    head: tuple[Values, ...] = ()
    rest: Values = ()
    type: builtins.type = tuple
    #: The least index, within its cut, of a piece in ``rest``, and whether they are in order.
    start: int = 0
    ordered: bool = True
    #: Equal for two states of one mutable container.
    identity: int | None = None
    #: For a dict, the constant key of each element in ``head``.
    keys: tuple[object, ...] = ()

    @property
    def members(self) -> Values:
        return union(*self.head, self.rest)


class Library(NamedTuple):
    """Something outside the project, by its dotted name."""

    name: str


class Imported(NamedTuple):
    """A dotted name from an import of the project's own code, not yet looked up."""

    module: Module
    level: int
    parts: tuple[str, ...]


class Class(NamedTuple):
    module: Module
    node: ast.ClassDef


class Closure(NamedTuple):
    module: Module
    node: Function | ast.Lambda
    frame: Frame | None = None
    #: For a method, the class that defines it and the object that it is bound to.
    cls: Class | None = None
    bound: Values = ()


class Apply(NamedTuple):
    """The ``apply`` of a custom autograd Function."""

    cls: Class


class Instance:
    """An object of one of the project's classes. Its ``__init__`` runs on first need."""

    def __init__(self, cls: Class, arguments: Arguments | None = None) -> None:
        self.cls, self.arguments = cls, arguments
        self.attributes: dict[str, Values] | None = None
        self.hooked = False


class Deferred:
    """An object of an imported class, whose file is read only if the object matters."""

    def __init__(self, cls: Imported, arguments: Arguments) -> None:
        self.cls, self.arguments = cls, arguments
        self.made: Values = ()


class Layer:
    """An object of one of the classes of ``torch.nn``."""

    def __init__(self, name: str, inplace: bool = False, children: Iterable[Values] = ()) -> None:
        self.name, self.inplace, self.children = name, inplace, list(children)
        self.hooked = False


Value: TypeAlias = (
    Data
    | Plain
    | Items
    | Library
    | Imported
    | Class
    | Closure
    | Apply
    | Instance
    | Deferred
    | Layer
)
#: Everything that an expression may be.
Values: TypeAlias = tuple[Value, ...]


class Arguments:
    """What a call hands over."""

    def __init__(
        self,
        positional: Sequence[Values] = (),
        keywords: Mapping[str, Values] = {},
        spread: Values = (),
    ) -> None:
        self.positional, self.keywords = positional, keywords
        #: What ``*`` and ``**`` supply in unknown places.
        self.spread = spread
        is_single = len(positional) == 1 and not (keywords or spread)
        self.values = positional[0] if is_single else union(*positional, *keywords.values(), spread)

    def get(self, index: int, *names: str) -> Values:
        if index < len(self.positional):
            return self.positional[index]
        return next((self.keywords[name] for name in names if name in self.keywords), ())


def unknown(*, shared: bool = True) -> Values:
    return (Data(Storage(shared)),)


def union(*groups: Iterable[Value]) -> Values:
    """The distinct values of all groups. States of one container merge, which bounds growth."""
    values: list[Value] = []
    for group in groups:
        values += group
    if len(values) < 2:
        return tuple(values)
    found: dict[object, Value] = {}
    for value in values:
        if type(value) is Items and value.identity is not None:
            other = found.get(value.identity)
            found[value.identity] = _merged(other, value) if isinstance(other, Items) else value
        else:
            found[value] = value
    return tuple(found.values())


def _merged(one: Items, other: Items) -> Items:
    head = tuple(map(union, one.head, other.head)) if one.keys == other.keys else ()
    rest = union(*one.head[len(head) :], *other.head[len(head) :], one.rest, other.rest)
    ordered = one.ordered and other.ordered and len(one.head) == len(other.head)
    return one._replace(head=head, rest=rest, ordered=ordered, keys=one.keys[: len(head)])


def contents(values: Iterable[Value]) -> list[Value]:
    """The values, and all that their containers hold."""
    found = list(values)
    for value in found:
        if type(value) is Items:
            found += itertools.chain(*value.head, value.rest)
    return found


def data_in(values: Iterable[Value]) -> list[Data]:
    found = []
    for value in values:
        if type(value) is Data:
            found.append(value)
        elif type(value) is Items:
            found += data_in(itertools.chain(*value.head, value.rest))
    return found


def transform(values: Values, change: Callable[[Data], Data]) -> Values:
    """Apply ``change`` to all data, inside containers too."""
    found: list[Value] = []
    for value in values:
        if type(value) is Data:
            found.append(change(value))
        elif type(value) is Items:
            head = tuple(transform(member, change) for member in value.head)
            found.append(value._replace(head=head, rest=transform(value.rest, change)))
        else:
            found.append(value)
    return tuple(found)


def is_number(values: Values) -> bool:
    return bool(values) and all(isinstance(v, Plain) and v.type is float for v in values)


def may_be_true(values: Values) -> bool:
    """Whether the code spells out True for a flag on some path."""
    return any(isinstance(value, Plain) and value.truth for value in values)


def is_false(values: Values) -> bool:
    return bool(values) and all(isinstance(v, Plain) and v.truth is False for v in values)
