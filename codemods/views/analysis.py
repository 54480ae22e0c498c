"""Run the functions of a file that may hold a fault, and their callers, and gather the results."""

from __future__ import annotations

import ast
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from itertools import chain

from codemods.program.module import Module
from codemods.program.program import Program, Routine
from codemods.program.scopes import Function
from codemods.program.syntax import position
from codemods.views import candidates, grad_mode
from codemods.views.data import Cut, Evidence, Origin, Write
from codemods.views.interpreter.entry import interpret
from codemods.views.interpreter.run import MAX_DEPTH, Context, Run
from codemods.views.values import Instance, Values, data_in


class Analysis:
    def __init__(self, program: Program, module: Module) -> None:
        self.program, self.module = program, module
        #: Every execution of each write and each cut, as a function's own and under its callers.
        self.writes: dict[ast.expr, list[Write]] = defaultdict(list)
        self.cuts: dict[ast.expr, list[Cut]] = defaultdict(list)
        #: The cuts of parameters whose pieces are used after a step, and where.
        self.stale: dict[ast.expr, tuple[Cut, ast.stmt | None]] = {}
        self._context = Context(program, module)
        self._done: set[Routine] = set()
        self._run_candidates()
        #: The expressions whose write autograd refuses, or which invalidate a piece.
        self.faults = [
            node
            for node, writes in self.writes.items()
            if any(write.cuts for write in writes) and self.is_reported(node)
        ]
        self._run_for_any_caller()

    def is_reported(self, node: ast.AST) -> bool:
        program = self.program
        is_ours = program.module(node) is self.module
        return is_ours and not grad_mode.is_off_for_callers(program, program.routine(node))

    def _run_candidates(self) -> None:
        """Go on from each function to its callers, wherever they may change the outcome."""
        found = sorted(candidates.find(self.program, self.module), key=position)
        queue = OrderedDict.fromkeys(self._routines_around(found))
        runs: dict[Routine, list[Run]] = defaultdict(list)
        while queue:
            routine, _ = queue.popitem(last=False)
            run, result = self._run(routine)
            # An earlier run knew less, so the order of the queue would decide which fix is made.
            faulty = (old for old in runs[routine] if any(write.cuts for write in old.writes))
            runs[routine] = [*faulty, run]
            if isinstance(routine, ast.Module) or routine in self._context.followed:
                continue
            if _gives_pieces(run, result) or _depends_on_arguments(run):
                self._context.followed.add(routine)
                queue.update(dict.fromkeys(self._callers(routine)))
        for run in chain.from_iterable(runs.values()):
            self._record(run)

    def _run_for_any_caller(self) -> None:
        """A fix must suit every caller, so run each function to be changed with none in mind."""
        writes = [write for node in self.faults for write in self.writes[node]]
        arguments = [write.node for write in writes if not write.steps]
        self._context.watched.update(arguments)
        self._done -= set(map(self.program.routine, arguments))
        cuts = [cut.node for write in writes for cut in (*write.refused, *write.invalidated)]
        for routine in map(self.program.routine, (*self.faults, *cuts)):
            if routine not in self._done:
                self._record(self._run(routine)[0])

    def _run(self, routine: Routine) -> tuple[Run, Values]:
        """Run a function, and again for as long as a call that was not entered may matter."""
        for attempts_left in range(MAX_DEPTH, -1, -1):
            run, result = interpret(self._context, routine)
            if not (calls := self._calls_to_enter(run)):
                break
            self._context.followed.update(calls)
            for write in run.writes:
                write.seen |= not attempts_left  # By the calls that stay unread.
        self._done.add(routine)
        return run, result

    def _record(self, run: Run) -> None:
        for write in run.writes:
            self.writes[write.node].append(write)
        for cut in run.cuts:
            self.cuts[cut.node].append(cut)
        self.stale.update({cut.node: (cut, use) for cut, use in run.stale.items()})

    def _calls_to_enter(self, run: Run) -> list[ast.Call]:
        """Those that touch the memory of a fault, or may have made a piece that is written."""
        written = {data.storage for write in run.writes for data in write.targets}
        faults = (write for write in run.writes if write.cuts or write.node in run.watched)
        faulty = {data.storage for write in faults for data in write.targets}
        return [
            call.node
            for call in run.skipped
            if call.node not in self._context.followed
            and (
                not faulty.isdisjoint((call.result, *call.arguments))
                or (
                    call.result in written
                    and candidates.may_give_pieces(self.program, self.module, call.callee)
                )
            )
        ]

    def _callers(self, function: Function) -> list[Routine]:
        """The routines of its own file that may call a function, going by names."""
        module, cls = self.module, self.program.parent(function)
        if not isinstance(cls, ast.ClassDef):
            return self._routines_around(module.named(function.name))
        if function.name == "__init__":
            return [method for method in cls.body if isinstance(method, Function)]
        if function.name not in grad_mode.CALLED_BY_TORCH:
            return self._routines_around(module.named(function.name))
        # An object is made in one method and called in another, or is one of a subclass.
        uses = module.named(cls.name)
        found = self._routines_around(uses)
        constructors = [r for r in found if isinstance(r, Function) and r.name == "__init__"]
        owners = map(module.parent, (*constructors, *uses))
        classes = (c for c in owners if isinstance(c, ast.ClassDef) and c is not cls)
        return [*found, *(m for c in classes for m in c.body if isinstance(m, Function))]

    def _routines_around(self, nodes: Iterable[ast.AST]) -> list[Routine]:
        """The functions that hold each node, outermost first, or else the top level."""
        found: list[Routine] = []
        for node in nodes:
            around = [outer for outer in self.module.ancestors(node) if isinstance(outer, Function)]
            found += around[::-1] or [self.module.tree]
        return found


def _gives_pieces(run: Run, result: Values) -> bool:
    variables = run.state.variables.items()
    attributes = [v for (owner, _), vs in variables if isinstance(owner, Instance) for v in vs]
    return any(
        cut.origin is not Origin.NO_GRAD
        and (cut.evidence is Evidence.SHOWN or data.storage in run.needs_callers)
        for data in data_in((*result, *attributes))
        for cut in data.cuts
    )


def _depends_on_arguments(run: Run) -> bool:
    """Whether a write is a fault, or can be fixed, only for some arguments."""

    def depends(write: Write) -> bool:
        if write.cuts:
            return write.seen or not write.refused
        is_key = any(isinstance(getattr(s.node, "slice", None), ast.Name) for s in write.steps)
        return write.tracked and any(
            # `argument[key] = value` is much more often said of a dict.
            data.storage in run.needs_callers and not (is_key and data.storage.shared)
            for data in write.targets
        )

    return any(map(depends, run.writes))
