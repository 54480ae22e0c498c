"""Choose the fix for each faulty write, and say what is wrong."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from codemods.edits import Edit
from codemods.findings import Fix
from codemods.views import Fault, Verdict, syntax
from codemods.views.exploration import Exploration
from codemods.views.rebind import Rebind
from codemods.views.reslice import Reslice
from codemods.views.values import Cut, Origin, Proof, Site
from codemods.views.writes import Write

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


class Verdicts:
    def __init__(self, found: Exploration) -> None:
        self.found = found
        self._rebinds: dict[ast.expr, Remedy | None] = {}
        self._reslices: dict[ast.expr, list[Edit] | None] = {}
        self._names: dict[object, list[str]] = defaultdict(list)

    def __iter__(self) -> Iterator[Verdict]:
        for site in self.found.faults:
            writes = self.found.writes[site.node]
            remedy = self._remedy(site)
            fault, problem = self._problem(site, writes)
            yield Verdict(fault, site.node, f"{problem}; {remedy.advice}", remedy.fix)

    def _problem(self, site: Site, writes: list[Write]) -> tuple[Fault, str]:
        name, cut = f"`{_short(ast.unparse(site.node))}`", _culprit(_cuts(writes))
        source = f"the {cut.operation}" if cut.origin is not Origin.FUNCTION else cut.operation
        source += f" on line {cut.site.node.lineno}"
        if cut.site.module is not site.module:
            source += f" of {cut.site.module.path.name}"
        how = "written in place" if writes[0].steps else "written in place by the callee"
        if not any(write.refused for write in writes):
            lines = [line for write in writes for line in write.spoiled.values() if line]
            use = f"used on line {min(lines)}" if lines else "needed for `backward`"
            return Fault.BASE, f"{name} is {how}, but a view of it from {source} is still {use}"
        if cut.origin is Origin.NO_GRAD:
            return Fault.NO_GRAD, f"{name} is an untracked view from {source} and is {how}"
        if cut.origin is Origin.FUNCTION:
            return Fault.FUNCTION, f"{name} is a view returned by {source} and is {how}"
        return Fault.PIECE, f"{name} is a piece from {source} and is {how}"

    def _remedy(self, site: Site) -> Remedy:
        writes = self.found.writes[site.node]
        cuts = _cuts(writes)
        if advice := _needs_a_person(writes):
            return Remedy(advice)
        if remedy := self._rebind(site.node) or self._inherited(writes):
            return remedy
        if any(cut.origin is Origin.FUNCTION for cut in cuts):
            return Remedy(_FUNCTION)
        if any(write.saves for cut in cuts for write in self._staying(cut)):
            return Remedy(_SAVED)
        groups = {cut.site: self._reslice(cut) for cut in cuts}
        if not all(groups.values()):
            return Remedy(_SLICE)
        edits: dict[Path, list[Edit]] = defaultdict(list)
        for place, group in groups.items():
            edits[place.module.path] += group or []
        code = syntax.preview(groups[_culprit(cuts).site] or [])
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
        earlier = [self._rebind(owner.site.node) if owner else None for owner in owners]
        owned = all(earlier) and not any(
            target.owner and time > target.owner.time
            for write in writes
            for target in write.targets
            for time in write.own_saves
        )
        edits = Rebind(writes, owned=owned).edits()
        if not edits:
            return None if edits is None else earlier[0]
        fix = Fix("made the write out of place", {writes[0].site.module.path: edits})
        return Remedy(f"use `{_short(syntax.preview(edits), 100)}`", fix)

    def _is_private(self, writes: list[Write], under_way: frozenset[ast.expr]) -> bool:
        """Whether only the written expression and what comes of it ever see the write."""
        node = writes[0].site.node
        if not any(write.refused for write in writes) or _needs_a_person(writes):
            return False
        if any(w.seen or not w.copyable or w in w.dependents for w in writes):
            return False
        later = {other.site.node for write in writes for other in write.dependents}
        return all(
            other in under_way or self._is_private(self.found.writes[other], under_way | {node})
            for other in later - {node}
        )

    def _inherited(self, writes: list[Write]) -> Remedy | None:
        """The fix of an earlier write, if it leaves this one with no piece to write to."""
        found = None
        for target in (target for write in writes for target in write.targets if target.cuts):
            earlier = sorted((w for w in target.sees if w.targets), key=lambda w: w.time)
            fixes = (self._rebind(w.site.node) for w in earlier if not w.shape_only)
            found = next(filter(None, fixes), None)
            if found is None:
                return None
        return found

    def _staying(self, cut: Cut) -> list[Write]:
        """The faulty writes, to the pieces of a cut or to their base, that stay in place."""
        return [
            write
            for site in self.found.faults
            for write in self.found.writes[site.node]
            if any(other.site == cut.site for other in _cuts([write]))
            and not self._rebind(site.node)
        ]

    def _reslice(self, cut: Cut) -> list[Edit] | None:
        node = cut.site.node
        if node not in self._reslices:
            # Once a base has gained a gradient, torch takes the views made earlier for leaves.
            writes = self._staying(cut)
            lazy = any(
                later.time > first.time and later.refused and not _same_piece(first, later)
                for first in writes
                if first.brings_gradient
                for later in writes
            )
            names = self._names[cut.site.module.statement(node)]
            self._reslices[node] = Reslice(self.found.cuts[node], names, lazy=lazy).edits()
        return self._reslices[node]


def _cuts(writes: list[Write]) -> list[Cut]:
    return [cut for write in writes for cut in write.refused or write.spoiled]


def _same_piece(first: Write, later: Write) -> bool:
    """Whether two writes go to one piece, or else to different tensors altogether."""
    pairs = ((one, other) for one in first.targets for other in later.targets)
    return all(one.path == other.path for one, other in pairs if one.storage is other.storage)


def _culprit(cuts: list[Cut]) -> Cut:
    """The cut to name. Views made with gradients off or in a Function are the harder to mend."""
    return max(cuts, key=lambda cut: (cut.origin is Origin.NO_GRAD, cut.origin is Origin.FUNCTION))


def _needs_a_person(writes: list[Write]) -> str | None:
    cuts = _cuts(writes)
    if any(cut.origin is Origin.NO_GRAD for cut in cuts):
        return _NO_GRAD
    if any(target.leaf for write in writes for target in write.targets):
        return _LEAF
    if any(cut.proof is Proof.NAME for cut in cuts):
        return _INDEX
    return _TUPLE if any(write.into_tuple for write in writes) else None


def _short(code: str, limit: int = 40) -> str:
    return code if len(code) <= limit else f"{code[: limit - 3]}..."
