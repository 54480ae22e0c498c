"""One abstract execution of a function, or of a file's top level, through what it calls."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import contextmanager

from codemods.program.module import Module
from codemods.views import calls, expressions, loops, statements
from codemods.views.memory import Memory
from codemods.views.state import Frame, State, Variable
from codemods.views.symbols import Symbols
from codemods.views.values import Class, Cut, Instance, Storage, Values, data_in
from codemods.views.writes import Write

#: Past this many steps a run enters no further callee, and at twice as many it gives up.
MAX_STEPS = 10_000
MAX_DEPTH = 6


class TooLongError(Exception):
    """The run met more code than it may follow."""


class CuriousError(Exception):
    """The run will be made again with constructors, so the rest of it is of no use."""


class Context:
    """What the runs for one file share."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.symbols = Symbols(module.project, self._evaluate)
        #: Whether a class assigns an attribute anywhere but in ``__init__``.
        self.reassigned: dict[tuple[Class, str], bool] = {}
        #: For each class, the ``self`` of its methods where the caller is unknown.
        self.instances: dict[Class, Instance] = {}
        #: The functions and calls to enter even if they are handed no piece.
        self.focus: set[ast.AST] = set()
        #: Arguments whose writes we want to hear of, whether they hold a piece or not.
        self.watched: set[ast.expr] = set()

    def _evaluate(self, module: Module, node: ast.expr) -> Values:
        return Run(self).evaluate(Frame(module, node), node)


class Run:
    """Enters a callee if it is handed a piece or a base, or is in the context's focus."""

    def __init__(self, context: Context, *, constructs: bool = True) -> None:
        self.context = context
        self.symbols = context.symbols
        #: Whether to run constructors to learn of attributes, which is often half the work.
        self.constructs = constructs
        #: Whether it has ended early, because a constructor might have told us what matters.
        self.curious = False
        #: Whether a tensor came from a callee that a constructor might have told us of.
        self.met_submodule = False
        self.state = State()
        self.memory = Memory(self)
        self.writes: list[Write] = []
        self.cuts: list[Cut] = []
        #: The expressions through which a write was refused.
        self.faults: set[ast.expr] = set()
        #: The arguments of the calls under way that hold a piece or its base, outermost first.
        self.open_arguments: list[Write] = []
        self.stack: list[Frame] = []
        self.loops: list[loops.Loop] = []
        #: Whether a loop around is past its first turn, so that inner ones need only one.
        self.repeating = False
        self.skipped: list[calls.Skipped] = []
        #: What was split or iterated over, where only a caller knows its type or gradient.
        self.doubts: set[Storage] = set()
        self.steps = 0
        self.line = 0

    def evaluate(self, frame: Frame, node: ast.expr) -> Values:
        if type(node) is ast.Name:  # Half of all expressions.
            values = self.state.variables.get((frame, node.id)) or self.read(frame, node.id)
        else:
            values = expressions.evaluate(self, frame, node)
        self.steps += len(values)
        if self.steps > 2 * MAX_STEPS:
            raise TooLongError
        return values

    def execute(self, frame: Frame, body: list[ast.stmt]) -> None:
        statements.execute(self, frame, body)

    def assign(self, frame: Frame, target: ast.expr, values: Values, source: ast.expr) -> None:
        statements.assign(self, frame, target, values, source)

    def invoke(self, call: calls.Call, callees: Values) -> Values:
        return calls.invoke(self, call, callees)

    def aside(self) -> Run:
        """A run for code that was executed at another time, such as a constructor."""
        return Run(self.context)

    def ask_for_constructors(self) -> None:
        """End the run of a method that does without them. Any other run goes on."""
        if not self.constructs and self.stack and self.stack[0].cls:
            self.curious = True
            raise CuriousError

    def may_enter(self, node: ast.AST) -> bool:
        recursive = any(frame.node is node for frame in self.stack)
        return not recursive and len(self.stack) <= MAX_DEPTH and self.steps < MAX_STEPS

    def variable(self, frame: Frame | None, name: str) -> Variable | None:
        while frame is not None and (frame, name) not in self.state.variables:
            frame = frame.parent
        return None if frame is None else (frame, name)

    def local(self, frame: Frame, name: str) -> Values | None:
        variable = self.variable(frame, name)
        return None if variable is None else self.state.variables[variable]

    def read(self, frame: Frame, name: str) -> Values:
        values = self.local(frame, name)
        if values is None:
            values = self.symbols.named(frame.module, name)
            if held := data_in(values):
                self.memory.keep(held)
        return values

    @contextmanager
    def grad_mode(self, on: bool | None) -> Iterator[None]:
        """Turn gradients on or off for a block, on every way out of it. None changes nothing."""
        if on is None:
            yield
            return
        before, self.state.grad_on = self.state.grad_on, on
        exits = [frame.exits for frame in self.stack[-1:]]
        exits += [states for loop in self.loops[-1:] for states in loop]
        counts = [len(states) for states in exits]
        yield
        self.state.grad_on = before
        for states, count in zip(exits, counts, strict=True):
            for state in states[count:]:
                state.grad_on = before
