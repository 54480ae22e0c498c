"""The state of one abstract execution, and what reading, keeping or saving a value does to it."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain

from codemods.program.program import Program
from codemods.torch_api import inplace, saved
from codemods.views.data import Cut, Data, Evidence, Grad, Kind, Link, Origin, Storage, Write, now
from codemods.views.state import Saved, State, Variable
from codemods.views.values import (
    Closure,
    Frame,
    Items,
    Value,
    Values,
    contents,
    data_in,
    union,
    unknown,
)

_MAX_ALTERNATIVES = 48
_PIECES_KEPT = 4


class Memory:
    def __init__(self, program: Program, watched: set[ast.expr]) -> None:
        self.program = program
        #: Arguments whose writes are recorded whether they hold a piece or not.
        self.watched = watched
        self.state = State()
        #: The latest statement of the file that is being checked.
        self.statement: ast.stmt | None = None
        self.writes: list[Write] = []
        self.cuts: list[Cut] = []
        self.cuts_of: dict[Storage, list[Cut]] = defaultdict(list)
        #: The arguments of the calls under way that hold a piece or its base, outermost first.
        self.open_arguments: list[Write] = []
        #: What was split or iterated over, where only a caller knows its type or gradient.
        self.needs_callers: set[Storage] = set()
        #: The cuts of parameters, which the next step of an optimizer makes stale.
        self.parameter_cuts: list[Cut] = []
        self.ran_backward = False
        #: For each cut whose pieces are used after such a step, the first use.
        self.stale: dict[Cut, ast.stmt | None] = {}
        #: Values that something we do not follow holds on to.
        self._kept: dict[Storage, set[Data]] = defaultdict(set)
        self.kept_containers: set[int] = set()
        #: Storages that have a gradient because one was written into them.
        self._gained: set[Storage] = set()

    def variable(self, frame: Frame | None, name: str) -> Variable | None:
        while frame is not None and (frame, name) not in self.state.variables:
            frame = frame.parent
        return None if frame is None else (frame, name)

    def local(self, frame: Frame, name: str) -> Values | None:
        variable = self.variable(frame, name)
        return None if variable is None else self.state.variables[variable]

    def grad(self, data: Data) -> Grad:
        return Grad.YES if data.storage in self._gained and data.link is Link.GRAPH else data.grad

    def matters(self, values: Values) -> bool:
        """Whether a piece, or the base of one, is among the values."""
        return any(data.cuts or data.storage in self.cuts_of for data in data_in(values))

    def absorb(self, targets: Sequence[Data], operands: Iterable[Data]) -> bool:
        """Pass the operands' gradient on to what is written. Tells whether that had none."""
        if not self.state.grad_on or Grad.YES not in map(self.grad, operands):
            return False
        had_none = Grad.NO in map(self.grad, targets)
        self._gained.update(data.storage for data in targets if data.link is Link.GRAPH)
        return had_none

    def use(self, values: Iterable[Value], *, tracked: bool = True) -> None:
        """Read the values. ``tracked`` is False for a read that autograd takes no part in."""
        for value in values:
            if type(value) is Data:
                self.observe(value)
                if tracked:
                    self.track(value)
            elif type(value) is Items:
                self.use(chain(*value.head, value.rest), tracked=tracked)
            elif type(value) is Closure and value.frame:
                self.keep(data_in(self.mentioned(value.frame, value.node)))

    def track(self, data: Data) -> None:
        """Let autograd look at a value, as it does even where only a view is taken."""
        if not (data.cuts and self.state.grad_on):
            return
        for cut in data.cuts:
            if cut.stepped:
                self.stale.setdefault(cut, self.statement)
        for write in self.state.written.get(data.storage, ()):
            for cut in self.invalidated(write, data):
                if write.invalidated.get(cut) is None:
                    write.invalidated[cut] = self.statement

    def measure(self, values: Values) -> None:
        """Read only shapes, which most writes leave alone."""
        for data in data_in(values):
            for write in self.state.written.get(data.storage, ()):
                if any(step.operation in inplace.SHAPE_WRITES for step in write.steps):
                    self._observe(write, data)

    def observe(self, data: Data, ignore: Write | None = None) -> None:
        for write in self.state.written.get(data.storage, ()):
            if write is not ignore:
                self._observe(write, data)

    def keep(self, values: Sequence[Value], *, tracked: bool = False) -> None:
        """Hand the values to something that may read them at any later time."""
        self.use(values, tracked=tracked)
        for value in contents(values):
            if isinstance(value, Data):
                self._kept[value.storage].add(value)
            elif isinstance(value, Items) and value.identity is not None:
                self.kept_containers.add(value.identity)

    def bounded(self, values: Values) -> Values:
        """Give up on a value that may be too many things, keeping only some of its pieces."""
        if len(contents(values)) <= _MAX_ALTERNATIVES:
            return values
        self.keep(values)
        pieces = [value for value in values if isinstance(value, Data) and value.cuts]
        return (*pieces[:_PIECES_KEPT], *unknown())

    def is_kept(self, target: Data, ignore: Write) -> bool:
        kept = self._kept.get(target.storage, ())
        return any(data.overlaps(target) and ignore not in data.sees for data in kept)

    def mentioned(self, frame: Frame, node: ast.AST) -> Values:
        """The values of all local names in code that runs at a time we cannot tell."""
        names = self.program.cached(_names_in, node)
        return union(*(self.local(frame, name) or () for name in names))

    def save(self, values: Iterable[Data], *, surely: bool) -> None:
        state = self.state
        for data in values if state.grad_on else ():
            if data.link is not Link.NONE:
                earlier = state.saved.get(data.storage, frozenset())
                state.saved[data.storage] = earlier | {Saved(data, surely, now())}

    def save_operands(
        self, operation: str, first: list[Data], others: list[Data], *, in_place: bool = False
    ) -> None:
        """Note what ``backward`` will need. In place, autograd copies the first operand itself."""
        if operation in saved.SAVES_NOTHING or operation in saved.SAVES_RESULT:
            return
        if operation in saved.PRODUCTS or operation in saved.QUOTIENTS:
            if not in_place and self._learns(others):
                self.save(first, surely=True)
            if self._learns(first):
                self.save(others, surely=True)
        elif any(self.grad(data) is not Grad.NO for data in (*first, *others)):
            surely = operation in saved.SAVES_INPUT
            self.save(others if in_place else (*first, *others), surely=surely)

    def invalidated(self, write: Write, piece: Data) -> list[Cut]:
        """The cuts of ``piece`` that autograd no longer accepts after ``write``."""
        if write.time in piece.unaffected or self.grad(piece) is Grad.NO:
            return []
        if not any(
            target.storage is piece.storage
            and target.link is not Link.NONE
            and target.access_path[: len(piece.access_path)] == piece.access_path
            and not any(
                isinstance(key, ast.AST | str)
                for key in target.access_path[len(piece.access_path) :]
            )
            for target in write.targets
        ):
            return []
        # What an opaque call gave, and is then worked on with gradients off, seldom has one.
        has_gradient = self.grad(piece) is Grad.YES or piece.storage.from_arguments or piece.leaf
        cuts = (cut for cut in piece.cuts if has_gradient or cut.origin is not Origin.NO_GRAD)
        return [cut for cut in cuts if cut.evidence is Evidence.SHOWN and cut.time < write.ended]

    def _learns(self, operands: Iterable[Data]) -> bool:
        """Whether one may need a gradient. An operand of unknown type counts as a number."""
        return any(
            self.grad(data) is Grad.YES or (data.kind is Kind.TENSOR and data.grad is Grad.MAYBE)
            for data in operands
        )

    def _observe(self, write: Write, data: Data) -> None:
        if write in data.sees:
            write.reread |= write in data.rereads
        elif not write.seen and write.time not in data.unaffected:
            write.seen = any(map(data.overlaps, write.targets))


def _names_in(program: Program, node: ast.AST) -> list[str]:
    return sorted({child.id for child in ast.walk(node) if isinstance(child, ast.Name)})
