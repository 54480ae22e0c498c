"""Check the result of the fixes that have a fallback, and turn the faulty ones into that."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from codemods.edits import Edit
from codemods.engine.checking import Checker
from codemods.engine.fixing import Round
from codemods.engine.history import History
from codemods.files.notebook import Notebook
from codemods.findings import Finding, Message, Options, join
from codemods.program.notebooks import sharing_variables
from codemods.program.program import Program
from codemods.program.project import Project
from codemods.rules import all_rules

# These say nothing against a rewrite: an old spelling, and a constant that apex cast too.
_NO_FAULTS = ("AMP008", "AMP009")


def fallbacks(project: Project, options: Options, applied: Round) -> dict[Finding, Finding]:
    """For each finding whose fix must give way to its ``otherwise``, the reason."""
    reasons = {}
    for finding, error in applied.failed.items():
        if _has_fallback(finding):
            at = Finding(error.path, error.line, 1, "", "") if error.line else finding
            cause = f"the change to torch.amp cannot be written: {error.cause}"
            reasons[finding] = _reason(finding, at, cause)
    fixed = list(filter(_has_fallback, applied.fixed))
    for finding in fixed:
        for path, edits in finding.edits.items():
            if doubt := sharing_variables(project, path) or _unknown_cells(project, path, edits):
                reasons[finding] = _reason(finding, finding, doubt)
    reach = {finding: Program(project, finding.edits).paths for finding in fixed}
    for fault in _new_faults(project, options, applied, {p for ps in reach.values() for p in ps}):
        message = join(f"with torch.amp this would be a fault ({fault.code}): ", fault.parts)
        editing = [finding for finding in fixed if fault.path in finding.edits]
        for finding in editing or [finding for finding in fixed if fault.path in reach[finding]]:
            reasons.setdefault(finding, _reason(finding, fault, message))
    return reasons


def _unknown_cells(project: Project, path: Path, edits: Iterable[Edit]) -> str | None:
    """The analysis runs a notebook as plain Python from top to bottom, which may not be true."""
    notebook = project.source(path)
    if not isinstance(notebook, Notebook):
        return None
    imports = ast.Import | ast.ImportFrom | ast.alias
    lines = [edit.node.lineno for edit in edits if not isinstance(edit.node, imports)]
    if magic := next(filter(None, map(notebook.unknown_magic, lines)), None):
        return f"a cell of {path.name} would have to change, and how {magic} runs it is unknown"
    cells = filter(None, map(notebook.cell, lines))
    counts = sorted({(c.number, c.execution_count) for c in cells if c.execution_count})
    for (upper, upper_count), (lower, lower_count) in pairwise(counts):
        if upper_count > lower_count:
            return (
                f"cell {lower} of {path.name} last ran before cell {upper}; for torch.amp, put "
                "the cells in the order in which they run, and run them all again"
            )
    return None


def _has_fallback(finding: Finding) -> bool:
    return finding.fix is not None and finding.fix.otherwise is not None


def _reason(finding: Finding, at: Finding, message: Message) -> Finding:
    assert finding.fix is not None
    assert finding.fix.otherwise is not None
    return Finding(at.path, at.line, at.column, finding.fix.otherwise.reason_code, message)


def _new_faults(
    project: Project, options: Options, applied: Round, paths: set[Path]
) -> Iterator[Finding]:
    """What the AMP rules find only after the fixes, at the lines before them."""
    if not paths:
        return
    trial = project.narrowed(project.targets)
    history = History(trial)
    history.advance(applied.sources)
    after = history.move(history.date(_faults(trial, options, paths)), goal=0)
    before = _faults(project, options, {fault.path for fault in after})
    known = Counter((fault.path, fault.code) for fault in before)
    places = {(fault.path, fault.line, fault.code) for fault in before}
    # A rewrite may move a fault, so they are counted. Those that have not moved go first.
    for fault in sorted(after, key=lambda f: (f.path, f.line, f.code) not in places):
        known[fault.path, fault.code] -= 1
        if known[fault.path, fault.code] < 0:
            yield replace(fault, fix=None)


def _faults(project: Project, options: Options, paths: Iterable[Path]) -> list[Finding]:
    """Whatever rules the user has selected, and whatever ``noqa`` says."""
    rules = [r for c, r in all_rules().items() if c.startswith("AMP") and c not in _NO_FAULTS]
    checker = Checker(project, rules, options._replace(fixing=False))
    return sorted(f for checked in checker.files(paths).values() for f in checked.findings)
