"""Record each in-place write, whether autograd refuses it, and who could see its effect.

A write is followed as if it had been made out of place: the variable written, and whatever is
derived from it afterwards, is marked as seeing it. Any other read of the same memory shows that
the write has to stay in place.
"""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING, NamedTuple

from codemods.views import hints, operations
from codemods.views.state import Frame, Variable
from codemods.views.values import (
    NONE,
    Cut,
    Data,
    Grad,
    Items,
    Kind,
    Origin,
    Proof,
    Site,
    Values,
    data_in,
    is_number,
    now,
    transform,
)

if TYPE_CHECKING:
    from codemods.views.run import Run


class Step(NamedTuple):
    """One in-place operation, and the expression that it writes to."""

    #: A subscript is the target of an item assignment.
    node: ast.AugAssign | ast.Subscript | ast.Call
    target: ast.expr
    operation: str
    operands: Values = ()


class Write:
    """What happens through one expression: a chain of steps, or an argument of a call."""

    def __init__(self, site: Site, began: int, variable: Variable | None, copyable: bool) -> None:
        self.site = site
        #: When its statement began.
        self.began = began
        #: The variable that could take an out-of-place result.
        self.variable = variable
        #: Whether the expression could be replaced by a copy of its value.
        self.copyable = copyable
        self.time = now()
        #: Empty where the writing is done inside a callee.
        self.steps: list[Step] = []
        self.targets: list[Data] = []
        #: The time of its last operation.
        self.ended = 0
        #: Whether gradients were on for it.
        self.tracked = False
        #: Whether it is what gives the storage a gradient.
        self.brings_gradient = False
        self.shape_only = True
        #: Steps with an operand that may promote the result to another dtype.
        self.mixed: set[ast.AST] = set()
        self.may_be_none = False
        #: For `parts[0] *= y`, which would go on to fail in assigning to the tuple.
        self.into_tuple = False
        #: The cuts for which autograd refuses the write itself.
        self.refused: list[Cut] = []
        #: The cuts whose pieces it spoils, and where one is then used (None: by ``backward``).
        self.spoiled: dict[Cut, int | None] = {}
        #: Whether anything but the expression and its variable can see the effect.
        self.seen = False
        self.reread = False
        #: When the storage was saved for ``backward``, before the write.
        self.saves: list[int] = []
        #: The same, for only the memory that a copy of the expression would stand in for.
        self.own_saves: list[int] = []
        #: Later writes that would reach other memory if this one were made out of place.
        self.dependents: list[Write] = []


def perform(run: Run, frame: Frame, values: Values, step: Step) -> Values:
    """Carry out an in-place operation on ``values``, and give its result."""
    targets = [value for value in values if isinstance(value, Data)]
    run.memory.use(step.operands)
    if not targets:
        return values
    run.memory.save_operands(step.operation, targets, data_in(step.operands), in_place=True)
    passed = _passed(run, targets)
    write = passed or _own(run, frame, step)
    for target in targets:
        run.memory.observe(target, ignore=write)
    _record(run, write, targets, step)
    write.refused += [cut for data in targets for cut in _refusals(run, frame, data, step)]
    if write.refused:
        run.faults.add(write.site.node)
    if write.tracked and run.met_submodule and any(d.storage in run.doubts for d in targets):
        run.ask_for_constructors()
    if write is not passed:
        write.steps.append(step)
        write.copyable &= all(isinstance(value, Data) or value == NONE for value in values)
        write.may_be_none |= NONE in values
        if not _keeps_dtype(targets, step):
            write.mixed.add(step.node)
        rebind(run, write)
    result = transform(values, lambda data: data._replace(sees=data.sees | {write}))
    write.brings_gradient |= run.memory.absorb(targets, data_in(step.operands))
    if step.operation in operations.SAVES_RESULT | operations.ACTIVATIONS:
        run.memory.save(data_in(result), surely=True)
    return result


def open_argument(run: Run, frame: Frame, node: ast.expr, values: Values) -> Write:
    """The write that a callee may turn out to make to an argument."""
    is_name = isinstance(node, ast.Name)
    copyable = all(isinstance(value, Data) for value in values)
    variable = _variable(run, frame, node) if is_name and copyable else None
    copyable = copyable and not isinstance(node, ast.Starred)
    return Write(frame.site(node), frame.began, variable, copyable)


def rebind(run: Run, write: Write) -> None:
    """Mark the written variable as one that would be given the out-of-place result."""
    if write.variable is None:
        return

    def mark(data: Data) -> Data:
        owner = data.owner if write.shape_only else write
        return data._replace(sees=data.sees | {write}, rereads=data.rereads | {write}, owner=owner)

    variables = run.state.variables
    variables[write.variable] = transform(variables.get(write.variable, ()), mark)


