"""What reading, keeping and saving a value means for the writes made so far."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain
from typing import TYPE_CHECKING

from codemods.views import operations
from codemods.views.state import Frame, Saved
from codemods.views.values import (
    Closure,
    Cut,
    Data,
    Grad,
    Items,
    Kind,
    Link,
    Origin,
    Proof,
    Storage,
    Value,
    Values,
    contents,
    data_in,
    now,
    union,
    unknown,
)

if TYPE_CHECKING:
    from codemods.views.run import Run
    from codemods.views.writes import Write


_MAX_ALTERNATIVES = 48
_PIECES_KEPT = 4


class Memory:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.cuts: dict[Storage, list[Cut]] = defaultdict(list)
        #: Values that something we do not follow holds on to.
        self._kept: dict[Storage, set[Data]] = defaultdict(set)
        self.kept_containers: set[int] = set()
        #: Storages that have a gradient because one was written into them.
        self._gained: set[Storage] = set()

    def grad(self, data: Data) -> Grad:
        return Grad.YES if data.storage in self._gained and data.link is Link.GRAPH else data.grad

    def matters(self, values: Values) -> bool:
        """Whether a piece, or the base of one, is among the values."""
        return any(data.cuts or data.storage in self.cuts for data in data_in(values))

    def absorb(self, targets: Sequence[Data], operands: Iterable[Data]) -> bool:
        """Pass the operands' gradient on to what is written. Tells whether that had none."""
        if not self._run.state.grad_on or Grad.YES not in map(self.grad, operands):
            return False
        had_none = Grad.NO in map(self.grad, targets)
        self._gained.update(data.storage for data in targets if data.link is Link.GRAPH)
        return had_none

    def use(self, values: Iterable[Value], *, tracked: bool = True) -> None:
        """Read the values. ``tracked`` is False for a read that autograd takes no part in."""
        for value in values:
            if type(value) is Data:
                if value.storage in self._run.state.written:
                    self.observe(value)
                    if tracked:
                        self.track(value)
            elif type(value) is Items:
                self.use(chain(*value.head, value.rest), tracked=tracked)
            elif type(value) is Closure and value.frame:
                self.keep(data_in(self.mentioned(value.frame, value.node)))

    def track(self, data: Data) -> None:
        """Let autograd look at a value, as it does even where only a view is taken."""
        state = self._run.state
        for write in state.written.get(data.storage, ()) if data.cuts and state.grad_on else ():
            for cut in self.spoiled(write, data):
                if write.spoiled.get(cut) is None:
                    write.spoiled[cut] = self._run.line

    def measure(self, values: Values) -> None:
        """Read only shapes, which most writes leave alone."""
        for data in data_in(values) if self._run.state.written else ():
            for write in self._run.state.written.get(data.storage, ()):
                if any(step.operation in operations.SHAPE_WRITES for step in write.steps):
                    self._observe(write, data)

    def observe(self, data: Data, ignore: Write | None = None) -> None:
        for write in self._run.state.written.get(data.storage, ()):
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
        return union(*(self._run.local(frame, name) or () for name in _names_in(node)))

    def save(self, values: Iterable[Data], *, surely: bool) -> None:
        state = self._run.state
        for data in values if state.grad_on else ():
            if data.link is not Link.NONE:
                earlier = state.saved.get(data.storage, frozenset())
                state.saved[data.storage] = earlier | {Saved(data, surely, now())}

    def save_operands(
        self, operation: str, first: list[Data], others: list[Data], *, in_place: bool = False
    ) -> None:
        """Note what ``backward`` will need. In place, autograd copies the first operand itself."""
        if operation in operations.SAVES_NOTHING or operation in operations.SAVES_RESULT:
            return
        if operation in operations.PRODUCTS or operation in operations.QUOTIENTS:
            if not in_place and self._learns(others):
                self.save(first, surely=True)
            if self._learns(first):
                self.save(others, surely=True)
        elif any(self.grad(data) is not Grad.NO for data in (*first, *others)):
            surely = operation in operations.SAVES_INPUT
            self.save(others if in_place else (*first, *others), surely=surely)

    def spoiled(self, write: Write, piece: Data) -> list[Cut]:
        """The cuts of ``piece`` that autograd no longer accepts after ``write``."""
        if write.time in piece.spared or self.grad(piece) is Grad.NO:
            return []
        if not any(
            target.storage is piece.storage
            and target.link is not Link.NONE
            and target.route[: len(piece.route)] == piece.route
            and not any(isinstance(key, ast.AST | str) for key in target.route[len(piece.route) :])
            for target in write.targets
        ):
            return []
        # What an unread call gave, and is then worked on with gradients off, seldom has one.
        has_gradient = self.grad(piece) is Grad.YES or piece.storage.given or piece.leaf
        cuts = (cut for cut in piece.cuts if has_gradient or cut.origin is not Origin.NO_GRAD)
        return [cut for cut in cuts if cut.proof is Proof.SHOWN and cut.time < write.ended]

    def _learns(self, operands: Iterable[Data]) -> bool:
        """Whether one may need a gradient. An operand of unknown type counts as a number."""
        return any(
            self.grad(data) is Grad.YES or (data.kind is Kind.TENSOR and data.grad is Grad.MAYBE)
            for data in operands
        )

    def _observe(self, write: Write, data: Data) -> None:
        if write in data.sees:
            write.reread |= write in data.rereads
        elif not write.seen and write.time not in data.spared:
            write.seen = any(map(data.overlaps, write.targets))


@lru_cache(maxsize=16)  # Each use of a closure asks again.
def _names_in(node: ast.AST) -> list[str]:
    return sorted({child.id for child in ast.walk(node) if isinstance(child, ast.Name)})
