"""Execute a loop often enough for it to meet its own effects."""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import reduce
from itertools import takewhile

from codemods.program.syntax import Loop, is_store, last_name
from codemods.views.data import Origin, Write, now
from codemods.views.interpreter.run import Run
from codemods.views.interpreter.targets import assign
from codemods.views.operations import containers
from codemods.views.state import State, join
from codemods.views.values import Frame, Items, data_in

_MAX_TURNS = 4


def repeat(
    run: Run, frame: Frame, loop: Loop, iteration: Callable[[Loop, State], State | None]
) -> State:
    """Run the body until each faulty write has had a later turn that could read it."""
    began, repeating, items = now(), run.repeating, Items()
    if not isinstance(loop, ast.While):
        items = containers.iterate(run, run.evaluate(frame, loop.iter), loop.iter)
    ends, count = [run.state], len(run.writes)
    for turn in range(_MAX_TURNS):
        faults, run.state = _faults(run), ends[-1].copy()
        if isinstance(loop, ast.While):
            run.use(run.evaluate(frame, loop.test), tracked=False)
        else:
            assign(run, frame, loop.target, containers.turn(items, began, turn), loop.target)
        if (end := iteration(loop, run.state)) is None:
            break
        ends.append(end)
        is_first = turn == 0 and not repeating
        if not (_faults(run) > faults or (is_first and _must_repeat(run, loop, began))):
            break
        run.repeating = True
    else:
        for write in run.writes[count:]:
            write.seen = True  # By a turn that we leave out.
    if len(ends) > 2:
        run.state = ends[-1]
        _read_handed_on(run, ends[-2], ends[-1], run.writes[count:])
    run.repeating = repeating
    return reduce(join, ends)


def _faults(run: Run) -> int:
    """How many expressions have a refused write, and how many a piece that is now stale."""
    refused = {write.node for write in run.writes if write.refused}
    return len(refused) + len({cut.node for cut in run.parameter_cuts if cut.stepped})


def _is_write(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return last_name(node).endswith("_")
    return isinstance(node, ast.AugAssign) or (isinstance(node, ast.Subscript) and is_store(node))


def _must_repeat(run: Run, loop: ast.stmt, began: int) -> bool:
    """Whether a turn wrote to a piece or a base, or made a piece that the next may write to."""
    for write in takewhile(lambda write: write.ended > began, reversed(run.writes)):
        cuts = (cut for data in write.targets for cut in run.cuts_of.get(data.storage, ()))
        if any(cut.origin is not Origin.NO_GRAD for cut in cuts):
            return True
    new = takewhile(lambda cut: cut.time > began, reversed(run.cuts))
    return any(cut.origin is not Origin.NO_GRAD for cut in new) and any(
        map(_is_write, ast.walk(loop))
    )


def _read_handed_on(run: Run, first: State, second: State, made: list[Write]) -> None:
    """What the last turn moved to another variable may be read on a turn that we leave out."""
    earlier = {write.targets[0].storage for write in made} & first.written.keys()
    for variable, values in second.variables.items():
        old = first.variables.get(variable, ())
        if values is not old:
            known = {data.storage for data in data_in(old)}
            for data in data_in(values):
                if data.storage in earlier - known:
                    run.observe(data)
