"""The abstract values: tensors, containers, functions and objects."""

from __future__ import annotations

import ast
import builtins
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from codemods.program.scopes import Function
from codemods.views.data import Data, Storage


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


class Frame:
    """One execution of a module, a function, a lambda or a comprehension."""

    def __init__(self, node: ast.AST, parent: Frame | None = None) -> None:
        self.node = node
        #: Where its free variables are.
        self.parent = parent
        #: Its names that are declared ``global`` or ``nonlocal``.
        self.foreign: set[str] = set()
        #: Whether a function made in it may still need its variables after it ends.
        self.captured = False
        self.yielded: Values = ()
        #: When its current statement began.
        self.began = 0


class Closure(NamedTuple):
    node: Function | ast.Lambda
    frame: Frame | None = None
    #: For a method, the object that it is bound to.
    bound: Values = ()


class Apply(NamedTuple):
    """The ``apply`` of a custom autograd Function."""

    cls: ast.ClassDef


class Instance:
    """An object of one of the project's classes. Its ``__init__`` runs on first need."""

    def __init__(self, cls: ast.ClassDef, arguments: Arguments | None = None) -> None:
        self.cls, self.arguments = cls, arguments
        self.attributes: dict[str, Values] | None = None
        self.hooked = False


class Layer:
    """An object of one of the classes of ``torch.nn``."""

    def __init__(self, name: str, inplace: bool = False, children: Iterable[Values] = ()) -> None:
        self.name, self.inplace, self.children = name, inplace, list(children)
        self.hooked = False


Value: TypeAlias = (
    Data | Plain | Items | Library | Closure | Apply | Instance | Layer | ast.ClassDef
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
        self.values = union(*positional, *keywords.values(), spread)

    def get(self, index: int, *names: str) -> Values:
        if index < len(self.positional):
            return self.positional[index]
        return next((self.keywords[name] for name in names if name in self.keywords), ())


class Call(NamedTuple):
    frame: Frame
    node: ast.Call
    arguments: Arguments
    #: False where a ``map`` or a ``Sequential`` supplies other arguments than those written.
    direct: bool = True
    #: Whether to enter the callee in any case.
    follow: bool = False

    @property
    def first(self) -> ast.expr:
        """The expression of the first argument, or the call itself if it has none of its own."""
        nodes = [*self.node.args, *(k.value for k in self.node.keywords if k.arg == "input")]
        plain = self.direct and nodes and not isinstance(nodes[0], ast.Starred)
        return nodes[0] if plain else self.node


def unknown() -> Values:
    return (Data(Storage(shared=True)),)


def union(*groups: Iterable[Value]) -> Values:
    """The distinct values of all groups. States of one container merge, which bounds growth."""
    values = [value for group in groups for value in group]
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
    return [value for value in contents(values) if type(value) is Data]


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
