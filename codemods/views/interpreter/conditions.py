"""What a test says about the code under it."""

from __future__ import annotations

import ast
from functools import reduce

from codemods.program.syntax import items, last_name
from codemods.views import grad_mode
from codemods.views.data import Data, Kind
from codemods.views.interpreter.run import Run
from codemods.views.state import State, join
from codemods.views.values import NONE, Frame, Items, Plain, Value, is_false

_SEQUENCES = {"list", "tuple", "dict", "str", "Sequence", "Mapping", "List", "Tuple", "ndarray"}


def branch(run: Run, frame: Frame, test: ast.expr) -> tuple[State | None, State | None]:
    """Evaluate a test. Gives the states where it holds and where it does not, if it can."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return branch(run, frame, test.operand)[::-1]
    if isinstance(test, ast.BoolOp) and not _asks_for_gradients(test):
        return _short_circuit(run, frame, test)
    values = run.evaluate(frame, test)
    run.use((value for value in values if not isinstance(value, Items)), tracked=False)
    taken, skipped = run.state, run.state.copy()
    # Other code may change an attribute or a global, so only a local's value rules out an arm.
    is_local = isinstance(test, ast.Name) and (frame, test.id) in taken.variables
    if is_local or isinstance(test, ast.Constant):
        truths = {value.truth if isinstance(value, Plain) else None for value in values}
        return None if truths == {False} else taken, None if truths == {True} else skipped
    skipped.grad_on &= not _asks_for_gradients(test)
    return _narrowed(frame, test, True, taken), _narrowed(frame, test, False, skipped)


def _short_circuit(run: Run, frame: Frame, test: ast.BoolOp) -> tuple[State | None, State | None]:
    order, early = (1 if isinstance(test.op, ast.And) else -1), []
    for operand in test.values:
        going_on, out = branch(run, frame, operand)[::order]
        early += [out] if out else []
        if going_on is None:
            break
        run.state = going_on
    out = reduce(join, early) if early else None
    return (going_on, out) if order > 0 else (out, going_on)


def grad_mode_of(run: Run, frame: Frame, node: ast.expr) -> bool | None:
    return grad_mode.of_context(run.program, node, lambda flag: is_false(run.evaluate(frame, flag)))


def _asks_for_gradients(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp):
        return (all if isinstance(test.op, ast.And) else any)(map(_asks_for_gradients, test.values))
    asked = test.func if isinstance(test, ast.Call) else test
    return isinstance(asked, ast.Attribute) and asked.attr in ("requires_grad", "is_grad_enabled")


def _narrowed(frame: Frame, test: ast.expr, holds: bool, state: State) -> State | None:
    """Drop, from a variable whose type is tested, the values that cannot take an arm."""
    match test:
        case ast.Compare(ast.Name(name), [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
            wanted, holds = {"None"}, holds == isinstance(op, ast.Is)
        case ast.Call(ast.Name("isinstance"), [ast.Name(name), types]):
            wanted = set(map(last_name, items(types)))
        case ast.Call(ast.Attribute(_, "is_tensor"), [ast.Name(name)]):
            wanted = {"Tensor"}
        case _:
            return state
    if not (values := state.variables.get((frame, name))):
        return state
    state.variables[frame, name] = tuple(v for v in values if _is_a(v, wanted) in (holds, None))
    return state if state.variables[frame, name] else None


def _is_a(value: Value, types: set[str]) -> bool | None:
    if value == NONE:
        return "None" in types
    if isinstance(value, Data) and value.kind is Kind.TENSOR:
        if "Tensor" in types:
            return None  # An annotation or a use may have misled us, so keep both arms.
        return False if types <= _SEQUENCES else None
    return False if isinstance(value, Items) and types <= {"Tensor", "None"} else None
