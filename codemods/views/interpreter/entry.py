"""Start a run from a function, or from the top level of a file."""

from __future__ import annotations

import ast

from codemods.program.exports import is_read_elsewhere
from codemods.program.program import Routine
from codemods.program.scopes import Function
from codemods.views import grad_mode
from codemods.views.interpreter import expressions, functions, objects, statements
from codemods.views.interpreter.run import MAX_STEPS, Context, Run, TooLongError
from codemods.views.values import Closure, Frame, Instance, Values, data_in


class _Interpreter(Run):
    def evaluate(self, frame: Frame, node: ast.expr) -> Values:
        values = expressions.evaluate(self, frame, node)
        self.steps += len(values)
        if self.steps > 2 * MAX_STEPS:
            raise TooLongError
        return values

    def execute(self, frame: Frame, body: list[ast.stmt]) -> None:
        # A function that only raises is overridden somewhere, so its caller goes on.
        self.state = statements.Statements(self, frame).body(body, self.state) or self.state


def interpret(context: Context, routine: Routine) -> tuple[Run, Values]:
    """Execute a routine for a caller of which nothing is known. Also gives what it returns."""
    run = _Interpreter(context)
    try:
        if isinstance(routine, ast.Module):
            return run, _top_level(run, routine)
        return run, _function(run, routine)
    except (TooLongError, RecursionError):
        for write in run.writes:
            write.seen = True  # By the code that we did not get to.
        return run, ()


def _top_level(run: Run, tree: ast.Module) -> Values:
    frame = Frame(tree)
    run.stack.append(frame)
    run.execute(frame, tree.body)
    is_faulty = any(write.cuts for write in run.writes)
    for (owner, name), values in list(run.state.variables.items()) if is_faulty else ():
        if owner is frame and data_in(values) and is_read_elsewhere(run.program, tree, name):
            run.use(data_in(values), tracked=False)
    return ()


def _function(run: Run, function: Function) -> Values:
    program, callee = run.program, Closure(function)
    is_off = grad_mode.of_function(program, program.routine(function)) is False
    run.state.grad_on = not (is_off or grad_mode.is_off_for_file(program, program.module(function)))
    if isinstance(cls := program.parent(function), ast.ClassDef):
        instance = run.context.instances.setdefault(cls, Instance(cls))
        if function.name == "__init__":
            instance = Instance(cls)
            instance.attributes = {}
        (method,) = objects.bind((callee,), instance)
        callee = method if isinstance(method, Closure) else callee
    result = functions.enter(run, callee, None)
    run.use(result, tracked=False)
    return result