def _passed(run: Run, targets: list[Data]) -> Write | None:
    """The outermost argument through which a piece, or its base, came to be written here."""
    for write in run.open_arguments:
        for target in targets:
            cuts = target.cuts or run.memory.cuts.get(target.storage, ())
            matters = write.site.node in run.context.watched or any(
                cut.time < write.time for cut in cuts
            )
            if matters and write in target.sees:
                return write
    return None


def _own(run: Run, frame: Frame, step: Step) -> Write:
    """The write for a step made here. A chain such as ``a.sub_(m).div_(s)`` is one write."""
    for write in run.writes[-1:] if isinstance(step.target, ast.Call) else ():
        if write.steps and write.steps[-1].node is step.target:
            return write
    place = _place(run, frame, step.target)
    copyable = step.target is not step.node
    write = Write(frame.site(place), frame.began, _variable(run, frame, place), copyable)
    if isinstance(step.node, ast.AugAssign) and isinstance(place, ast.Subscript):
        held = run.local(frame, place.value.id) if isinstance(place.value, ast.Name) else None
        is_tuple = any(isinstance(value, Items) and value.type is tuple for value in held or ())
        write.into_tuple = is_tuple and place is step.target
    return write


def _place(run: Run, frame: Frame, target: ast.expr) -> ast.expr:
    """``a`` for ``a[0].t()``, ``parts[0]`` for ``parts[0][1]``, else the target itself."""
    node, outer = target, None
    while not isinstance(node, ast.Name):
        if isinstance(node, ast.Subscript):
            node, outer = node.value, node
        elif isinstance(node, ast.Attribute) and node.attr in operations.VIEW_ATTRIBUTES:
            node, outer = node.value, None
        elif (
            isinstance(node, ast.Call)
            and isinstance(node.func, ast.Attribute)
            and node.func.attr in operations.VIEWS
        ):
            node, outer = node.func.value, None
        else:
            return target
    values = run.read(frame, node.id)
    if any(isinstance(value, Items) for value in values):
        return outer or target
    return node if any(isinstance(value, Data) for value in values) else target


def _variable(run: Run, frame: Frame, place: ast.expr) -> Variable | None:
    """The local variable that assigning to ``place`` would change, and nothing but it."""
    name = place.value if isinstance(place, ast.Subscript) else place
    if not isinstance(name, ast.Name) or not isinstance(frame.node, ast.stmt | ast.Module):
        return None
    values = run.state.variables.get((frame, name.id))
    if values is None or name.id in frame.foreign:
        return None
    if isinstance(place, ast.Subscript) and not (
        isinstance(place.slice, ast.Name | ast.Constant) and all(map(_is_list_of_pieces, values))
    ):
        return None
    return frame, name.id


def _is_list_of_pieces(value: object) -> bool:
    """Whether it is a list in which no two elements share memory."""
    return isinstance(value, Items) and value.type is list and value.ordered and not value.head


def _record(run: Run, write: Write, targets: list[Data], step: Step) -> None:
    if not write.targets:
        run.writes.append(write)
    write.targets += targets
    write.ended = now()
    write.tracked |= run.state.grad_on
    write.shape_only &= step.operation in operations.SHAPE_WRITES
    for target in targets:
        storage = target.storage
        write.seen |= storage.shared or run.memory.is_kept(target, ignore=write)
        run.state.written[storage] = run.state.written.get(storage, frozenset()) | {write}
        for earlier in target.fragile:
            earlier.dependents.append(write)
        for saved in run.state.saved.get(storage, ()):
            if saved.time in target.spared:
                continue
            write.saves.append(saved.time)
            if saved.data.overlaps(target):
                write.own_saves.append(saved.time)
            if saved.surely and all(cut.origin is not Origin.FUNCTION for cut in saved.data.cuts):
                write.spoiled.update(dict.fromkeys(run.memory.spoiled(write, saved.data)))


def _refusals(run: Run, frame: Frame, target: Data, step: Step) -> list[Cut]:
    """The cuts that make autograd raise at this step."""
    if not (target.cuts and run.state.grad_on):
        return []
    own = run.memory.grad(target)
    incoming = max(map(run.memory.grad, data_in(step.operands)), default=Grad.NO)
    if own is Grad.NO and incoming is not Grad.YES:
        return []
    is_torch = (
        isinstance(step.node, ast.Call)
        or any(data.kind is Kind.TENSOR for data in (target, *data_in(step.operands)))
        or hints.kind_by_use(frame, step.target) is Kind.TENSOR
    )
    return [
        cut
        for cut in target.cuts
        if (cut.proof is Proof.SHOWN or is_torch)
        and (cut.origin is not Origin.NO_GRAD or is_torch or own is Grad.YES)
    ]


def _keeps_dtype(targets: list[Data], step: Step) -> bool:
    """Whether every operand is a Python number or another part of the same tensor."""
    tags = {(target.storage, target.route, target.dtype) for target in targets}
    return all(
        {(operand.storage, operand.route, operand.dtype)} == tags
        if isinstance(operand, Data)
        else operand == NONE or is_number((operand,))
        for operand in step.operands
    )
