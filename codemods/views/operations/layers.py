"""The layers of ``torch.nn``: which write to their input, and which hand it back."""

from __future__ import annotations

import re

from codemods.torch_api import aliasing, inplace, saved
from codemods.views import guesses
from codemods.views.data import Grad, Kind, Leaf, Step
from codemods.views.memory import Memory
from codemods.views.operations import containers, tensors, writes
from codemods.views.values import (
    Arguments,
    Call,
    Items,
    Layer,
    Plain,
    Values,
    data_in,
    may_be_true,
    transform,
    unknown,
)

#: The function behind a layer, by the layer's name in lower case.
_FUNCTIONS = inplace.LAYER_FUNCTIONS | {
    name.replace("_", ""): name for name in saved.SAVES_RESULT | saved.SAVES_INPUT
}
_WITH_WEIGHTS = re.compile(r"Linear|Conv|Norm|Embedding|PReLU|RNN|LSTM|GRU|Attention|Transformer")
_MAY_GIVE_TUPLE = re.compile(r"RNN|LSTM|GRU|Attention|MaxPool|Adaptive.*Loss|Parallel|^Module$")


def construct(memory: Memory, call: Call, name: str) -> Values:
    arguments = call.arguments
    if name in ("ModuleList", "ModuleDict", "ParameterList"):
        held = [value for value in arguments.get(0) if isinstance(value, Items)]
        kind = dict if name == "ModuleDict" else list
        return tuple(containers.as_type(items, kind) for items in held or [Items()])
    if name == "Sequential":
        return (Layer(name, children=children(arguments)),)
    if name.endswith("DataParallel"):
        return arguments.get(0, "module") or (Layer(name),)
    function = _FUNCTIONS.get(name.lower(), "")
    position = inplace.INPLACE_POSITION.get(function)
    if position is None:
        return (Layer(name),)
    position -= 2 if function in aliasing.DROPOUTS or function == "rrelu" else 1
    return (Layer(name, may_be_true(arguments.get(position, "inplace"))),)


def children(arguments: Arguments) -> list[Values]:
    """The layers of a ``Sequential``, given one by one or as pairs in an ordered dict."""
    found: list[Values] = []

    def collect(values: Values) -> None:
        if layers := tuple(v for v in values if not isinstance(v, Items | Plain)):
            found.append(layers)
        for items in values:
            if isinstance(items, Items):
                for member in (*items.head, items.rest):
                    collect(member)

    for values in (*arguments.positional, arguments.spread):
        collect(values)
    return found


def attribute(layer: Layer, name: str) -> Values:
    if not guesses.leaf(name):
        return unknown()
    leaf = Leaf.YES if _WITH_WEIGHTS.search(layer.name) else Leaf.MAYBE
    return transform(tensors.parameter(), lambda data: data._replace(leaf=leaf))


def forward(memory: Memory, call: Call, layer: Layer) -> Values:
    """Call any layer but a ``Sequential``."""
    first, name = call.arguments.get(0, "input"), layer.name
    function = _FUNCTIONS.get(name.lower(), name)
    if layer.inplace and function in inplace.INPLACE_POSITION:
        return writes.perform(memory, call.frame, first, Step(call.node, call.first, function))
    if name == "Identity" or function in aliasing.DROPOUTS:
        return first
    if name in ("Flatten", "Unflatten"):
        return transform(first, lambda data: data._replace(maybe_copied=data.sees, owner=None))
    has_weights = _WITH_WEIGHTS.search(name) is not None
    grad = Grad.YES if has_weights else Grad.NO
    (result,) = data_in(tensors.compute(memory, function, call.arguments.values, grad=grad))
    if has_weights:
        memory.save(data_in(first), surely=True)
    return (result._replace(kind=Kind.UNKNOWN if _MAY_GIVE_TUPLE.search(name) else Kind.TENSOR),)
