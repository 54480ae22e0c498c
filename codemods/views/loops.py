"""Execute a loop often enough for it to meet its own effects."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

from codemods.views import containers
from codemods.views.state import Frame, State, join
from codemods.views.values import Origin, data_in, now
from codemods.views.writes import Write

if TYPE_CHECKING:
    from codemods.views.run import Run

_MAX_TURNS = 4
_WRITE = re.compile(r"[-+*/%]=|\] *=|_\(")


class Loop(NamedTuple):
    breaks: list[State]
    continues: list[State]


def run_for(run: Run, frame: Frame, node: ast.For | ast.AsyncFor) -> None:
    began = now()
    items = containers.iterate(run, frame, run.evaluate(frame, node.iter), node.iter)

    def begin(turn: int) -> None:
        run.assign(frame, node.target, containers.turn(items, began, turn), node.target)

    _loop(run, frame, node, began, begin)


def run_while(run: Run, frame: Frame, node: ast.While) -> None:
    def begin(turn: int) -> None:
        run.memory.use(run.evaluate(frame, node.test), tracked=False)

    _loop(run, frame, node, now(), begin)


def _loop(
    run: Run,
    frame: Frame,
    node: ast.For | ast.AsyncFor | ast.While,
    began: int,
    begin: Callable[[int], None],
) -> None:
    """Run the body until each faulty write has had a later turn that could read it."""
    loop, ends, repeating = Loop([], []), [run.state.copy()], run.repeating
    run.loops.append(loop)
    count, lines = len(run.writes), frame.module.source.lines[node.lineno - 1 : node.end_lineno]
    for turn in range(_MAX_TURNS):
        faults = len(run.faults)
        begin(turn)
        run.execute(frame, node.body)
        run.state = join(run.state, loop.continues)
        loop.continues.clear()
        ends.append(run.state.copy())
        is_first = turn == 0 and not repeating
        again = len(run.faults) > faults or (is_first and _must_repeat(run, lines, began))
        if not (again and run.state.alive):
            break
        run.repeating = True
    else:
        for write in run.writes[count:]:
            write.seen = True  # By a turn that we leave out.
    if turn:
        _read_handed_on(run, ends[-2], ends[-1], run.writes[count:])
    run.repeating = repeating
    run.loops.pop()
    run.state = join(ends[0], ends[1:])
    run.execute(frame, node.orelse)
    run.state = join(run.state, loop.breaks)


def _must_repeat(run: Run, lines: list[str], began: int) -> bool:
    """Whether a turn wrote to a piece or a base, or made a piece that the next may write to."""
    for write in takewhile(lambda write: write.ended > began, reversed(run.writes)):
        cuts = (cut for data in write.targets for cut in run.memory.cuts.get(data.storage, ()))
        if any(cut.origin is not Origin.NO_GRAD for cut in cuts):
            return True
    new = takewhile(lambda cut: cut.time > began, reversed(run.cuts))
    return any(cut.origin is not Origin.NO_GRAD for cut in new) and any(map(_WRITE.search, lines))


def _read_handed_on(run: Run, first: State, second: State, made: list[Write]) -> None:
    """What the last turn moved to another variable may be read on a turn that we leave out."""
    earlier = {write.targets[0].storage for write in made} & first.written.keys()
    for variable, values in second.variables.items():
        old = first.variables.get(variable, ())
        if values is not old:
            known = {data.storage for data in data_in(old)}
            for data in data_in(values):
                if data.storage in earlier - known:
                    run.memory.observe(data)
