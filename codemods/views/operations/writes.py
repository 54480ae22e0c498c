"""Record each in-place write, whether autograd refuses it, and who could see its effect.

A write is followed as if it had been made out of place: the variable written, and whatever is
derived from it afterwards, is marked as seeing it. Any other read of the same memory shows that
the write has to stay in place.
"""

from __future__ import annotations

import ast

from codemods.torch_api import aliasing, inplace, saved
from codemods.views import hints
from codemods.views.data import Cut, Data, Evidence, Grad, Kind, Leaf, Origin, Step, Write, now
from codemods.views.memory import Memory
from codemods.views.values import NONE, Frame, Items, Values, data_in, is_number, transform


def perform(
    memory: Memory, frame: Frame, values: Values, step: Step, operands: Values = ()
) -> Values:
    """Carry out an in-place operation on ``values``, and give its result."""
    targets = [value for value in values if isinstance(value, Data)]
    memory.use(operands)
    if not targets:
        return values
    memory.save_operands(step.operation, targets, data_in(operands), in_place=True)
    passed = _passed(memory, targets)
    write = passed or _own(memory, frame, step)
    for target in targets:
        memory.observe(target, ignore=write)
    _record(memory, write, targets, step)
    write.refused += [cut for data in targets for cut in _refusals(memory, data, step, operands)]
    write.to_leaf |= memory.state.grad_on and any(_is_leaf_view(data, step) for data in targets)
    if write is not passed:
        write.steps.append(step)
        write.copyable &= all(isinstance(value, Data) or value == NONE for value in values)
        write.may_be_none |= NONE in values
        if not _keeps_dtype(targets, operands):
            write.mixed.add(step.node)
        rebind(memory, frame, write)
    result = transform(values, lambda data: data._replace(sees=data.sees | {write}))
    write.brings_gradient |= memory.absorb(targets, data_in(operands))
    if step.operation in saved.SAVES_RESULT | saved.ACTIVATIONS:
        memory.save(data_in(result), surely=True)
    return result


def open_argument(memory: Memory, frame: Frame, node: ast.expr, values: Values) -> Write:
    """The write that a callee may turn out to make to an argument."""
    is_name = isinstance(node, ast.Name)
    copyable = all(isinstance(value, Data) for value in values)
    variable = _variable(memory, frame, node) if is_name and copyable else None
    copyable = copyable and not isinstance(node, ast.Starred)
    return Write(node, frame.began, variable, copyable)


def rebind(memory: Memory, frame: Frame, write: Write) -> None:
    """Mark the written variable as one that would be given the out-of-place result."""
    if write.variable is None:
        return

    def mark(data: Data) -> Data:
        owner = data.owner if write.shape_only else write
        return data._replace(sees=data.sees | {write}, rereads=data.rereads | {write}, owner=owner)

    variables, variable = memory.state.variables, (frame, write.variable)
    variables[variable] = transform(variables.get(variable, ()), mark)


def _passed(memory: Memory, targets: list[Data]) -> Write | None:
    """The outermost argument through which a piece, or its base, came to be written here."""
    for write in memory.open_arguments:
        for target in targets:
            cuts = target.cuts or memory.cuts_of.get(target.storage, ())
            matters = write.node in memory.watched or any(cut.time < write.time for cut in cuts)
            if matters and write in target.sees:
                return write
    return None


def _own(memory: Memory, frame: Frame, step: Step) -> Write:
    """The write for a step made here. A chain such as ``a.sub_(m).div_(s)`` is one write."""
    for write in memory.writes[-1:] if isinstance(step.target, ast.Call) else ():
        if write.steps and write.steps[-1].node is step.target:
            return write
    place = _place(memory, frame, step.target)
    copyable = step.target is not step.node
    write = Write(place, frame.began, _variable(memory, frame, place), copyable)
    if isinstance(step.node, ast.AugAssign) and isinstance(place, ast.Subscript):
        held = memory.local(frame, place.value.id) if isinstance(place.value, ast.Name) else None
        is_tuple = any(isinstance(value, Items) and value.type is tuple for value in held or ())
        write.into_tuple = is_tuple and place is step.target
    return write


