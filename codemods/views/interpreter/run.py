"""One abstract execution of a function, or of a file's top level, through what it calls."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from typing import NamedTuple

from codemods.program.module import Module
from codemods.program.program import Program
from codemods.program.scopes import Function
from codemods.views.data import Storage
from codemods.views.memory import Memory
from codemods.views.values import Frame, Instance, Values

#: Past this many steps a run enters no further callee, and at twice as many it gives up.
MAX_STEPS = 10_000
MAX_DEPTH = 6


class TooLongError(Exception):
    """The run met more code than it may follow."""


class Context:
    """What the runs for one file share."""

    def __init__(self, program: Program, module: Module) -> None:
        self.program, self.module = program, module
        #: The value of each assignment at the top of a file or in a class.
        self.constants: dict[ast.AST, Values] = {}
        #: For each class, the ``self`` of its methods where the caller is unknown.
        self.instances: dict[ast.ClassDef, Instance] = {}
        #: The functions and calls to enter even if they are handed no piece.
        self.followed: set[ast.AST] = set()
        self.watched: set[ast.expr] = set()


class SkippedCall(NamedTuple):
    """A call into the project that was not entered."""

    node: ast.Call
    callee: Function | ast.Lambda | ast.ClassDef
    result: Storage
    arguments: list[Storage]


class Run(Memory, ABC):
    """Statements, expressions and calls hold each other, and recurse through these methods."""

    def __init__(self, context: Context) -> None:
        super().__init__(context.program, context.watched)
        self.context = context
        self.stack: list[Frame] = []
        #: Whether a loop around is past its first turn, so that inner ones need only one.
        self.repeating = False
        self.skipped: list[SkippedCall] = []
        self.steps = 0

    @abstractmethod
    def evaluate(self, frame: Frame, node: ast.expr) -> Values: ...

    @abstractmethod
    def execute(self, frame: Frame, body: list[ast.stmt]) -> None: ...

    def aside(self) -> Run:
        """A run for code that was executed at another time, such as a constructor."""
        return type(self)(self.context)

    def may_enter(self, node: ast.AST) -> bool:
        recursive = any(frame.node is node for frame in self.stack)
        return not recursive and len(self.stack) <= MAX_DEPTH and self.steps < MAX_STEPS
