"""Calls of torch's functions and of a tensor's methods, which share their names."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from codemods.torch_api import aliasing, inplace, results
from codemods.views import hints
from codemods.views.data import Cut, Data, Evidence, Grad, Kind, Leaf, Link, Origin, Step
from codemods.views.memory import Memory
from codemods.views.operations import tensors, writes
from codemods.views.values import (
    NUMBER,
    OTHER,
    TEXT,
    Arguments,
    Call,
    Items,
    Library,
    Value,
    Values,
    contents,
    data_in,
    is_false,
    is_number,
    may_be_true,
    union,
)

_FIRST_PARAMETERS = ("input", "tensor", "tensors", "data")


def function(memory: Memory, call: Call, dotted: str) -> Values:
    """Call a function of torch or einops."""
    name, arguments = dotted.rpartition(".")[2], call.arguments
    first = arguments.get(0, *_FIRST_PARAMETERS)
    keywords = {key: v for key, v in arguments.keywords.items() if key not in _FIRST_PARAMETERS}
    rest = call._replace(arguments=Arguments(arguments.positional[1:], keywords, arguments.spread))
    if dotted.startswith("torch.nn.init."):
        before, memory.state.grad_on = memory.state.grad_on, False
        result = _write(memory, rest, call.first, first, "fill")
        memory.state.grad_on = before
        return result
    if name in results.FACTORIES or name.endswith("Tensor"):
        return _factory(memory, call, name)
    if name in ("Parameter", "Variable"):
        return _variable(memory, call, name, first)
    if name == "from_numpy":
        return tuple(
            tensors.unlinked(d, Link.NONE)._replace(kind=Kind.TENSOR) for d in _made(first)
        )
    position = inplace.INPLACE_POSITION.get(name)
    if position and ".functional." in dotted and may_be_true(arguments.get(position, "inplace")):
        if name in aliasing.DROPOUTS and is_false(arguments.get(2, "training")):
            return first
        return _write(memory, call._replace(arguments=Arguments()), call.first, first, name)
    if dotted.startswith("einops.") and name != "rearrange":
        return tuple(tensors.perhaps_copied(data, call.node) for data in _made(first))
    if dotted.endswith("functional.unfold"):  # Unlike the method, it copies.
        return tensors.compute(memory, "clone", first, kind=Kind.TENSOR)
    if name in ("as_tensor", "asarray"):
        first = tuple(d if d.kind is Kind.TENSOR else _plain(d) for d in _made(first))
    kind = Kind.ARRAY if dotted.startswith("einops.") else Kind.TENSOR
    return _operate(memory, rest, call.first, first, name, kind)


def method(
    memory: Memory, call: Call, node: ast.expr, receivers: Values, name: str
) -> Values | None:
    """Call a method on tensors or unknown objects. None if it is not one of a tensor's."""
    if name in results.FACTORIES and name.startswith("new"):
        memory.measure(receivers)
        return _factory(memory, call, name)
    if name == "backward":
        memory.use(receivers)
        memory.state.saved.clear()
        memory.ran_backward = True
        return (OTHER,)
    if name in results.TENSOR_METHODS or inplace.written_by(name):
        kind = Kind.TENSOR
    elif name in results.ARRAY_METHODS:
        kind = Kind.ARRAY
    elif name in _ON_ANY_OBJECT or any(map(tensors.is_array, receivers)):
        kind = Kind.UNKNOWN
    else:
        return None
    return _operate(memory, call, node, receivers, name, kind)


_ON_ANY_OBJECT = (
    aliasing.SPLITS
    | aliasing.WRITABLE_SPLITS
    | aliasing.CASTS
    | results.TO_PYTHON
    | results.METADATA
    | aliasing.VIEWS
    | {"numpy", "astype", "requires_grad_", "reshape_as", "topk", "sort", "div", "mm", "bmm"}
) - {"select"}


