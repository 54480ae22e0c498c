"""Calls of torch's functions and of a tensor's methods, which share their names."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from typing import TYPE_CHECKING

from codemods.views import hints, operations, tensors, writes
from codemods.views.outline import outline
from codemods.views.values import (
    NUMBER,
    OTHER,
    TEXT,
    Arguments,
    Cut,
    Data,
    Grad,
    Items,
    Kind,
    Library,
    Link,
    Origin,
    Proof,
    Value,
    Values,
    contents,
    data_in,
    is_false,
    is_number,
    may_be_true,
    union,
)

if TYPE_CHECKING:
    from codemods.views.calls import Call
    from codemods.views.run import Run

_FIRST_PARAMETERS = ("input", "tensor", "tensors", "data")


def function(run: Run, call: Call, dotted: str) -> Values:
    """Call a function of torch or einops."""
    name, arguments = dotted.rpartition(".")[2], call.arguments
    first = arguments.get(0, *_FIRST_PARAMETERS)
    keywords = {key: v for key, v in arguments.keywords.items() if key not in _FIRST_PARAMETERS}
    rest = call._replace(arguments=Arguments(arguments.positional[1:], keywords, arguments.spread))
    if dotted.startswith("torch.nn.init."):
        with run.grad_mode(False):
            return _write(run, rest, call.first, first, "fill")
    if name in operations.FACTORIES or name.endswith("Tensor"):
        return _factory(run, call, name)
    if name in ("Parameter", "Variable"):
        return _variable(run, call, name, first)
    if name == "from_numpy":
        return tuple(
            tensors.unlinked(d, Link.NONE)._replace(kind=Kind.TENSOR) for d in _made(first)
        )
    position = operations.INPLACE_POSITION.get(name)
    if position and ".functional." in dotted and may_be_true(arguments.get(position, "inplace")):
        if name in operations.DROPOUTS and is_false(arguments.get(2, "training")):
            return first
        return _write(run, call._replace(arguments=Arguments()), call.first, first, name)
    if dotted.startswith("einops.") and name != "rearrange":
        return tuple(tensors.perhaps_copied(data, call.node) for data in _made(first))
    if dotted.endswith("functional.unfold"):  # Unlike the method, it copies.
        return tensors.compute(run, "clone", first, kind=Kind.TENSOR)
    if name in ("as_tensor", "asarray"):
        first = tuple(d if d.kind is Kind.TENSOR else _plain(d) for d in _made(first))
    kind = Kind.ARRAY if dotted.startswith("einops.") else Kind.TENSOR
    return _operate(run, rest, call.first, first, name, kind)


def method(run: Run, call: Call, node: ast.expr, receivers: Values, name: str) -> Values | None:
    """Call a method on tensors or unknown objects. None if it is not one of a tensor's."""
    if name in operations.FACTORIES and name.startswith("new"):
        run.memory.measure(receivers)
        return _factory(run, call, name)
    if name == "backward":
        run.memory.use(receivers)
        run.state.saved.clear()
        return (OTHER,)
    if name in operations.TENSOR_METHODS or operations.written_by(name):
        kind = Kind.TENSOR
    elif name in operations.ARRAY_METHODS:
        kind = Kind.ARRAY
    elif name in _ON_ANY_OBJECT or any(map(tensors.is_array, receivers)):
        kind = Kind.UNKNOWN
    else:
        return None
    return _operate(run, call, node, receivers, name, kind)


_ON_ANY_OBJECT = (
    operations.SPLITS
    | operations.WRITABLE_SPLITS
    | operations.CASTS
    | operations.TO_PYTHON
    | operations.METADATA
    | operations.VIEWS
    | {"numpy", "astype", "requires_grad_", "reshape_as", "topk", "sort", "div", "mm", "bmm"}
) - {"select"}


def _operate(run: Run, call: Call, node: ast.expr, first: Values, name: str, kind: Kind) -> Values:
    """``node`` gave the first operand, of at least ``kind``. ``call`` holds the other ones."""
    others = call.arguments.values
    if operation := operations.written_by(name):
        return _write(run, call, node, first, operation)
    if name in operations.SIZES or name in operations.METADATA:
        run.memory.measure(first)
        return (Items(rest=(NUMBER,)),) if name in operations.SIZES and not others else (NUMBER,)
    if name in operations.TO_PYTHON:
        run.memory.use((*first, *others), tracked=False)
        return (Items(rest=(OTHER,), type=list),) if name == "tolist" else (NUMBER,)
    if name == "requires_grad_":
        flag = call.arguments.get(0, "requires_grad")
        return tensors.set_requires_grad(run, call.frame, node, first, flag)
    data = [_at_least(value, kind) for value in first if isinstance(value, Data)]
    aliases = [_alias(run, call, node, value, name) for value in data]
    if aliases and all(aliases):
        run.memory.measure(others)
        return union(*aliases)
    if "out" in call.arguments.keywords:
        run.memory.keep(call.arguments.keywords["out"])
    if name == "einsum" and len(call.arguments.positional) == 1:  # It may only permute.
        return tuple(tensors.perhaps_copied(data, call.node) for data in _made(contents(others)))
    return _result(run, call, first, name, kind)


def _result(run: Run, call: Call, first: Values, name: str, kind: Kind) -> Values:
    arguments = call.arguments
    (result,) = data_in(tensors.compute(run, name, first, arguments.values, kind=kind))
    if name in operations.WITH_INDICES and result.kind is not Kind.NUMPY:
        reduces_all = name in ("max", "min", "median") and not is_number(arguments.get(0, "dim"))
        if not reduces_all:
            return (Items(((result,), (tensors.new(Kind.TENSOR, Grad.NO),))),)
    if name in operations.NEW_TENSOR or (name == "where" and arguments.values):
        return (result,)
    if result.kind is Kind.NUMPY or result.grad is Grad.NO:
        return (result,)
    return (result._replace(kind=Kind.UNKNOWN),)  # It may be a tuple, such as that of `svd`.


