"""What is known of a tensor: which memory it lies in, how it was cut, and what wrote to it."""

from __future__ import annotations

import ast
import itertools
import math
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import NamedTuple

#: Orders cuts, saves and writes. Only the order of two readings matters.
now = itertools.count().__next__


class Grad(IntEnum):
    NO = auto()
    MAYBE = auto()
    YES = auto()


class Leaf(IntEnum):
    """Whether a tensor is, or is a view of, a leaf that needs a gradient."""

    NO = 0
    MAYBE = 1
    YES = 2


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


class Evidence(Enum):
    """What shows that the thing cut was a tensor."""

    SHOWN = auto()
    PENDING = auto()  # Treating a piece as a tensor settles it.
    NAME = auto()  # Only its name: enough for a report, not for a rewrite.


@dataclass(eq=False)
class Storage:
    """A block of memory, which views share."""

    #: Whether code that we do not follow can reach it.
    shared: bool = False
    #: Whether its type and gradient follow from the arguments of the function that was run.
    from_arguments: bool = False


@dataclass(eq=False)
class Cut:
    """One execution of something that makes views which autograd refuses to update."""

    origin: Origin
    node: ast.expr
    operation: str
    evidence: Evidence = Evidence.SHOWN
    #: For ``split``, whether it was given one size (True) or a list (False), if that is known.
    even: bool | None = None
    #: The expression that was cut, where the code spells it out.
    base: ast.expr | None = None
    #: Whether an optimizer has since updated the parameter that was cut.
    stepped: bool = False
    time: int = field(default_factory=now)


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
    leaf: Leaf = Leaf.NO
    is_view: bool = False
    #: Whether its pieces may share memory with each other, as after `expand`.
    repeats: bool = False
    #: Values of one storage with equal tags have one dtype. A string names it.
    dtype: object = None
    #: The attributes and keys that led here through objects of unknown type, and the nodes of
    #: operations that may have made a copy.
    access_path: tuple[object, ...] = ()
    #: The part of the storage that it covers: the time of each division, and its slot in that.
    path: tuple[tuple[int, Slot], ...] = ()
    #: Why it may not be written. Empty for an ordinary tensor or view.
    cuts: tuple[Cut, ...] = ()
    #: Writes that it would see even if they were made out of place.
    sees: frozenset[Write] = frozenset()
    #: Those of them that it sees through the variable written, and not through a call's result.
    rereads: frozenset[Write] = frozenset()
    #: Those of them since which it has passed an operation that copies or not, by strides.
    maybe_copied: frozenset[Write] = frozenset()
    #: The times of the writes, saves and cuts on branches other than those that this value took.
    unaffected: frozenset[int] = frozenset()
    #: The write that would give this very variable memory of its own.
    owner: Write | None = None

    def overlaps(self, other: Data) -> bool:
        slots = dict(other.path)
        if self.storage is not other.storage or not self.unaffected.isdisjoint(slots):
            return False
        return not any(cut in slots and slot.excludes(slots[cut]) for cut, slot in self.path)

    def at(self, old: Slot, new: Slot) -> Data:
        path = tuple((cut, new if slot == old else slot) for cut, slot in self.path)
        return self if path == self.path else self._replace(path=path)


class Step(NamedTuple):
    """One in-place operation, and the expression that it writes to."""

    #: A subscript is the target of an item assignment.
    node: ast.AugAssign | ast.Subscript | ast.Call
    target: ast.expr
    operation: str


class Write:
    """What happens through one expression: a chain of steps, or an argument of a call."""

    def __init__(self, node: ast.expr, began: int, variable: str | None, copyable: bool) -> None:
        self.node = node
        #: When its statement began.
        self.began = began
        #: The local variable that could take an out-of-place result.
        self.variable = variable
        #: Whether the expression could be replaced by a copy of its value.
        self.copyable = copyable
        self.time = now()
        #: Empty where the writing is done inside a callee.
        self.steps: list[Step] = []
        self.targets: list[Data] = []
        #: The time of its last operation.
        self.ended = 0
        #: Whether gradients were on for it.
        self.tracked = False
        #: Whether it is what gives the storage a gradient.
        self.brings_gradient = False
        self.shape_only = True
        #: Steps with an operand that may promote the result to another dtype.
        self.mixed: set[ast.AST] = set()
        self.may_be_none = False
        #: For `parts[0] *= y`, which would go on to fail in assigning to the tuple.
        self.into_tuple = False
        #: The cuts for which autograd refuses the write itself.
        self.refused: list[Cut] = []
        #: The cuts whose pieces it invalidates, and where one is used next (None: ``backward``).
        self.invalidated: dict[Cut, ast.stmt | None] = {}
        #: Whether autograd refuses it because it goes through a view of a leaf.
        self.to_leaf = False
        #: Whether anything but the expression and its variable can see the effect.
        self.seen = False
        self.reread = False
        #: When the storage was saved for ``backward``, before the write.
        self.saves: list[int] = []
        #: The same, for only the memory that a copy of the expression would stand in for.
        self.own_saves: list[int] = []
        #: Later writes that would reach other memory if this one were made out of place.
        self.dependents: list[Write] = []

    @property
    def cuts(self) -> list[Cut]:
        """The cuts that make it a fault."""
        return self.refused or list(self.invalidated)