def _operate(
    memory: Memory, call: Call, node: ast.expr, first: Values, name: str, kind: Kind
) -> Values:
    """``node`` gave the first operand, of at least ``kind``. ``call`` holds the other ones."""
    others = call.arguments.values
    if operation := inplace.written_by(name):
        return _write(memory, call, node, first, operation)
    if name in results.SIZES or name in results.METADATA:
        memory.measure(first)
        return (Items(rest=(NUMBER,)),) if name in results.SIZES and not others else (NUMBER,)
    if name in results.TO_PYTHON:
        memory.use((*first, *others), tracked=False)
        return (Items(rest=(OTHER,), type=list),) if name == "tolist" else (NUMBER,)
    if name == "requires_grad_":
        flag = call.arguments.get(0, "requires_grad")
        return tensors.set_requires_grad(memory, call.frame, node, first, flag)
    data = [_at_least(value, kind) for value in first if isinstance(value, Data)]
    aliases = [_alias(memory, call, node, value, name) for value in data]
    if aliases and all(aliases):
        memory.measure(others)
        return union(*aliases)
    if "out" in call.arguments.keywords:
        memory.keep(call.arguments.keywords["out"])
    if name == "einsum" and len(call.arguments.positional) == 1:  # It may only permute.
        return tuple(tensors.perhaps_copied(data, call.node) for data in _made(contents(others)))
    return _result(memory, call, first, name, kind)


def _result(memory: Memory, call: Call, first: Values, name: str, kind: Kind) -> Values:
    arguments = call.arguments
    (result,) = data_in(tensors.compute(memory, name, first, arguments.values, kind=kind))
    if name in results.WITH_INDICES and result.kind is not Kind.NUMPY:
        reduces_all = name in ("max", "min", "median") and not is_number(arguments.get(0, "dim"))
        if not reduces_all:
            return (Items(((result,), (tensors.new(Kind.TENSOR, Grad.NO),))),)
    if name in results.NEW_TENSOR or (name == "where" and arguments.values):
        return (result,)
    if result.kind is Kind.NUMPY or result.grad is Grad.NO:
        return (result,)
    return (result._replace(kind=Kind.UNKNOWN),)  # It may be a tuple, such as that of `svd`.


def _alias(memory: Memory, call: Call, node: ast.expr, data: Data, name: str) -> Values:
    """The result of an operation that makes no new memory; empty for any other operation."""
    if name in aliasing.SPLITS:
        return _split(memory, call, node, data, name)
    if name in aliasing.WRITABLE_SPLITS:
        return (tensors.pieces(memory, data, None),)
    if name in ("contiguous", *aliasing.RESHAPES):
        data = (tensors.passed(data) if data.is_view else data)._replace(maybe_copied=data.sees)
    if name in aliasing.VIEWS or name in aliasing.RESHAPES:
        return (tensors.view(memory, data, call.node, name),)
    if name in aliasing.PASSES:
        return (tensors.passed(data),)
    if name in aliasing.CASTS:
        return _cast(call, data, name)
    if name == "detach":
        return (tensors.unlinked(data, Link.VERSION),)
    if name in ("numpy", "astype"):
        return (tensors.unlinked(data, Link.NONE)._replace(kind=Kind.NUMPY),)
    if name in aliasing.RARELY_VIEWS:
        return (tensors.perhaps_copied(data, call.node),)
    if name in aliasing.BROADCASTS:
        operands = data_in((data, *call.arguments.values))
        return (Items(rest=tuple(tensors.perhaps_copied(d, call.node) for d in operands)),)
    return ()


