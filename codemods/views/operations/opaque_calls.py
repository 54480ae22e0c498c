"""What is assumed of a call whose code we do not read."""

from __future__ import annotations

import ast

from codemods.program.syntax import last_name
from codemods.views import guesses
from codemods.views.data import Data, Grad, Kind, Leaf, Storage
from codemods.views.memory import Memory
from codemods.views.operations import tensors
from codemods.views.values import TEXT, Call, Items, Values, data_in, unknown


def result(memory: Memory, call: Call, receivers: Values) -> Values:
    """New memory computed from the arguments, unless the call looks like a store or a look-up."""
    name, values = last_name(call.node.func), call.arguments.values
    if name in ("parameters", "named_parameters"):
        element = tensors.parameter()
        return (Items(rest=element if name == "parameters" else (Items(((TEXT,), element)),)),)
    if name in ("getattr", "get_parameter") and memory.state.grad_on:  # As for an LSTM's weights.
        memory.use(values, tracked=False)
        return (Data(Storage(shared=True), leaf=Leaf.MAYBE),)
    if isinstance(memory.program.parent(call.node), ast.Expr) or name[:1].isupper():
        memory.keep(values)
    if not values or guesses.is_lookup(name):
        memory.use((*receivers, *values), tracked=False)
        return unknown() if memory.state.grad_on else (Data(Storage(shared=True), grad=Grad.NO),)
    memory.use(receivers, tracked=False)
    (data,) = data_in(tensors.compute(memory, "call", values, grad=Grad.MAYBE))
    return (Data(data.storage, Kind.UNKNOWN, data.grad),)
