"""Choose which functions of a file to run, and gather what the runs found."""

from __future__ import annotations

import ast
from collections import OrderedDict, defaultdict
from itertools import chain
from typing import NamedTuple

from codemods.program.module import Module
from codemods.views import functions, leads, roots
from codemods.views.calls import Skipped
from codemods.views.outline import outline
from codemods.views.roots import Root
from codemods.views.run import MAX_DEPTH, Context, Run
from codemods.views.values import (
    Closure,
    Cut,
    Deferred,
    Imported,
    Instance,
    Origin,
    Proof,
    Site,
    Values,
    data_in,
)
from codemods.views.writes import Write


class Summary(NamedTuple):
    """What a function does for any caller."""

    gives_pieces: bool
    #: Whether a write is a fault, or can be fixed, only for some arguments.
    depends_on_arguments: bool


class Exploration:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.context = Context(module)
        #: Every execution of each write and each cut, as a function's own and under its callers.
        self.writes: dict[ast.expr, list[Write]] = defaultdict(list)
        self.cuts: dict[ast.expr, list[Cut]] = defaultdict(list)
        self._done: set[tuple[Module, Root]] = set()
        self._callers: set[Root] = set()
        self._untracked: dict[Root, bool] = {}
        #: The writes to report, once ``confirm`` has run.
        self.faults: list[Site] = []
        self._explore()

    def met_a_fault(self) -> bool:
        return any(map(self._is_fault, chain.from_iterable(self.writes.values())))

    def _explore(self) -> None:
        """Follow each lead, and go on to the callers wherever they may change the outcome."""
        queue = OrderedDict.fromkeys(roots.around(self.module, leads.find(self.module.source.text)))
        focus = self.context.focus
        runs: dict[Root, list[Run]] = defaultdict(list)
        while queue:
            root, _ = queue.popitem(last=False)
            run, result = self._settle(self.module, root)
            # An earlier run knew less, so the order of the leads would decide which fix is made.
            runs[root] = [*filter(_has_fault, runs[root]), run]
            summary = _summarise(run, result)
            if root is not None and root not in focus and any(summary):
                focus.add(root)
                callers = roots.callers(self.module, root)
                queue.update(dict.fromkeys(callers))
                self._callers.update(callers)
        for run in chain.from_iterable(runs.values()):
            self._record(run)

    def confirm(self) -> None:
        """A fix must suit every caller, so run each function to be changed with none in mind."""
        self.faults = [ws[0].site for ws in self.writes.values() if any(map(self._counts, ws))]
        writes = [write for site in self.faults for write in self.writes[site.node]]
        arguments = [write.site for write in writes if not write.steps]
        self.context.watched.update(site.node for site in arguments)
        cuts = [cut.site for write in writes for cut in (*write.refused, *write.spoiled)]
        stale = {site[:2] for site in arguments}
        for key in dict.fromkeys(site[:2] for site in (*self.faults, *cuts)):
            if key in stale or key not in self._done:
                self._record(self._settle(*key)[0])

    def _settle(self, module: Module, root: Root) -> tuple[Run, Values]:
        """Run a function, and again for as long as a call that was not entered may matter."""
        constructs = root in self._callers or leads.has_writing_layer(module.source.text)
        for attempt in range(MAX_DEPTH, -1, -1):
            run, result = roots.run(self.context, module, root, constructs=constructs)
            doubtful = self._doubtful(run)
            if not doubtful and (constructs or not _needs_constructors(run, module, root)):
                break
            constructs = True
            self.context.focus.update(skipped.node for skipped in doubtful)
            for write in run.writes:
                write.seen |= not attempt  # By what is left unread.
        self._done.add((module, root))
        return run, result

    def _record(self, run: Run) -> None:
        for write in run.writes:
            self.writes[write.site.node].append(write)
        for cut in run.cuts:
            self.cuts[cut.site.node].append(cut)

    def _doubtful(self, run: Run) -> list[Skipped]:
        """The calls that touch the memory of a fault, or may have made a piece that is written."""
        written = {data.storage for write in run.writes for data in write.targets}
        faulty = {
            data.storage
            for write in run.writes
            if write.refused or write.spoiled or write.site.node in self.context.watched
            for data in write.targets
        }
        return [
            skipped
            for skipped in run.skipped
            if skipped.node not in self.context.focus
            and (
                not faulty.isdisjoint((skipped.result, *skipped.arguments))
                or (skipped.result in written and self._may_give_pieces(skipped))
            )
        ]

    def _may_give_pieces(self, skipped: Skipped) -> bool:
        """Whether a callee lies in another file that makes pieces. Ours have their own leads."""
        callee = skipped.callee.cls if isinstance(skipped.callee, Deferred) else skipped.callee
        if isinstance(callee, Imported):
            return self.context.symbols.mentions(callee, leads.makes_pieces)
        assert isinstance(callee, Closure | Instance)
        if isinstance(callee, Closure) and functions.grad_mode(Run(self.context), callee) is False:
            return True
        module = callee.module if isinstance(callee, Closure) else callee.cls.module
        return module is not self.module and leads.makes_pieces(module.source.text)

    def _is_fault(self, write: Write) -> bool:
        return write.site.module is self.module and bool(write.refused or write.spoiled)

    def _counts(self, write: Write) -> bool:
        site = write.site
        if not self._is_fault(write):
            return False
        if site.function not in self._untracked:
            is_off = roots.runs_without_gradients(self.context, site.function)
            self._untracked[site.function] = is_off
        return not self._untracked[site.function]


def _has_fault(run: Run) -> bool:
    return any(write.refused or write.spoiled for write in run.writes)


def _needs_constructors(run: Run, module: Module, root: Root) -> bool:
    if run.curious:  # It has ended early, and so cannot stand.
        return True
    if root is None or outline(module).nesting(root).cls is None:
        return False
    written = {data.storage for write in run.writes if write.tracked for data in write.targets}
    doubts = run.doubts if run.met_submodule else ()  # Any other doubt is for the callers.
    return _has_fault(run) or not written.isdisjoint((*doubts, *run.memory.cuts))


def _summarise(run: Run, result: Values) -> Summary:
    def depends(write: Write) -> bool:
        if write.refused or write.spoiled:
            return write.seen or not write.refused
        is_key = any(isinstance(getattr(s.node, "slice", None), ast.Name) for s in write.steps)
        return write.tracked and any(
            # `argument[key] = value` is much more often said of a dict.
            data.storage in run.doubts and not (is_key and data.storage.shared)
            for data in write.targets
        )

    variables = run.state.variables.items()
    attributes = [v for (owner, _), vs in variables if isinstance(owner, Instance) for v in vs]
    gives_pieces = any(
        cut.origin is not Origin.NO_GRAD
        and (cut.proof is Proof.SHOWN or data.storage in run.doubts)
        for data in data_in((*result, *attributes))
        for cut in data.cuts
    )
    return Summary(gives_pieces, any(map(depends, run.writes)))
