"""What a test, a ``with`` item or a decorator says about the code under it."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING

from codemods.views.hints import last_name
from codemods.views.state import Frame, State, join
from codemods.views.values import NONE, Data, Items, Kind, Plain, Value, is_false

if TYPE_CHECKING:
    from codemods.views.run import Run

_SEQUENCES = {"list", "tuple", "dict", "str", "Sequence", "Mapping", "List", "Tuple", "ndarray"}


def branch(run: Run, frame: Frame, test: ast.expr) -> tuple[State, State]:
    """Evaluate a test. Gives the states where it holds and where it does not."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return branch(run, frame, test.operand)[::-1]
    if isinstance(test, ast.BoolOp) and not _asks_for_gradients(test):
        return _short_circuit(run, frame, test)
    values = run.evaluate(frame, test)
    run.memory.use((value for value in values if not isinstance(value, Items)), tracked=False)
    taken, skipped = run.state, run.state.copy()
    # Other code may change an attribute or a global, so only a local's value rules out an arm.
    if isinstance(test, ast.Constant) or (frame, last_name(test)) in taken.variables:
        truths = {value.truth if isinstance(value, Plain) else None for value in values}
        if not isinstance(test, ast.Attribute):
            taken.alive, skipped.alive = truths != {False}, truths != {True}
    if _asks_for_gradients(test):
        skipped.grad_on = False
    _narrow(frame, test, taken, skipped)
    return taken, skipped


def _short_circuit(run: Run, frame: Frame, test: ast.BoolOp) -> tuple[State, State]:
    order, early = (1 if isinstance(test.op, ast.And) else -1), []
    for operand in test.values:
        run.state, out = branch(run, frame, operand)[::order]
        early.append(out)
        if not run.state.alive:
            break
    out = join(early[0], early[1:])
    return (run.state, out) if order > 0 else (out, run.state)


def grad_mode(run: Run, frame: Frame, node: ast.expr) -> bool | None:
    """Whether a context manager or a decorator turns gradients on or off; None for neither."""
    call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
    name = last_name(call.func)
    if isinstance(call.func, ast.Name):
        imported = [getattr(value, "name", "") for value in run.read(frame, name)]
        name = next((n.rpartition(".")[2] for n in imported if n.startswith("torch.")), name)
    if name in ("no_grad", "once_differentiable", "enable_grad"):
        return name == "enable_grad"
    if name == "custom_op" or (name == "impl" and "library" in ast.unparse(call.func)):
        return False  # The kernel of an operator runs below autograd.
    if name not in ("inference_mode", "set_grad_enabled"):
        return None
    flags = [*call.args, *(keyword.value for keyword in call.keywords)]
    off = bool(flags) and is_false(run.evaluate(frame, flags[0]))
    return not off if name == "set_grad_enabled" else off


def is_text(node: ast.expr) -> bool:
    return isinstance(node, ast.JoinedStr) or (
        isinstance(node, ast.Constant) and isinstance(node.value, str | bytes)
    )


def _asks_for_gradients(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp):
        return (all if isinstance(test.op, ast.And) else any)(map(_asks_for_gradients, test.values))
    asked = test.func if isinstance(test, ast.Call) else test
    return isinstance(asked, ast.Attribute) and asked.attr in ("requires_grad", "is_grad_enabled")


def _narrow(frame: Frame, test: ast.expr, taken: State, skipped: State) -> None:
    """Drop, from a variable whose type is tested, the values that cannot take an arm."""
    match test:
        case ast.Compare(ast.Name(name), [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
            wanted = {"None"}
            if isinstance(op, ast.IsNot):
                taken, skipped = skipped, taken
        case ast.Call(ast.Name("isinstance"), [ast.Name(name), types]):
            wanted = set(map(last_name, types.elts if isinstance(types, ast.Tuple) else [types]))
        case ast.Call(ast.Attribute(_, "is_tensor"), [ast.Name(name)]):
            wanted = {"Tensor"}
        case _:
            return
    if values := taken.variables.get((frame, name)):
        for state, excluded in ((taken, False), (skipped, True)):
            left = tuple(value for value in values if _is_a(value, wanted) is not excluded)
            state.variables[frame, name] = left
            state.alive = bool(left)


def _is_a(value: Value, types: set[str]) -> bool | None:
    if value == NONE:
        return "None" in types
    if isinstance(value, Data) and value.kind is Kind.TENSOR:
        if "Tensor" in types:
            return None  # An annotation or a use may have misled us, so keep both arms.
        return False if types <= _SEQUENCES else None
    return False if isinstance(value, Items) and types <= {"Tensor", "None"} else None
