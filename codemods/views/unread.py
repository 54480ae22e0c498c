"""What is assumed of a call whose code we do not read."""

from __future__ import annotations

import ast
import re
from typing import TYPE_CHECKING

from codemods.views import tensors, tracing
from codemods.views.hints import last_name
from codemods.views.values import TEXT, Data, Grad, Items, Kind, Storage, Values, data_in, unknown

if TYPE_CHECKING:
    from codemods.views.calls import Call
    from codemods.views.run import Run

# What the name of a callee that we cannot read suggests.
_MODEL = re.compile(r"(?:\w+_)?(?:model|net|network|encoder|decoder|module)")
_LOOKUP = re.compile(r"_*(?:get|pop|peek|fetch|load|lookup|cached?|last|sample|read)(?:attr|_\w*)?")
_LOGGING = re.compile(r"debug|info|warn\w*|error|log\w*|add_\w+|write|save\w*")


def result(run: Run, call: Call, receivers: Values) -> Values:
    """New memory computed from the arguments, unless the call looks like a store or a look-up."""
    name, values = last_name(call.node.func), call.arguments.values
    if name in ("parameters", "named_parameters"):
        element = tensors.parameter()
        return (Items(rest=element if name == "parameters" else (Items(((TEXT,), element)),)),)
    if name in ("getattr", "get_parameter") and run.state.grad_on:  # As for an LSTM's weights.
        run.memory.use(values, tracked=False)
        return (Data(Storage(shared=True), leaf=True),)
    is_discarded = call.node is call.frame.discarded and not _LOGGING.fullmatch(name)
    if is_discarded or name[:1].isupper():
        run.memory.keep(values)
    if not values or _LOOKUP.fullmatch(name):
        run.memory.use((*receivers, *values), tracked=False)
        return unknown() if run.state.grad_on else (Data(Storage(shared=True), grad=Grad.NO),)
    run.memory.use(receivers, tracked=False)
    grad = Grad.YES if _MODEL.fullmatch(name) else Grad.MAYBE
    (data,) = data_in(tensors.compute(run, "call", values, grad=grad))
    if not run.constructs:
        _note_submodule(run, call, data)
    return (Data(data.storage, Kind.UNKNOWN, data.grad),)


def _note_submodule(run: Run, call: Call, result: Data) -> None:
    """Note where it would matter what the constructor made of an attribute that is called."""
    node, text = call.node.func, call.frame.module.source.text
    while isinstance(node, ast.Subscript):
        node = node.value
    name = last_name(node)
    handed_piece = run.memory.matters(call.arguments.values)
    if handed_piece and not tracing.is_simple_layer(text, name):
        run.ask_for_constructors()
    if isinstance(node, ast.Attribute) and last_name(node.value) == "self":
        result.storage.given = run.met_submodule = True
        if handed_piece or tracing.is_from_another_file(text, name):
            run.doubts.add(result.storage)
