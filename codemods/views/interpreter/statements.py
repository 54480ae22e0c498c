"""Execute statements, on the shared walk over branches, loops and handlers."""

from __future__ import annotations

import ast

from codemods.program.control_flow import Jump, Walk
from codemods.program.scopes import Try, bound_name
from codemods.program.syntax import Loop, last_name
from codemods.torch_api import inplace
from codemods.views import hints
from codemods.views.data import Data, Step, now
from codemods.views.interpreter import conditions, loops
from codemods.views.interpreter.run import Run
from codemods.views.interpreter.targets import assign
from codemods.views.operations import containers, tensors, writes
from codemods.views.state import RESULT, State, join
from codemods.views.values import Closure, Frame, Items, Values, union, unknown


class Statements(Walk[State]):
    """The statements of one frame. Expressions work on ``run.state``, which is always a copy."""

    def __init__(self, run: Run, frame: Frame) -> None:
        super().__init__()
        self.run, self.frame = run, frame
        self._grad_outside: dict[ast.stmt, bool] = {}
        self._may_be_caught = False

    def join(self, left: State, right: State) -> State:
        return join(left, right)

    def jump(self, kind: Jump, state: State | None) -> None:
        if kind is not ast.Raise or self._may_be_caught:
            super().jump(kind, state)

    def statement(self, statement: ast.stmt, before: State) -> State | None:
        self._may_be_caught = any(
            isinstance(outer, Try) or (isinstance(outer, ast.With) and self.may_swallow(outer))
            for outer in self.run.program.ancestors(statement)
        )
        return super().statement(statement, before)

    def evaluate(self, statement: ast.stmt, state: State) -> State:
        run = self.run
        if run.program.module(statement) is run.context.module:
            run.statement = statement
        self.frame.began, run.state = now(), state.copy()
        run.steps += len(state.variables) // 16  # What a branch costs grows with the variables.
        if isinstance(statement, ast.With | ast.AsyncWith):
            self._enter_with(statement)
        else:
            _execute(run, self.frame, statement)
        return run.state

    def branch(self, test: ast.expr, state: State) -> tuple[State | None, State | None]:
        self.run.state = state.copy()
        return conditions.branch(self.run, self.frame, test)

    def iterations(self, loop: Loop, entry: State) -> State:
        self.run.state = entry.copy()
        return loops.repeat(self.run, self.frame, loop, self.iteration)

    def _enter_with(self, statement: ast.With | ast.AsyncWith) -> None:
        run, frame, outside = self.run, self.frame, self.run.state.grad_on
        for item in statement.items:
            if (mode := conditions.grad_mode_of(run, frame, item.context_expr)) is None:
                run.evaluate(frame, item.context_expr)
            else:
                self._grad_outside[statement], run.state.grad_on = outside, mode
            if item.optional_vars:
                assign(run, frame, item.optional_vars, unknown(), item.optional_vars)

    def after_with(self, statement: ast.With | ast.AsyncWith, state: State) -> State:
        after = state.copy()
        after.grad_on = self._grad_outside.get(statement, state.grad_on)
        return after


def _execute(run: Run, frame: Frame, node: ast.stmt) -> None:
    match node:
        case ast.Assign(targets, value):
            values = _assigned(run, frame, targets, value)
            for target in targets:
                assign(run, frame, target, values, value)
        case ast.AnnAssign(target, _, ast.expr() as value):
            assign(run, frame, target, _assigned(run, frame, [target], value), value)
        case ast.AugAssign():
            _augment(run, frame, node)
        case ast.Expr(value):
            run.evaluate(frame, value)
        case ast.Return():
            values = run.evaluate(frame, node.value) if node.value else ()
            run.state.variables[frame, RESULT] = values
            if len(run.stack) == 1:  # The caller is unknown.
                run.use(values)
        case ast.Raise(first, second) | ast.Assert(first, second):
            for part in filter(None, (first, second)):
                run.use(run.evaluate(frame, part), tracked=False)
        case ast.Match(subject, cases):
            run.keep(run.evaluate(frame, subject))
            for case in cases:
                for name in filter(None, map(bound_name, ast.walk(case.pattern))):
                    run.state.variables[frame, name] = union(
                        run.local(frame, name) or (), unknown()
                    )
                run.use(run.evaluate(frame, case.guard) if case.guard else (), tracked=False)
        case ast.Global(names) | ast.Nonlocal(names):
            frame.foreign.update(names)
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            frame.captured = True
            run.state.variables[frame, node.name] = (Closure(node, frame),)


def _assigned(run: Run, frame: Frame, targets: list[ast.expr], value: ast.expr) -> Values:
    is_map = isinstance(value, ast.Call) and last_name(value.func) == "map"
    if (is_map or isinstance(value, ast.GeneratorExp)) and isinstance(targets[0], ast.Name):
        run.keep(run.mentioned(frame, value))  # It reads them only when consumed.
    return run.evaluate(frame, value)


def _augment(run: Run, frame: Frame, node: ast.AugAssign) -> None:
    target, operation = node.target, inplace.OPERATORS[type(node.op)][0]
    owners: Values = ()
    if isinstance(target, ast.Subscript) and not hints.is_text(target.slice):
        owners = run.evaluate(frame, target.value)
        run.use(run.evaluate(frame, target.slice), tracked=False)
        held = tuple(owner for owner in owners if isinstance(owner, Items))
        old = union(containers.index(held, target.slice), (o for o in owners if o not in held))
    else:
        old = run.evaluate(frame, target)
    operands = run.evaluate(frame, node.value)
    # Whatever takes a string or a list in place is no tensor, and `@=` makes a new one.
    is_write = operation != "matmul" and not all(map(containers.is_sequence, operands))
    changed = tuple(value for value in old if is_write and isinstance(value, Data))
    others = tuple(value for value in old if value not in changed)
    if changed:
        writes.perform(run, frame, old, Step(node, target, operation), operands)
    for value in others:
        if isinstance(value, Items) and value.type is list:
            containers.extend(run, value, containers.elements(run, operands, node.value))
    others = tuple(v for v in others if not (isinstance(v, Items) and v.type is list))
    if others and not isinstance(target, ast.Subscript):
        current = run.evaluate(frame, target)
        kept = tuple(value for value in current if value not in others)
        result = tensors.arithmetic(run, operation, others, operands)
        assign(run, frame, target, union(kept, result), node.value)
