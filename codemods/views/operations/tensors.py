"""Operations on tensors: which give pieces, which give views and which give new memory."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from codemods.torch_api import aliasing, inplace, results, saved
from codemods.views import guesses, hints
from codemods.views.data import (
    EACH,
    Cut,
    Data,
    Evidence,
    Grad,
    Kind,
    Leaf,
    Link,
    Origin,
    Slot,
    Storage,
    now,
)
from codemods.views.memory import Memory
from codemods.views.values import (
    NUMBER,
    OTHER,
    TEXT,
    Frame,
    Items,
    Value,
    Values,
    data_in,
    is_false,
    is_number,
    transform,
    unknown,
)

_TAKE_NUMBERS = frozenset(name for name, _ in inplace.OPERATORS.values()) - {"matmul"}


def is_array(value: Value) -> bool:
    return isinstance(value, Data) and value.kind is not Kind.UNKNOWN


def new(kind: Kind, grad: Grad) -> Data:
    return Data(Storage(), kind, grad)


def parameter() -> Values:
    return (Data(Storage(shared=True), Kind.TENSOR, Grad.YES, leaf=Leaf.YES),)


def compute(
    memory: Memory,
    operation: str,
    first: Values,
    others: Values = (),
    kind: Kind = Kind.UNKNOWN,
    grad: Grad = Grad.NO,
) -> Values:
    """An operation that gives new memory, of at least this ``kind`` and ``grad``."""
    values = first + others
    operands = data_in(values)
    tracked = memory.state.grad_on and operation not in results.UNDIFFERENTIABLE
    memory.use(values, tracked=tracked)
    kind = max([kind, *(data.kind for data in operands)])
    from_arguments = operation != "call" and any(d.storage.from_arguments for d in operands)
    storage = Storage(from_arguments=from_arguments)
    if operation in results.COMPARISONS:
        return (Data(storage, kind, Grad.NO, dtype="bool"),)
    if not tracked or kind is Kind.NUMPY:
        return (Data(storage, kind, Grad.NO),)
    sources = _not_scalars(operands) if operation in _TAKE_NUMBERS else operands
    result = Data(storage, kind, max([grad, *map(memory.grad, sources)]))
    if result.grad is not Grad.NO:
        memory.save_operands(operation, data_in(first), data_in(others))
        if operation in saved.SAVES_RESULT:
            memory.save([result], surely=True)
    return (result,)


def _not_scalars(operands: list[Data]) -> list[Data]:
    """Beside a tensor, an argument or attribute of unknown type is most often a number."""
    if not any(data.kind is Kind.TENSOR for data in operands):
        return operands
    return [
        data
        for data in operands
        if data.kind is not Kind.UNKNOWN or data.grad is Grad.YES or not data.storage.shared
    ]


def arithmetic(memory: Memory, operation: str, left: Values, right: Values) -> Values:
    if TEXT in left or right == (TEXT,):
        memory.use((*left, *right), tracked=False)
        return (TEXT,)
    if data_in((*left, *right)):
        # Strings, lists and paths have `+`, `*`, `/` and `%` too, but not with a number.
        is_numeric = operation in ("sub", "neg", "pow", "matmul") or (
            operation in ("add", "div") and (is_number(left) or is_number(right))
        )
        return compute(memory, operation, left, right, Kind.ARRAY if is_numeric else Kind.UNKNOWN)
    return (NUMBER,) if is_number(left) and is_number(right) else (OTHER,)


def view(memory: Memory, data: Data, node: ast.expr, operation: str) -> Data:
    """An ordinary view. It is a piece only if it is taken of one, or with gradients off."""
    memory.track(data)
    repeats = data.repeats or operation in aliasing.REPEATING_VIEWS
    data = data._replace(is_view=True, repeats=repeats, owner=None)
    if data.storage.from_arguments and not memory.state.grad_on:
        memory.needs_callers.add(data.storage)
    if memory.state.grad_on or data.cuts or data.kind in (Kind.UNKNOWN, Kind.NUMPY):
        return data
    return restrict(memory, data, Cut(Origin.NO_GRAD, node, operation))


def perhaps_copied(data: Data, node: ast.expr) -> Data:
    """Most likely a copy: we report no write to it, but no fix may rely on that."""
    return data._replace(cuts=(), leaf=Leaf.NO, owner=None, access_path=(*data.access_path, node))


def passed(data: Data) -> Data:
    """The tensor itself, unless its dtype, its device or its strides call for a copy."""
    return data._replace(leaf=min(data.leaf, Leaf.MAYBE), owner=None)


def restrict(memory: Memory, data: Data, cut: Cut) -> Data:
    if cut not in memory.cuts[-1:]:
        memory.cuts.append(cut)
    memory.cuts_of[data.storage].append(cut)
    return data._replace(cuts=(*data.cuts, cut), owner=None)


def pieces(memory: Memory, data: Data, cut: Cut | None) -> Items:
    """The parts of a tensor. Without a ``cut`` they may be written."""
    time, divided = now(), memory.state.divided
    divided[data.storage] = divided.get(data.storage, frozenset()) | {time}
    slot = Slot() if data.repeats else EACH
    data = data._replace(path=(*data.path, (time, slot)), owner=None)
    if cut is not None:
        cut.origin = cut.origin if memory.state.grad_on else Origin.NO_GRAD
        data = restrict(memory, data, cut)
        if data.leaf is Leaf.YES and memory.state.grad_on:
            memory.parameter_cuts.append(cut)
        is_open = (
            cut.evidence is Evidence.PENDING
            and data.storage.from_arguments
            and not data.access_path
        )
        if cut.origin is Origin.SPLIT and (is_open or data.grad is Grad.NO):
            memory.needs_callers.add(data.storage)
    return Items(rest=(data,))


def rows(memory: Memory, data: Data, node: ast.expr, beside: Sequence[ast.expr]) -> Items:
    """Iterate over something that may be a tensor."""
    kind = data.kind
    if kind in (Kind.UNKNOWN, Kind.ARRAY) and data.grad is not Grad.NO:
        kind = max(kind, hints.kind_by_use(memory.program, node))
    if data.storage.from_arguments and not data.access_path and memory.state.grad_on:
        memory.needs_callers.add(data.storage)
    if kind is Kind.TENSOR or (kind is Kind.ARRAY and data.grad is Grad.YES):
        kind, evidence = Kind.TENSOR, Evidence.SHOWN
    elif kind is Kind.ARRAY:
        evidence = Evidence.PENDING
    elif kind is Kind.UNKNOWN and guesses.is_tensor(node, beside):
        evidence = Evidence.NAME
    else:
        # An element of a list may be an alias of any other, and is held by someone else too.
        return Items(rest=(data._replace(access_path=(*data.access_path, object()), owner=None),))
    is_target = isinstance(getattr(node, "ctx", None), ast.Store)  # As in `for a, b in rows`.
    cut = Cut(Origin.ITERATION, node, "iteration", evidence, base=None if is_target else node)
    return pieces(memory, data._replace(kind=kind), cut)


def index(memory: Memory, data: Data, node: ast.Subscript, index: Values) -> Values:
    is_grid = isinstance(node.slice, ast.Tuple)
    if data.kind is Kind.UNKNOWN and not is_grid:
        if data.storage.from_arguments and not memory.state.grad_on:
            memory.needs_callers.add(data.storage)
        if isinstance(node.slice, ast.Slice):
            return (data._replace(owner=None),)
        key = node.slice.value if isinstance(node.slice, ast.Constant) else object()
        return (data._replace(access_path=(*data.access_path, key), owner=None),)
    data = data._replace(kind=max(data.kind, Kind.ARRAY))
    axes = [m for v in index if isinstance(v, Items) for m in v.members] if is_grid else index
    if any(isinstance(axis, Items) or getattr(axis, "dtype", None) == "bool" for axis in axes):
        return compute(memory, "getitem", (data,))
    if data_in(axes) or (OTHER in axes and not data.cuts):  # A tensor gives a copy, unless 0-d.
        if data.cuts and any(axis.storage.from_arguments for axis in data_in(axes)):
            memory.needs_callers.add(data.storage)
        return (perhaps_copied(data, node),)
    return (view(memory, data, node, "indexing"),)


def attribute(memory: Memory, data: Data, node: ast.expr, name: str) -> Values:
    if name in results.SIZES or name in results.METADATA:
        memory.measure((data,))
        return (
            (Items(rest=(NUMBER,)),) if name == "shape" else (NUMBER if name == "ndim" else OTHER,)
        )
    if name == "data":
        return (unlinked(data, Link.NONE),)
    if name == "grad":
        return (Data(Storage(shared=True), Kind.TENSOR, Grad.NO),)
    if name in aliasing.VIEW_ATTRIBUTES:
        return (view(memory, data._replace(kind=max(data.kind, Kind.ARRAY)), node, name),)
    if data.kind is Kind.TENSOR and name not in ("values", "_base"):
        return unknown()
    kind, leaf = Kind.UNKNOWN, guesses.leaf(name)
    if name in results.PARAMETERS:
        is_layer = isinstance(node, ast.Attribute) and hints.is_layer(memory.program, node.value)
        kind, leaf = Kind.TENSOR, Leaf.YES if is_layer else leaf
    path = (*data.access_path, name)
    return (Data(data.storage, kind, data.grad, leaf=leaf, access_path=path, sees=data.sees),)


def unlinked(data: Data, link: Link) -> Data:
    """An alias that autograd does not follow."""
    link = Link.NONE if data.link is Link.NONE else link
    return data._replace(grad=Grad.NO, link=link, leaf=Leaf.NO, cuts=(), owner=None)


def set_requires_grad(
    memory: Memory, frame: Frame, node: ast.expr, values: Values, flag: Values
) -> Values:
    def change(data: Data) -> Data:
        if is_false(flag):
            return data._replace(grad=Grad.NO, leaf=Leaf.NO)
        leaf = data.leaf or (Leaf.NO if data.grad is Grad.YES else Leaf.MAYBE)
        return data._replace(kind=Kind.TENSOR, grad=Grad.YES, link=Link.GRAPH, leaf=leaf)

    values = transform(values, change)
    if isinstance(node, ast.Name) and (variable := memory.variable(frame, node.id)):
        memory.state.variables[variable] = transform(memory.state.variables[variable], change)
    return values
