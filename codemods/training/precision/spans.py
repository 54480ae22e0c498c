"""The span of a backward pass: from the first statement that may run a model to the loss.

Whatever is called in between, by whatever route, is inside it. A statement at either end stays
outside only if it is known to do the same there.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from itertools import dropwhile, groupby

from codemods.program.calls import Test
from codemods.program.program import Program, closure
from codemods.program.syntax import Loop, expressions, flatten, is_store, parts, position, same
from codemods.training.precision.iterations import Iterations
from codemods.training.precision.operations import Operations
from codemods.training.precision.setups import Backward


def find_span(
    backward: Backward, ops: Operations, interrupts: Callable[[ast.stmt], bool]
) -> Iterator[ast.stmt]:
    """If the loss is handed to the function that runs backward, it goes on in the callers."""
    program, calls = ops.program, ops.calls
    ways = Iterations(calls, [backward.call], []).ways

    def nodes(statement: ast.stmt) -> list[ast.expr]:
        return [node for inner in flatten([statement]) for node in expressions(inner)]

    def does(statement: ast.stmt, test: Test) -> bool:
        return not interrupts(statement) and (
            any(map(test, nodes(statement))) or any(calls.find(n, test) for n in nodes(statement))
        )

    def callers(statement: ast.stmt) -> list[ast.stmt]:
        routine = program.routine(statement)
        found = [program.statement(way) for way in ways if routine in calls.targets(way)]
        earlier = reversed(leading_to(statement, program)) if found else ()
        return [] if any(does(other, ops.may_lower) for other in earlier) else found

    for end in closure([backward.statement], callers):
        given = parts(backward.loss) if end is backward.statement else expressions(end)
        for is_barrier, group in groupby(leading_to(end, program), interrupts):
            run = [] if is_barrier else list(group)
            run = list(dropwhile(lambda statement: not does(statement, ops.may_run_model), run))
            while run[1:] and not _assigns(nodes(run[-1]), given):
                if does(run[-1], ops.may_need_autocast):
                    break
                run.pop()
            yield from run


def leading_to(statement: ast.stmt, program: Program) -> list[ast.stmt]:
    """The statements that come before one in its iteration, or else in its function."""
    found: list[ast.stmt] = []
    for outer in (statement, *program.ancestors(statement)):
        if isinstance(outer, Loop) and outer is not statement:
            break
        if isinstance(outer, ast.stmt):
            block = program.block(outer)
            found += block[: block.index(outer)]
    return sorted(found, key=position)


def _assigns(nodes: Sequence[ast.expr], variables: Sequence[ast.expr]) -> bool:
    return any(same(node, other) for node in filter(is_store, nodes) for other in variables)