def _split(memory: Memory, call: Call, node: ast.expr, data: Data, name: str) -> Values:
    arguments = call.arguments
    size = arguments.get(0, "split_size", "split_size_or_sections", "split_sizes", "chunks")
    is_list = bool(size) and all(isinstance(value, Items) for value in size)
    if TEXT in size or {"sep", "maxsplit"} & arguments.keywords.keys():
        return (Items(rest=(TEXT,), type=list),)
    if name == "split" and not (size or arguments.spread):
        return (Items(rest=(TEXT,), type=list),)
    if data.kind is Kind.NUMPY:
        return (tensors.pieces(memory, data, None),)
    shown = data.kind is not Kind.UNKNOWN or "dim" in arguments.keywords
    defined = memory.program.module(call.node).nodes(ast.FunctionDef)
    if not shown and all(function.name != name for function in defined):
        shown = name != "split" or is_number(size) or is_list
    shown = shown or hints.kind_by_use(memory.program, node) is not Kind.UNKNOWN
    even = True if is_number(size) else False if is_list or name == "split_with_sizes" else None
    evidence = Evidence.SHOWN if shown else Evidence.PENDING
    base = None if node is call.node else node
    cut = Cut(Origin.SPLIT, call.node, name, evidence, even, base)
    return (tensors.pieces(memory, data._replace(kind=Kind.TENSOR) if shown else data, cut),)


def _cast(call: Call, data: Data, name: str) -> Values:
    """A cast gives the tensor itself unless the dtype changes."""
    arguments = call.arguments
    if may_be_true(arguments.keywords.get("copy", ())):
        return ()
    dtype = _dtype(arguments) if name in ("to", "type", "type_as") else name
    if dtype is None:
        return (tensors.passed(data._replace(dtype=call.node)),)
    if isinstance(data.dtype, str) and data.dtype != dtype:
        return ()
    if dtype in aliasing.INTEGER_DTYPES:
        return (tensors.unlinked(data, Link.NONE)._replace(dtype=dtype),)
    if dtype in ("float", data.dtype):
        return (tensors.passed(data._replace(dtype=dtype)),)
    # Code seldom asks for another precision than float32 of a tensor that has it already.
    return (tensors.perhaps_copied(data._replace(dtype=dtype), call.node),)


def _dtype(arguments: Arguments) -> str | None:
    for value in arguments.values:
        if isinstance(value, Library) and value.name.startswith("torch."):
            name = value.name.rpartition(".")[2].removesuffix("Tensor").lower()
            name = aliasing.DTYPES.get(name, name)
            return name if name in aliasing.CASTS else None
    return None


def _write(memory: Memory, call: Call, node: ast.expr, first: Values, operation: str) -> Values:
    first = tuple(_at_least(v, Kind.TENSOR) if isinstance(v, Data) else v for v in first)
    step = Step(call.node, node, operation)
    return writes.perform(memory, call.frame, first, step, call.arguments.values)


def _factory(memory: Memory, call: Call, name: str) -> Values:
    if name.endswith("_like"):
        memory.measure(call.arguments.get(0, "input"))
    else:
        memory.use(call.arguments.values, tracked=False)
    flag = call.arguments.keywords.get("requires_grad", ())
    return _new_leaf(may_be_true(flag), flag)


def _variable(memory: Memory, call: Call, name: str, first: Values) -> Values:
    flag = call.arguments.get(1, "requires_grad")
    memory.keep(first)
    return _new_leaf(not is_false(flag) if name == "Parameter" else may_be_true(flag), flag)


def _new_leaf(needs_gradient: bool, flag: Values) -> Values:
    if not needs_gradient:
        return (tensors.new(Kind.TENSOR, Grad.NO),)
    leaf = Leaf.YES if all(may_be_true((value,)) for value in flag) else Leaf.MAYBE
    return (tensors.new(Kind.TENSOR, Grad.YES)._replace(leaf=leaf),)


def _made(values: Iterable[Value]) -> list[Data]:
    """The data among the values, or else a new tensor made of plain Python values."""
    return [v for v in values if isinstance(v, Data)] or [tensors.new(Kind.TENSOR, Grad.NO)]


def _plain(data: Data) -> Data:
    """What is converted to a tensor was most likely not one, and so has no gradient."""
    return data if data.grad is Grad.YES else data._replace(grad=Grad.NO)


def _at_least(data: Data, kind: Kind) -> Data:
    return data if data.kind >= kind or data.kind is Kind.NUMPY else data._replace(kind=kind)
