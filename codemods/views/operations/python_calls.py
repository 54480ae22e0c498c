"""Python's own functions, and the methods of its containers."""

from __future__ import annotations

import ast

from codemods.views import hints
from codemods.views.data import Data, Grad, Kind, now
from codemods.views.memory import Memory
from codemods.views.operations import containers, tensors
from codemods.views.values import (
    NUMBER,
    OTHER,
    TEXT,
    Call,
    Items,
    Value,
    Values,
    data_in,
    union,
    unknown,
)

_MEASURES = ("len", "isinstance", "hasattr", "type", "id", "callable")
_NUMBERS = ("int", "float", "bool", "round")
_TEXTS = ("str", "repr", "format", "print")


def function(memory: Memory, call: Call, dotted: str) -> Values | None:
    """Call a function of Python or numpy. None for one that we have no model of."""
    package, _, name = dotted.rpartition(".")
    values = call.arguments.values
    if dotted.startswith("numpy."):
        memory.use(values, tracked=False)
        if name in ("asarray", "asanyarray"):
            memory.keep(values)
        return (tensors.new(Kind.NUMPY, Grad.NO),)
    if package in ("math", "random", "re", "os.path") or dotted == "builtins.slice":
        memory.use(values, tracked=False)
        return (NUMBER,) if package == "math" else (OTHER,)
    if package != "builtins" and name not in ("tqdm", "OrderedDict"):
        return None
    if name in _MEASURES:
        memory.measure(values)
        return (NUMBER,)
    if name in _NUMBERS or name in _TEXTS or name == "range":
        memory.use(values, tracked=False)
        return (Items(rest=(NUMBER,)) if name == "range" else TEXT if name in _TEXTS else NUMBER,)
    if name in ("abs", "sum", "pow"):
        return tensors.arithmetic(memory, name, values, (NUMBER,))
    if name in ("min", "max", "next"):
        memory.use(values if name != "next" else (), tracked=False)
        return union(*(containers.anywhere(v) if isinstance(v, Items) else (v,) for v in values))
    if name in ("dict", "OrderedDict"):
        if name == "OrderedDict" and len(call.arguments.positional) == 1:
            return values  # Kept as its pairs, whose order a `Sequential` needs.
        members = tuple(data_in(values)) or values
        return (Items(rest=members, type=dict, ordered=False, identity=now()),)
    if name == "reversed" and values and all(_is_tensor(memory, call, value) for value in values):
        return tensors.compute(memory, "flip", values, kind=Kind.TENSOR)  # A copy, unlike a list's.
    items = _iteration(memory, call, name)
    return None if items is None else (items,)


def _is_tensor(memory: Memory, call: Call, value: Value) -> bool:
    used_as = hints.kind_by_use(memory.program, call.first)
    return isinstance(value, Data) and Kind.TENSOR in (value.kind, used_as)


def _iteration(memory: Memory, call: Call, name: str) -> Items | None:
    nodes, positional = call.node.args, call.arguments.positional
    if not call.direct or any(isinstance(node, ast.Starred) for node in nodes):
        if name not in ("list", "tuple", "zip"):
            return None
        held = data_in(call.arguments.values)
        loose = Items(rest=tuple(data._replace(kind=Kind.UNKNOWN) for data in held), ordered=False)
        return Items(rest=(loose,), ordered=False) if name == "zip" else loose

    def column(index: int) -> Items:
        if index >= len(nodes):
            return Items()
        beside = [node for node in nodes if node is not nodes[index] and name == "zip"]
        return containers.iterate(memory, positional[index], nodes[index], beside)

    match name:
        case "list" | "tuple" | "iter" | "tqdm":
            return containers.as_type(column(0), list if name == "list" else tuple)
        case "reversed" if any(isinstance(value, Data) for value in call.arguments.get(0)):
            return None
        case "reversed" | "sorted" | "set":
            return containers.shuffled(column(0))
        case "filter":
            return containers.shuffled(column(1))
        case "enumerate":
            return containers.each(memory, column(0), lambda item: (Items(((NUMBER,), item)),))
        case "zip":
            return containers.zipped([column(index) for index in range(len(nodes))])
    return None


def method(memory: Memory, call: Call, items: Items, name: str) -> Values:
    values = call.arguments.values
    if name == "append":
        containers.append(memory, items, values)
    elif name == "extend" and call.node.args:
        containers.extend(memory, items, containers.elements(memory, values, call.first))
    elif name in ("insert", "add", "update", "setdefault", "pop", "remove", "reverse", "sort"):
        added = () if name in ("pop", "remove") else tuple(data_in(values))
        containers.extend(memory, items, added, anyplace=True)
    if name in ("get", "pop", "setdefault"):
        return containers.anywhere(items) or unknown()
    if name in ("values", "copy"):
        return (containers.as_type(items, items.type if name == "copy" else tuple),)
    if name == "items":
        return (Items(rest=(Items(((OTHER,), containers.anywhere(items))),)),)
    return (OTHER,)
