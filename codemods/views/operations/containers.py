"""Tuples, lists and dicts that may hold pieces, and iteration over them or over a tensor."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Sequence
from functools import partial

from codemods.views.data import EACH, Data, Slot, now
from codemods.views.memory import Memory
from codemods.views.operations import tensors
from codemods.views.values import (
    OTHER,
    TEXT,
    Items,
    Plain,
    Value,
    Values,
    data_in,
    transform,
    union,
    unknown,
)

#: The most pieces that are told apart by index after a slice or an item assignment.
_MAX_SPELLED_OUT = 8


def is_sequence(value: Value) -> bool:
    return isinstance(value, Items) or value == TEXT


def as_type(items: Items, kind: type) -> Items:
    if kind is dict and len(items.keys) != len(items.head):
        items = shuffled(items)
    return items._replace(type=kind, identity=None if kind is tuple else now())


def iterate(
    memory: Memory, values: Values, node: ast.expr, beside: Sequence[ast.expr] = ()
) -> Items:
    """The elements that iterating gives. ``beside`` are the other arguments of a ``zip``."""
    found = []
    for value in values:
        if isinstance(value, Items):
            found.append(Items(rest=(OTHER,)) if value.type is dict else value)
        elif isinstance(value, Data) and any(isinstance(other, Items) for other in values):
            # Code that iterates over "a tensor or a tuple" has made sure that it is the tuple.
            found.append(Items(rest=(tensors.perhaps_copied(value, node),)))
        elif isinstance(value, Data):
            found.append(tensors.rows(memory, value, node, beside))
        elif isinstance(value, Plain):
            if value.truth is None:
                found.append(Items(rest=(value,)))
        else:
            found.append(Items(rest=unknown()))
    if len(found) == 1:
        return found[0]
    shortest = min((len(items.head) for items in found), default=0)
    head = tuple(union(*(items.head[i] for items in found)) for i in range(shortest))
    rest = union(*(union(*items.head[shortest:], items.rest) for items in found))
    ordered = all(items.ordered and not items.head and not items.start for items in found)
    return Items(head, rest, ordered=ordered)


def elements(memory: Memory, values: Values, node: ast.expr) -> Values:
    """Every element, with no record of which is which."""
    return anywhere(iterate(memory, values, node))


def anywhere(items: Items) -> Values:
    return union(*items.head, _rest(items, 0, math.inf))


def turn(items: Items, walk: int, number: int) -> Values:
    """The element on one turn of a loop. The first turn must meet every element that it can."""
    return union(*items.head, _rest(items, 0, math.inf, walk, number)) or (OTHER,)


def unpack(memory: Memory, values: Values, node: ast.expr, targets: list[ast.expr]) -> list[Values]:
    items, walk = iterate(memory, values, node), now()
    star = next((i for i, t in enumerate(targets) if isinstance(t, ast.Starred)), len(targets))
    found = [_item(items, position) for position in range(star)]
    if star < len(targets):
        after = len(targets) - star - 1
        middle = _slice(items, star, len(items.head) - after if not items.rest else None)
        if after and items.rest:
            middle = Items(rest=turn(middle, walk, 0), ordered=False)
        found.append((as_type(middle, list),))
        for back in range(-after, 0):
            last = turn(_slice(items, star, None), walk, back)
            found.append(last if items.rest else _item(items, back))
    return found


def index(containers: Values, node: ast.expr) -> Values:
    """The result of subscripting the containers among ``containers``."""
    return union(*(_index(items, node) for items in containers if isinstance(items, Items)))


def each(memory: Memory, items: Items, change: Callable[[Values], Values]) -> Items:
    """Apply ``change`` to each element. Results stay as distinct as the pieces they come from."""
    head = tuple(map(change, items.head))
    slot, count = Slot(items.start, walk=now()), len(memory.writes)
    if not items.rest:
        return Items(head)
    rest = change(transform(items.rest, lambda data: data.at(EACH, slot)))
    made = len(memory.writes)
    if made > count:  # The next element may read what this one wrote.
        change(_rest(items, 0, math.inf, slot.walk, 1))
    repeats = [write.time for write in memory.writes[made:]]
    rest = transform(
        rest, lambda d: d.at(slot, EACH)._replace(unaffected=d.unaffected.union(repeats))
    )
    return Items(head, rest, start=items.start, ordered=items.ordered)


def zipped(columns: list[Items]) -> Items:
    if all(not items.rest for items in columns):
        return Items(tuple((Items(row),) for row in zip(*(c.head for c in columns), strict=False)))
    row = Items(tuple(items.members for items in columns))
    # One position stands for all columns, so it says nothing where they start at different places.
    if all(items.ordered and not items.head and not items.start for items in columns):
        return Items(rest=(row,))
    if sum(bool(data_in(items.members)) for items in columns) > 1:
        row = Items(tuple(map(anywhere, columns)))
    return Items(rest=(row,), ordered=False)


def shuffled(items: Items) -> Items:
    """The same elements in an unknown order, or some of them."""
    return Items(rest=items.members, start=0 if items.head else items.start, ordered=False)


def joined(first: Items, second: Items) -> Items:
    if first.rest:
        return Items(first.head, union(_rest(first, 0, math.inf), anywhere(second)), ordered=False)
    return second._replace(head=first.head + second.head, type=tuple, identity=None)


def append(memory: Memory, items: Items, values: Values) -> None:
    if items.rest or items.type is dict:
        extend(memory, items, values)
    else:
        _update(memory, items, lambda old: old._replace(head=(*old.head, values)), values)


def extend(memory: Memory, items: Items, values: Values, *, anyplace: bool = False) -> None:
    def change(old: Items) -> Items:
        if anyplace:
            rest = union(anywhere(old), values)
            return old._replace(head=(), keys=(), rest=rest, ordered=False)
        return old._replace(rest=union(_rest(old, 0, math.inf), values), ordered=False)

    _update(memory, items, change, values)


def store(memory: Memory, items: Items, target: ast.Subscript, values: Values) -> None:
    """Carry out ``items[i] = values``."""
    if items.type is dict and isinstance(target.slice, ast.Constant):
        _update(memory, items, partial(_with_key, target.slice.value, values), values)
        return
    position = _constant(target.slice)
    if (
        items.type is dict
        or position is None
        or not 0 <= position < len(items.head) + _MAX_SPELLED_OUT
    ):
        extend(memory, items, values, anyplace=True)
        return

    def change(old: Items) -> Items:
        head = [_item(old, i) for i in range(max(position + 1, len(old.head)))]
        head[position] = values
        start = old.start + (len(head) - len(old.head)) * old.ordered
        return old._replace(head=tuple(head), start=start)

    _update(memory, items, change, values)


def _with_key(key: object, values: Values, old: Items) -> Items:
    entries = {**dict(zip(old.keys, old.head, strict=True)), key: values}
    return old._replace(head=tuple(entries.values()), keys=tuple(entries))


def _update(memory: Memory, items: Items, change: Callable[[Items], Items], added: Values) -> None:
    """Change a container under every variable that holds it."""
    variables, held = memory.state.variables, False
    for variable, values in variables.items() if items.identity is not None else ():
        same = [v for v in values if isinstance(v, Items) and v.identity == items.identity]
        if same:
            changed = tuple(change(same[0]) if v in same else v for v in values)
            variables[variable] = memory.bounded(changed)
            held = True
    if not held or items.identity in memory.kept_containers:
        memory.keep(added)


def _index(items: Items, node: ast.expr) -> Values:
    if items.type is dict:
        if isinstance(node, ast.Constant) and node.value in items.keys:
            return items.head[items.keys.index(node.value)]
        return anywhere(items) or unknown()
    if not isinstance(node, ast.Slice):
        position = _constant(node)
        return (anywhere(items) if position is None else _item(items, position)) or unknown()
    start, stop = _constant(node.lower or ast.Constant(0)), _constant(node.upper)
    if node.step or start is None or start < 0 or (node.upper and stop is None):
        return (as_type(shuffled(items), items.type),)
    return (as_type(_slice(items, start, stop), items.type),)


def _item(items: Items, position: int) -> Values:
    if position < 0 and items.rest:
        return anywhere(items)
    if -len(items.head) <= position < len(items.head):
        return items.head[position]
    offset = position - len(items.head)
    return _rest(items, offset, offset) or unknown()


def _slice(items: Items, start: int, stop: int | None) -> Items:
    if not items.rest:
        return Items(items.head[start:stop])
    if stop is not None and 0 <= stop <= start + _MAX_SPELLED_OUT and items.ordered:
        return Items(tuple(_item(items, position) for position in range(start, stop)))
    skipped = max(start - len(items.head), 0) * items.ordered
    return items._replace(head=items.head[start:], start=items.start + skipped)


def _rest(
    items: Items, first: float, last: float, walk: int | None = None, number: int = 0
) -> Values:
    """One of the elements after the head, between two offsets."""
    if not items.rest:
        return ()
    if not items.ordered:
        first, last = 0, math.inf
    slot = Slot(items.start + first, items.start + last, walk, number)
    return transform(items.rest, lambda data: data.at(EACH, slot))


def _constant(node: ast.expr | None) -> int | None:
    match node:
        case ast.Constant(int(value)):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int(value))):
            return -value
    return None