def _place(memory: Memory, frame: Frame, target: ast.expr) -> ast.expr:
    """``a`` for ``a[0].t()``, ``parts[0]`` for ``parts[0][1]``, else the target itself."""
    node, outer = target, None
    while not isinstance(node, ast.Name):
        if isinstance(node, ast.Subscript):
            node, outer = node.value, node
        elif isinstance(node, ast.Attribute) and node.attr in aliasing.VIEW_ATTRIBUTES:
            node, outer = node.value, None
        elif (
            isinstance(node, ast.Call)
            and isinstance(node.func, ast.Attribute)
            and node.func.attr in aliasing.VIEWS
        ):
            node, outer = node.func.value, None
        else:
            return target
    values = memory.local(frame, node.id) or ()
    if any(isinstance(value, Items) for value in values):
        return outer or target
    return node if any(isinstance(value, Data) for value in values) else target


def _variable(memory: Memory, frame: Frame, place: ast.expr) -> str | None:
    """The local variable that assigning to ``place`` would change, and nothing but it."""
    name = place.value if isinstance(place, ast.Subscript) else place
    if not isinstance(name, ast.Name) or not isinstance(frame.node, ast.stmt | ast.Module):
        return None
    values = memory.state.variables.get((frame, name.id))
    if values is None or name.id in frame.foreign:
        return None
    if isinstance(place, ast.Subscript) and not (
        isinstance(place.slice, ast.Name | ast.Constant) and all(map(_is_list_of_pieces, values))
    ):
        return None
    return name.id


def _is_list_of_pieces(value: object) -> bool:
    """Whether it is a list in which no two elements share memory."""
    return isinstance(value, Items) and value.type is list and value.ordered and not value.head


def _record(memory: Memory, write: Write, targets: list[Data], step: Step) -> None:
    if not write.targets:
        memory.writes.append(write)
    write.targets += targets
    write.ended = now()
    write.tracked |= memory.state.grad_on
    write.shape_only &= step.operation in inplace.SHAPE_WRITES
    for target in targets:
        storage = target.storage
        write.seen |= storage.shared or memory.is_kept(target, ignore=write)
        memory.state.written[storage] = memory.state.written.get(storage, frozenset()) | {write}
        for earlier in target.maybe_copied:
            earlier.dependents.append(write)
        for save in memory.state.saved.get(storage, ()):
            if save.time in target.unaffected:
                continue
            write.saves.append(save.time)
            if save.data.overlaps(target):
                write.own_saves.append(save.time)
            if save.surely and all(cut.origin is not Origin.FUNCTION for cut in save.data.cuts):
                write.invalidated.update(dict.fromkeys(memory.invalidated(write, save.data)))


def _refusals(memory: Memory, target: Data, step: Step, operands: Values) -> list[Cut]:
    """The cuts that make autograd raise at this step."""
    if not (target.cuts and memory.state.grad_on):
        return []
    own = memory.grad(target)
    incoming = max(map(memory.grad, data_in(operands)), default=Grad.NO)
    if own is Grad.NO and incoming is not Grad.YES:
        return []
    is_torch = (
        isinstance(step.node, ast.Call)
        or any(data.kind is Kind.TENSOR for data in (target, *data_in(operands)))
        or hints.kind_by_use(memory.program, step.target) is Kind.TENSOR
    )
    return [
        cut
        for cut in target.cuts
        if (cut.evidence is Evidence.SHOWN or is_torch)
        and (cut.origin is not Origin.NO_GRAD or is_torch or own is Grad.YES)
    ]


def _is_leaf_view(target: Data, step: Step) -> bool:
    is_item = isinstance(step.node, ast.Subscript) or isinstance(step.target, ast.Subscript)
    return target.leaf is Leaf.YES and not target.cuts and (target.is_view or is_item)


def _keeps_dtype(targets: list[Data], operands: Values) -> bool:
    """Whether every operand is a Python number or another part of the same tensor."""
    tags = {(target.storage, target.access_path, target.dtype) for target in targets}
    return all(
        {(operand.storage, operand.access_path, operand.dtype)} == tags
        if isinstance(operand, Data)
        else operand == NONE or is_number((operand,))
        for operand in operands
    )
