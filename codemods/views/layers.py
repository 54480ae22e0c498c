"""The layers of ``torch.nn``: which write to their input, and which hand it back."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from codemods.views import containers, operations, tensors, writes
from codemods.views.values import (
    Arguments,
    Grad,
    Items,
    Kind,
    Layer,
    Plain,
    Values,
    data_in,
    may_be_true,
    transform,
)

if TYPE_CHECKING:
    from codemods.views.calls import Call
    from codemods.views.run import Run

#: The function behind a layer, by the layer's name in lower case.
_FUNCTIONS = {
    name.replace("_", ""): name
    for name in (*operations.INPLACE_POSITION, *operations.SAVES_RESULT, *operations.SAVES_INPUT)
}
_WITH_WEIGHTS = re.compile(r"Linear|Conv|Norm|Embedding|PReLU|RNN|LSTM|GRU|Attention|Transformer")
_MAY_GIVE_TUPLE = re.compile(r"RNN|LSTM|GRU|Attention|MaxPool|Adaptive.*Loss|Parallel|^Module$")


def construct(run: Run, call: Call, name: str) -> Values:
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
    position = operations.INPLACE_POSITION.get(function)
    if position is None:
        return (Layer(name),)
    position -= 2 if function in operations.DROPOUTS or function == "rrelu" else 1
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


def forward(run: Run, call: Call, layer: Layer) -> Values:
    first, name = call.arguments.get(0, "input"), layer.name
    function = _FUNCTIONS.get(name.lower(), name)
    if name == "Sequential":
        for child in layer.children:
            # A finding belongs to the argument, which `call.first` no longer is after one layer.
            first = run.invoke(call._replace(arguments=Arguments([first]), direct=False), child)
        return first
    if layer.inplace:
        return writes.perform(run, call.frame, first, writes.Step(call.node, call.first, function))
    if name == "Identity" or function in operations.DROPOUTS:
        return first
    if name in ("Flatten", "Unflatten"):
        return transform(first, lambda data: data._replace(fragile=data.sees, owner=None))
    has_weights = _WITH_WEIGHTS.search(name) is not None
    grad = Grad.YES if has_weights else Grad.NO
    (result,) = data_in(tensors.compute(run, function, call.arguments.values, grad=grad))
    if has_weights:
        run.memory.save(data_in(first), surely=True)
    return (result._replace(kind=Kind.UNKNOWN if _MAY_GIVE_TUPLE.search(name) else Kind.TENSOR),)
