"""Choose the fix for each faulty write, or else the advice."""

from __future__ import annotations

import ast
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from codemods.edits import Edit
from codemods.findings import Fix
from codemods.views.analysis import Analysis
from codemods.views.data import Cut, Evidence, Origin, Write
from codemods.views.fixes import placement
from codemods.views.fixes.rebind import Rebind
from codemods.views.fixes.reslice import Reslice

_LEAF = "if the write is not meant to be trained through, cut and write under `torch.no_grad()`"
_NO_GRAD = (
    "take the view with gradients on if the write is to be tracked, "
    "or else write under `torch.no_grad()` too"
)
_FUNCTION = "write to a `.clone()` of it, and use that wherever the change has to be seen"
_SAVED = (
    "`backward` needs this memory unchanged, so compute the new values out of place "
    "and join them with `torch.cat` or `torch.stack`"
)
_TUPLE = "make the pieces a list, and assign `parts[i] = parts[i] * y`"
_INDEX = "if it is a tensor that needs a gradient, index it instead: `for i in range(len(x)): x[i]`"
_SLICE = "take each view by slicing just before it is written, or write to a `.clone()`"


class Remedy(NamedTuple):
    advice: str
    fix: Fix | None = None


class Remedies:
    def __init__(self, found: Analysis) -> None:
        self.found, self.program = found, found.program
        self._rebinds: dict[ast.expr, Remedy | None] = {}
        self._reslices: dict[ast.expr, list[Edit] | None] = {}
        self._names: dict[object, list[str]] = defaultdict(list)

    def of(self, node: ast.expr) -> Remedy:
        writes = self.found.writes[node]
        cuts = _cuts(writes)
        if advice := _manual_advice(writes):
            return Remedy(advice)
        if remedy := self._rebind(node) or self._inherited(writes):
            return remedy
        if any(cut.origin is Origin.FUNCTION for cut in cuts):
            return Remedy(_FUNCTION)
        if any(write.saves for cut in cuts for write in self._staying(cut)):
            return Remedy(_SAVED)
        groups = {cut.node: self._reslice(cut) for cut in cuts}
        if not all(groups.values()):
            return Remedy(_SLICE)
        edits: dict[Path, list[Edit]] = defaultdict(list)
        for place, group in groups.items():
            edits[self.program.module(place).path] += group or []
        code = placement.preview(groups[main_cut(writes).node] or [])
        fix = Fix("took the pieces as ordinary views, so that the write reaches their base", edits)
        return Remedy(f"take ordinary views instead: `{code}`", fix)

    def _rebind(self, node: ast.expr) -> Remedy | None:
        if node not in self._rebinds:
            self._rebinds[node] = None  # In a loop, a write may depend on itself.
            self._rebinds[node] = self._plan_rebind(self.found.writes[node])
        return self._rebinds[node]

    def _plan_rebind(self, writes: list[Write]) -> Remedy | None:
        if not self._is_private(writes, frozenset()):
            return None
        owners = [target.owner for write in writes for target in write.targets]
        earlier = [self._rebind(owner.node) if owner else None for owner in owners]
        owned = all(earlier) and not any(
            target.owner and time > target.owner.time
            for write in writes
            for target in write.targets
            for time in write.own_saves
        )
        module = self.program.module(writes[0].node)
        edits = Rebind(module, writes, owned=owned).edits()
        if not edits:
            return None if edits is None else earlier[0]
        fix = Fix("made the write out of place", {module.path: edits})
        return Remedy(f"use `{shortened(placement.preview(edits), 100)}`", fix)

    def _is_private(self, writes: list[Write], under_way: frozenset[ast.expr]) -> bool:
        """Whether only the written expression and what comes of it ever see the write."""
        node = writes[0].node
        if not any(write.refused for write in writes) or _manual_advice(writes):
            return False
        if any(w.seen or not w.copyable or w in w.dependents for w in writes):
            return False
        if self._may_be_watched(node):
            return False
        later = {other.node for write in writes for other in write.dependents}
        return all(
            other in under_way or self._is_private(self.found.writes[other], under_way | {node})
            for other in later - {node}
        )

    def _may_be_watched(self, node: ast.expr) -> bool:
        """Whether a forward hook may hold the base, or code may get at a variable by its name."""
        program = self.program
        has_hook = bool(program.module(node).named("register_forward_hook"))
        return has_hook or program.looks_up_variables(program.routine(node))

    def _inherited(self, writes: list[Write]) -> Remedy | None:
        """The fix of an earlier write, if it leaves this one with no piece to write to."""
        found = None
        for target in (target for write in writes for target in write.targets if target.cuts):
            earlier = sorted((w for w in target.sees if w.targets), key=lambda w: w.time)
            fixes = (self._rebind(w.node) for w in earlier if not w.shape_only)
            found = next(filter(None, fixes), None)
            if found is None:
                return None
        return found

    def _staying(self, cut: Cut) -> list[Write]:
        """The faulty writes, to the pieces of a cut or to their base, that stay in place."""
        return [
            write
            for node in self.found.faults
            for write in self.found.writes[node]
            if any(other.node is cut.node for other in write.cuts) and not self._rebind(node)
        ]

    def _reslice(self, cut: Cut) -> list[Edit] | None:
        node = cut.node
        if node not in self._reslices:
            # Once a base has gained a gradient, torch takes the views made earlier for leaves.
            writes = self._staying(cut)
            lazy = any(
                later.time > first.time and later.refused and not _same_piece(first, later)
                for first in writes
                if first.brings_gradient
                for later in writes
            )
            names = self._names[self.program.statement(node)]
            reslice = Reslice(self.program, self.found.cuts[node], names, lazy=lazy)
            self._reslices[node] = reslice.edits()
        return self._reslices[node]


def _cuts(writes: list[Write]) -> list[Cut]:
    return [cut for write in writes for cut in write.cuts]


def _same_piece(first: Write, later: Write) -> bool:
    """Whether two writes go to one piece, or else to different tensors altogether."""
    pairs = ((one, other) for one in first.targets for other in later.targets)
    return all(one.path == other.path for one, other in pairs if one.storage is other.storage)


def main_cut(writes: list[Write]) -> Cut:
    """The cut to name. Views made with gradients off or in a Function are the harder to fix."""
    cuts = _cuts(writes)
    return max(cuts, key=lambda cut: (cut.origin is Origin.NO_GRAD, cut.origin is Origin.FUNCTION))


def _manual_advice(writes: list[Write]) -> str | None:
    cuts = _cuts(writes)
    if any(cut.origin is Origin.NO_GRAD for cut in cuts):
        return _NO_GRAD
    if any(target.leaf for write in writes for target in write.targets):
        return _LEAF
    if any(cut.evidence is Evidence.NAME for cut in cuts):
        return _INDEX
    return _TUPLE if any(write.into_tuple for write in writes) else None


def shortened(code: str, limit: int = 40) -> str:
    return code if len(code) <= limit else f"{code[: limit - 3]}..."
