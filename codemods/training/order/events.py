"""The operations of a training step, and the order in which they can run."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from codemods.program import binding
from codemods.program.calls import Calls
from codemods.program.conditions import Conditions
from codemods.program.control_flow import Jump, Walk
from codemods.program.program import Program, Routine
from codemods.program.scopes import Function
from codemods.program.syntax import (
    argument,
    arguments,
    expressions,
    is_constant,
    last_name,
    parts,
    receiver,
)
from codemods.torch_api import libraries
from codemods.training.order import gradients
from codemods.training.order.scalers import Scalers

_MAX_DEPTH = 6
_MAX_CALLS = 400


class Kind(Enum):
    START = auto()
    SCALED_BACKWARD = auto()
    PLAIN_BACKWARD = auto()
    UNSCALE = auto()
    CLIP = auto()
    READ = auto()
    SCALER_STEP = auto()
    PLAIN_STEP = auto()
    #: A step of something that may be an optimizer.
    OTHER_STEP = auto()
    UPDATE = auto()
    ZERO = auto()
    #: Code that we cannot read may do any of the above.
    UNKNOWN = auto()


_SCALER_METHODS = {"unscale_": Kind.UNSCALE, "step": Kind.SCALER_STEP, "update": Kind.UPDATE}


class Reference(NamedTuple):
    """An object. ``key`` is the same in every function, and ``text`` is for messages."""

    key: str
    text: str
    #: The expression where it is used, and the outermost variable that leads to it.
    node: ast.expr
    root: ast.expr


class Event(NamedTuple):
    kind: Kind
    #: The calls that lead to it, and then its own expression.
    path: tuple[ast.expr, ...]
    scaler: Reference | None = None
    optimizer: Reference | None = None


START = Event(Kind.START, ())
#: The events that may have been the last to run.
_Latest: TypeAlias = frozenset[Event]


def _operations(program: Program, statement: ast.stmt) -> list[ast.Call | ast.Attribute]:
    """The calls that a statement makes itself, and the gradients that it reads."""
    nodes = () if isinstance(statement, Function | ast.ClassDef) else expressions(statement)
    return [
        node
        for node in nodes
        if isinstance(node, ast.Call) or (isinstance(node, ast.Attribute) and node.attr == "grad")
        if not any(isinstance(outer, ast.Lambda) for outer in program.ancestors(node))
    ]


class EventWalk(Walk[_Latest]):
    """Walks a routine, and those that it calls, as they run with the scaler on."""

    loops_run = True

    def __init__(self, program: Program, routine: Routine) -> None:
        super().__init__()
        self.program, self.calls = program, program.cached(Calls)
        self.scalers, self.conditions = program.cached(Scalers), program.cached(Conditions)
        #: For each event, in the order in which they first run, those that may come just before.
        self.previous: dict[Event, set[Event]] = defaultdict(set)
        self.entered: set[Routine] = set()
        self._module = program.module(routine)
        self._names = set(self.scalers.spellings(self._module))
        self._stack: list[tuple[ast.Call, Function]] = []
        self._paths: set[tuple[ast.expr, ...]] = set()
        self._idle: set[tuple[ast.Call, Function]] = set()
        self._count = 0
        self.body(routine.body, frozenset({START}))

    def join(self, left: _Latest, right: _Latest) -> _Latest:
        return left | right

    def jump(self, kind: Jump, state: _Latest | None) -> None:
        """No path is taken to lead through an exception, since it may never be raised."""
        if kind is not ast.Raise:
            super().jump(kind, state)

    def assume(self, test: ast.expr, holds: bool, state: _Latest) -> _Latest | None:
        answers = {
            node: answer for node in parts(test) if (answer := self._truth(node)) is not None
        }
        return None if self.conditions.truth(test, {}, answers) == (not holds) else state

    def _truth(self, node: ast.expr) -> bool | None:
        match node:
            case ast.Compare(left, [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
                return isinstance(op, ast.IsNot) if self._is_scaler(left) else None
            case ast.Call(ast.Attribute(owner, "is_enabled")) if self._is_scaler(owner):
                return True
            case ast.Name() if is_constant(value := self._passed(node, self._stack), True, False):
                return is_constant(value, True)
        return self._is_scaler(node) or None

    def evaluate(self, statement: ast.stmt, state: _Latest) -> _Latest:
        for node in self.program.cached(_operations, statement):
            if event := self._event(node):
                state = self._record(event, state)
            elif isinstance(node, ast.Call):
                state = self._call(node, state)
        return state

    def _record(self, event: Event, state: _Latest) -> _Latest:
        self.previous[event] |= state
        self._count += 1
        return frozenset({event})

    def _call(self, call: ast.Call, state: _Latest) -> _Latest:
        is_lent = any(map(self._is_scaler, arguments(call)))
        targets = [f for f in self.calls.targets(call) if f.name not in ("forward", "__init__")]
        self._paths.add(self._path(call) if targets else ())
        is_far = len(self._stack) >= _MAX_DEPTH or len(self._paths) > _MAX_CALLS
        if (
            not targets
            or is_far
            or any(f is entered for f in targets for _, entered in self._stack)
        ):
            is_kept = libraries.only_keeps(self.program.qualified(call.func))
            is_unknown = is_lent and not is_kept
            if is_unknown or "unscale" in last_name(call):
                return self._record(Event(Kind.UNKNOWN, self._path(call)), state)
            return state
        count = self._count
        ends = [self._enter(call, function, state) for function in targets]
        after = self.merge(*ends) or state
        if self._count > count and len(targets) > 1 and self.calls.is_guess(call):
            return self._record(Event(Kind.UNKNOWN, self._path(call)), after)
        return after

    def _enter(self, call: ast.Call, function: Function, state: _Latest) -> _Latest | None:
        if (call, function) in self._idle:
            return state
        bound = self.calls.bind(call, function)
        self._names |= {parameter.arg for parameter in bound if self._is_scaler(bound[parameter])}
        self._names |= self.scalers.spellings(self.program.module(function))
        count = self._count
        self._stack.append((call, function))
        after = self.body(function.body, state)
        self._stack.pop()
        if self._count == count:
            self._idle.add((call, function))
            return state
        self.entered.add(function)
        return after

    # One expression

    def _is_scaler(self, node: ast.expr) -> bool:
        is_named = isinstance(node, ast.Name | ast.Attribute) and last_name(node) in self._names
        if not is_named:
            return False
        passed = self._passed(node, self._stack)
        return self.scalers.is_scaler(node) or bool(passed and self.scalers.is_scaler(passed))

    def _path(self, node: ast.expr) -> tuple[ast.expr, ...]:
        return (*(call for call, _ in self._stack), node)

    def _event(self, node: ast.Call | ast.Attribute) -> Event | None:
        path = self._path(node)
        if isinstance(node, ast.Attribute):
            return Event(Kind.READ, path) if gradients.is_measured(self.calls, node) else None
        owner, name = receiver(node), last_name(node)
        if owner and name in _SCALER_METHODS and self._is_scaler(owner):
            optimizer = None if name == "update" else argument(node, "optimizer", 0)
            given = self._reference(optimizer) if optimizer else None
            return Event(_SCALER_METHODS[name], path, self._reference(owner), given)
        if owner and name == "zero_grad":
            return Event(Kind.ZERO, path, None, self._reference(owner))
        if owner and name == "step" and not arguments(node):
            if self.scalers.is_optimizer(owner):
                return Event(Kind.PLAIN_STEP, path, None, self._reference(owner))
            if "opt" in last_name(owner).lower() and not self.calls.targets(node):
                return Event(Kind.OTHER_STEP, path)
        if owner and name == "backward" and not self.calls.targets(node):
            return self._backward(node, owner)
        return Event(Kind.CLIP, path) if gradients.is_clip(self.calls, node) else None

    def _backward(self, call: ast.Call, owner: ast.expr) -> Event | None:
        is_function = self.program.qualified(call.func) == "torch.autograd.backward"
        loss = (argument(call, "tensors", 0) or owner) if is_function else owner
        if argument(call, "inputs"):
            return None  # The gradients of chosen inputs are not the optimizer's.
        for part in self._makers(loss):
            scaler = receiver(part) if isinstance(part, ast.Call) else None
            if scaler and last_name(part) == "scale" and self._is_scaler(scaler):
                return Event(Kind.SCALED_BACKWARD, self._path(call), self._reference(scaler))
        # `engine.backward(loss)` and apex's `scale_loss` do their own scaling.
        is_engine = bool(call.args) and not is_function
        is_scaled = any("scale" in last_name(part) for part in self._makers(loss))
        kind = Kind.UNKNOWN if is_engine or is_scaled else Kind.PLAIN_BACKWARD
        return Event(kind, self._path(call))

    def _makers(self, loss: ast.expr) -> Iterator[ast.expr]:
        """The expressions in a loss, and in the values that its variables are given."""
        yield from parts(loss)
        for part in () if isinstance(loss, ast.Call) else parts(loss):
            for source in self.calls.sources(part):
                yield from parts(source)
                if isinstance(item := self.program.parent(source), ast.withitem):
                    yield from parts(item)

    def _passed(self, node: ast.expr, stack: list[tuple[ast.Call, Function]]) -> ast.expr | None:
        """What the innermost call passed for a parameter that is never assigned to."""
        bindings = self.program.definitions(node) if stack and isinstance(node, ast.Name) else []
        match bindings:
            case [ast.arg() as parameter] if self.program.routine(parameter) is stack[-1][1]:
                if self.program.instance_of(parameter):
                    owner = receiver(stack[-1][0])
                    return None if isinstance(owner, ast.Call) else owner
                return binding.passed(self.program, parameter, stack[-1][0])
        return None

    def _reference(self, node: ast.expr) -> Reference:
        root, stack, suffix = node, self._stack, ""
        while True:
            if isinstance(root, ast.Attribute):
                suffix, root = f".{root.attr}{suffix}", root.value
            elif isinstance(passed := self._passed(root, stack), ast.Name | ast.Attribute):
                root, stack = passed, stack[:-1]
            else:
                is_here = self.program.module(node) is self._module
                text = ast.unparse(node) if is_here else ast.unparse(root) + suffix
                return Reference(self.conditions.key(root) + suffix, text, node, root)