def _alias(run: Run, call: Call, node: ast.expr, data: Data, name: str) -> Values:
    """The result of an operation that makes no new memory; empty for any other operation."""
    if name in operations.SPLITS:
        return _split(run, call, node, data, name)
    if name in operations.WRITABLE_SPLITS:
        return (tensors.pieces(run, data, None),)
    if name in ("contiguous", *operations.RESHAPES):
        data = data._replace(fragile=data.sees)
    if name in operations.VIEWS or name in operations.RESHAPES:
        return (tensors.view(run, call.frame, data, call.node, name),)
    if name in operations.PASSES:
        return (data._replace(owner=None),)
    if name in operations.CASTS:
        return _cast(call, data, name)
    if name == "detach":
        return (tensors.unlinked(data, Link.VERSION),)
    if name in ("numpy", "astype"):
        return (tensors.unlinked(data, Link.NONE)._replace(kind=Kind.NUMPY),)
    if name in operations.RARELY_VIEWS:
        return (tensors.perhaps_copied(data, call.node),)
    if name in operations.BROADCASTS:
        operands = data_in((data, *call.arguments.values))
        return (Items(rest=tuple(tensors.perhaps_copied(d, call.node) for d in operands)),)
    return ()


def _split(run: Run, call: Call, node: ast.expr, data: Data, name: str) -> Values:
    arguments = call.arguments
    size = arguments.get(0, "split_size", "split_size_or_sections", "split_sizes", "chunks")
    is_list = bool(size) and all(isinstance(value, Items) for value in size)
    if TEXT in size or {"sep", "maxsplit"} & arguments.keywords.keys():
        return (Items(rest=(TEXT,), type=list),)
    if name == "split" and not (size or arguments.spread):
        return (Items(rest=(TEXT,), type=list),)
    if data.kind is Kind.NUMPY:
        return (tensors.pieces(run, data, None),)
    shown = data.kind is not Kind.UNKNOWN or "dim" in arguments.keywords
    if not shown and not outline(call.frame.module).defines(name):
        shown = name != "split" or is_number(size) or is_list
    shown = shown or hints.kind_by_use(call.frame, node) is not Kind.UNKNOWN
    even = True if is_number(size) else False if is_list or name == "split_with_sizes" else None
    proof = Proof.SHOWN if shown else Proof.PENDING
    base = None if node is call.node else node
    cut = Cut(Origin.SPLIT, call.frame.site(call.node), name, proof, even, base)
    return (tensors.pieces(run, data._replace(kind=Kind.TENSOR) if shown else data, cut),)


def _cast(call: Call, data: Data, name: str) -> Values:
    """A cast gives the tensor itself unless the dtype changes."""
    arguments = call.arguments
    if may_be_true(arguments.keywords.get("copy", ())):
        return ()
    dtype = _dtype(arguments) if name in ("to", "type", "type_as") else name
    if dtype is None:
        return (data._replace(dtype=call.node, owner=None),)
    if isinstance(data.dtype, str) and data.dtype != dtype:
        return ()
    if dtype in operations.INTEGER_DTYPES:
        return (tensors.unlinked(data, Link.NONE)._replace(dtype=dtype),)
    if dtype in ("float", data.dtype):
        return (data._replace(dtype=dtype, owner=None),)
    # Code seldom asks for another precision than float32 of a tensor that has it already.
    return (tensors.perhaps_copied(data._replace(dtype=dtype), call.node),)


def _dtype(arguments: Arguments) -> str | None:
    for value in arguments.values:
        if isinstance(value, Library) and value.name.startswith("torch."):
            name = value.name.rpartition(".")[2].removesuffix("Tensor").lower()
            name = operations.DTYPES.get(name, name)
            return name if name in operations.CASTS else None
    return None


def _write(run: Run, call: Call, node: ast.expr, first: Values, operation: str) -> Values:
    first = tuple(_at_least(v, Kind.TENSOR) if isinstance(v, Data) else v for v in first)
    step = writes.Step(call.node, node, operation, call.arguments.values)
    return writes.perform(run, call.frame, first, step)


def _factory(run: Run, call: Call, name: str) -> Values:
    if name.endswith("_like"):
        run.memory.measure(call.arguments.get(0, "input"))
    else:
        run.memory.use(call.arguments.values, tracked=False)
    leaf = may_be_true(call.arguments.keywords.get("requires_grad", ()))
    return (tensors.new(Kind.TENSOR, Grad.YES if leaf else Grad.NO, leaf=leaf),)


def _variable(run: Run, call: Call, name: str, first: Values) -> Values:
    flag = call.arguments.get(1, "requires_grad")
    leaf = not is_false(flag) if name == "Parameter" else may_be_true(flag)
    run.memory.keep(first)
    return (tensors.new(Kind.TENSOR, Grad.YES if leaf else Grad.NO, leaf=leaf),)


def _made(values: Iterable[Value]) -> list[Data]:
    """The data among the values, or else a new tensor made of plain Python values."""
    return [v for v in values if isinstance(v, Data)] or [tensors.new(Kind.TENSOR, Grad.NO)]


def _plain(data: Data) -> Data:
    """What is converted to a tensor was most likely not one, and so has no gradient."""
    return data if data.grad is Grad.YES else data._replace(grad=Grad.NO)


def _at_least(data: Data, kind: Kind) -> Data:
    return data if data.kind >= kind or data.kind is Kind.NUMPY else data._replace(kind=kind)
