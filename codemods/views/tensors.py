"""Operations on tensors: which give pieces, which give views and which give new memory."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from codemods.views import hints, operations
from codemods.views.state import Frame
from codemods.views.values import (
    EACH,
    NUMBER,
    OTHER,
    TEXT,
    Cut,
    Data,
    Grad,
    Items,
    Kind,
    Link,
    Origin,
    Proof,
    Slot,
    Storage,
    Value,
    Values,
    data_in,
    is_false,
    is_number,
    now,
    transform,
    unknown,
)

if TYPE_CHECKING:
    from codemods.views.run import Run

#: Attributes of an unknown object that are taken for parameters.
PARAMETERS = ("weight", "bias")
#: Attributes that are parameters if they are tensors at all.
_PERHAPS_PARAMETER = re.compile(r"(?:\w+_)?(?:weight|bias|param)s?(?:_\w+)?")
_TAKE_NUMBERS = frozenset(name for name, _ in operations.OPERATORS.values()) - {"matmul"}


def is_array(value: Value) -> bool:
    return isinstance(value, Data) and value.kind is not Kind.UNKNOWN


def new(kind: Kind, grad: Grad, *, leaf: bool = False, dtype: object = None) -> Data:
    return Data(Storage(), kind, grad, leaf=leaf, dtype=dtype)


def parameter() -> Values:
    return (Data(Storage(shared=True), Kind.TENSOR, Grad.YES, leaf=True),)


def is_parameter_name(name: str) -> bool:
    return _PERHAPS_PARAMETER.fullmatch(name) is not None


def compute(
    run: Run,
    operation: str,
    first: Values,
    others: Values = (),
    kind: Kind = Kind.UNKNOWN,
    grad: Grad = Grad.NO,
) -> Values:
    """An operation that gives new memory, of at least this ``kind`` and ``grad``."""
    memory, values = run.memory, first + others
    operands, given = data_in(values), False
    tracked = run.state.grad_on and operation not in operations.UNDIFFERENTIABLE
    memory.use(values, tracked=tracked)
    for data in operands:
        kind, given = max(kind, data.kind), given or data.storage.given
    storage = Storage(given=given and operation != "call")
    if operation in operations.COMPARISONS:
        return (Data(storage, kind, Grad.NO, dtype="bool"),)
    if not tracked or kind is Kind.NUMPY:
        return (Data(storage, kind, Grad.NO),)
    sources = _not_scalars(operands) if operation in _TAKE_NUMBERS else operands
    result = Data(storage, kind, max([grad, *map(memory.grad, sources)]))
    if result.grad is not Grad.NO:
        memory.save_operands(operation, data_in(first), data_in(others))
        if operation in operations.SAVES_RESULT:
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


def arithmetic(run: Run, operation: str, left: Values, right: Values) -> Values:
    if TEXT in left or right == (TEXT,):
        run.memory.use((*left, *right), tracked=False)
        return (TEXT,)
    if data_in((*left, *right)):
        # Strings, lists and paths have `+`, `*`, `/` and `%` too, but not with a number.
        is_numeric = operation in ("sub", "neg", "pow", "matmul") or (
            operation in ("add", "div") and (is_number(left) or is_number(right))
        )
        return compute(run, operation, left, right, Kind.ARRAY if is_numeric else Kind.UNKNOWN)
    return (NUMBER,) if is_number(left) and is_number(right) else (OTHER,)


def view(run: Run, frame: Frame, data: Data, node: ast.expr, operation: str) -> Data:
    """An ordinary view. It is a piece only if it is taken of one, or with gradients off."""
    run.memory.track(data)
    repeats = data.repeats or operation in operations.REPEATING_VIEWS
    data = data._replace(is_view=True, repeats=repeats, owner=None)
    if data.storage.given and not run.state.grad_on:
        run.doubts.add(data.storage)
    if run.state.grad_on or data.cuts or data.kind in (Kind.UNKNOWN, Kind.NUMPY):
        return data
    return restrict(run, data, Cut(Origin.NO_GRAD, frame.site(node), operation))


def perhaps_copied(data: Data, node: ast.expr) -> Data:
    """Most likely a copy: we report no write to it, but no fix may rely on that."""
    return data._replace(cuts=(), leaf=False, owner=None, route=(*data.route, node))


def restrict(run: Run, data: Data, cut: Cut) -> Data:
    if cut not in run.cuts[-1:]:
        run.cuts.append(cut)
    run.memory.cuts[data.storage].append(cut)
    return data._replace(cuts=(*data.cuts, cut), owner=None)


def pieces(run: Run, data: Data, cut: Cut | None) -> Items:
    """The parts of a tensor. Without a ``cut`` they may be written."""
    time, divided = now(), run.state.divided
    divided[data.storage] = divided.get(data.storage, frozenset()) | {time}
    slot = Slot() if data.repeats else EACH
    data = data._replace(path=(*data.path, (time, slot)), owner=None)
    if cut is not None:
        cut.origin = cut.origin if run.state.grad_on else Origin.NO_GRAD
        data = restrict(run, data, cut)
        is_open = cut.proof is Proof.PENDING and data.storage.given and not data.route
        if cut.origin is Origin.SPLIT and (is_open or data.grad is Grad.NO):
            run.doubts.add(data.storage)
    return Items(rest=(data,))


def rows(run: Run, frame: Frame, data: Data, node: ast.expr, beside: Sequence[ast.expr]) -> Items:
    """Iterate over something that may be a tensor."""
    kind = data.kind
    if kind in (Kind.UNKNOWN, Kind.ARRAY) and data.grad is not Grad.NO:
        kind = max(kind, hints.kind_by_use(frame, node))
    if data.storage.given and not data.route and run.state.grad_on:
        run.doubts.add(data.storage)
    if kind is Kind.TENSOR or (kind is Kind.ARRAY and data.grad is Grad.YES):
        kind, proof = Kind.TENSOR, Proof.SHOWN
    elif kind is Kind.ARRAY:
        proof = Proof.PENDING
    elif kind is Kind.UNKNOWN and hints.named_like_a_tensor(node, beside):
        proof = Proof.NAME
    else:
        # An element of a list may be an alias of any other, and is held by someone else too.
        return Items(rest=(data._replace(route=(*data.route, object()), owner=None),))
    is_target = isinstance(getattr(node, "ctx", None), ast.Store)  # As in `for a, b in rows`.
    cut = Cut(
        Origin.ITERATION, frame.site(node), "iteration", proof, base=None if is_target else node
    )
    return pieces(run, data._replace(kind=kind), cut)


def index(run: Run, frame: Frame, data: Data, node: ast.Subscript, index: Values) -> Values:
    is_grid = isinstance(node.slice, ast.Tuple)
    if data.kind is Kind.UNKNOWN and not is_grid:
        if data.storage.given and not run.state.grad_on:
            run.doubts.add(data.storage)
        if isinstance(node.slice, ast.Slice):
            return (data._replace(owner=None),)
        key = node.slice.value if isinstance(node.slice, ast.Constant) else object()
        return (data._replace(route=(*data.route, key), owner=None),)
    data = data._replace(kind=max(data.kind, Kind.ARRAY))
    axes = [m for v in index if isinstance(v, Items) for m in v.members] if is_grid else index
    if any(isinstance(axis, Items) or getattr(axis, "dtype", None) == "bool" for axis in axes):
        return compute(run, "getitem", (data,))
    if data_in(axes):  # An index tensor gives a copy, but one number in a tensor gives a view.
        if data.cuts and any(axis.storage.given for axis in data_in(axes)):
            run.doubts.add(data.storage)
        return (perhaps_copied(data, node),)
    return (view(run, frame, data, node, "indexing"),)


def attribute(run: Run, frame: Frame, data: Data, node: ast.expr, name: str) -> Values:
    if name in operations.SIZES or name in operations.METADATA:
        run.memory.measure((data,))
        return (
            (Items(rest=(NUMBER,)),) if name == "shape" else (NUMBER if name == "ndim" else OTHER,)
        )
    if name == "data":
        return (unlinked(data, Link.NONE),)
    if name == "grad":
        return (Data(Storage(shared=True), Kind.TENSOR, Grad.NO),)
    if name in operations.VIEW_ATTRIBUTES:
        return (view(run, frame, data._replace(kind=max(data.kind, Kind.ARRAY)), node, name),)
    if data.kind is Kind.TENSOR and name not in ("values", "_base"):
        return unknown()
    kind, leaf = Kind.TENSOR if name in PARAMETERS else Kind.UNKNOWN, is_parameter_name(name)
    route = (*data.route, name)
    return (Data(data.storage, kind, data.grad, leaf=leaf, route=route, sees=data.sees),)


def unlinked(data: Data, link: Link) -> Data:
    """An alias that autograd does not follow."""
    link = Link.NONE if data.link is Link.NONE else link
    return data._replace(grad=Grad.NO, link=link, leaf=False, cuts=(), owner=None)


def set_requires_grad(
    run: Run, frame: Frame, node: ast.expr, values: Values, flag: Values
) -> Values:
    def change(data: Data) -> Data:
        if is_false(flag):
            return data._replace(grad=Grad.NO, leaf=False)
        leaf = data.leaf or data.grad is not Grad.YES
        return data._replace(kind=Kind.TENSOR, grad=Grad.YES, link=Link.GRAPH, leaf=leaf)

    values = transform(values, change)
    if isinstance(node, ast.Name) and (variable := run.variable(frame, node.id)):
        run.state.variables[variable] = transform(run.state.variables[variable], change)
    return values
