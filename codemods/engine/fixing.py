"""Apply one round of fixes in memory: each whole or not at all, whatever the others do."""

from __future__ import annotations

import ast
import importlib
import symtable
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from codemods.edits import Append, Edit, Insert, Wrap
from codemods.files.source import Source
from codemods.findings import FileError, Finding, Options, blamed_on
from codemods.program.module import Module
from codemods.program.project import Project


class Round(NamedTuple):
    fixed: list[Finding]
    #: Fixes that compete with one in ``fixed``. They must be worked out again from the new text.
    postponed: list[Finding]
    failed: dict[Finding, FileError]
    sources: list[Source]


def apply(project: Project, findings: Iterable[Finding], options: Options) -> Round:
    """Make the fixes that lie within the project's targets. The project is left as it is."""
    fixable = (f for f in findings if f.edits and project.targets.issuperset(f.edits))
    accepted, postponed = _without_rivals(project, fixable)
    result = Round(fixed=[], postponed=postponed, failed={}, sources=[])
    groups = connected(finding.edits for finding in accepted)
    batches: dict[frozenset[Path], list[Finding]] = defaultdict(list)
    for finding in accepted:
        batches[groups[min(finding.edits)]].append(finding)
    for batch in batches.values():
        _apply_batch(project, options, batch, result)
    return result


def connected(sets: Iterable[Collection[Path]]) -> dict[Path, frozenset[Path]]:
    """For each path, all that it is tied to when sets that overlap are joined."""
    groups: dict[Path, frozenset[Path]] = {}
    for paths in sets:
        joined = frozenset(paths).union(*{groups[path] for path in paths if path in groups})
        groups.update(dict.fromkeys(joined, joined))
    return groups


def _without_rivals(
    project: Project, findings: Iterable[Finding]
) -> tuple[list[Finding], list[Finding]]:
    """Split off each fix that would destroy, or be lost in, what an earlier one edits."""
    taken: dict[ast.AST, set[Edit]] = defaultdict(set)
    needed: dict[ast.AST, set[Edit]] = defaultdict(set)
    accepted, postponed = [], []
    for finding in findings:
        claims = [
            (edit, *_footprint(project.module(path), edit))
            for path, edits in finding.edits.items()
            for edit in edits
        ]
        own = {edit for edit, _, _ in claims}
        if any(
            any(not needed[node] <= own for node in takes)
            or any(not taken[node] <= own for node in needs)
            for _, takes, needs in claims
        ):
            postponed.append(finding)
            continue
        accepted.append(finding)
        for edit, takes, needs in claims:
            for register, nodes in ((taken, takes), (needed, needs)):
                for node in nodes:
                    register[node].add(edit)
    return accepted, postponed


def _footprint(module: Module, edit: Edit) -> tuple[list[ast.AST], list[ast.AST]]:
    """The nodes that an edit does away with or moves, and those that must be there for it."""
    around = list(module.ancestors(edit.node))
    if isinstance(edit, Insert):
        return [], around  # Its place is there even when its statement goes.
    nodes: list[ast.AST] = [edit.node]
    if isinstance(edit, Wrap):
        block = module.block(edit.node)
        nodes = [*block[block.index(edit.node) : block.index(edit.last) + 1]]
    return [] if isinstance(edit, Append) else nodes, [*nodes, *around]


def _apply_batch(project: Project, options: Options, batch: list[Finding], result: Round) -> None:
    """Try the fixes of one group of files together, and if that fails leave out the faulty."""
    outcome = _attempt(project, options, batch)
    if isinstance(outcome, FileError):
        result.failed.update(_culprits(project, options, batch, outcome))
        batch = [finding for finding in batch if finding not in result.failed]
        # If each works alone but they clash, some go first and the others are worked out anew.
        while isinstance(outcome := _attempt(project, options, batch), FileError):
            half = len(batch) // 2
            result.postponed.extend(batch[half:])
            batch = batch[:half]
    result.fixed.extend(batch)
    result.sources.extend(outcome)


def _culprits(
    project: Project, options: Options, batch: list[Finding], error: FileError
) -> dict[Finding, FileError]:
    if len(batch) == 1:
        return {batch[0]: error}
    found = {}
    for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
        if isinstance(outcome := _attempt(project, options, half), FileError):
            found.update(_culprits(project, options, half, outcome))
    return found


def _attempt(
    project: Project, options: Options, batch: Sequence[Finding]
) -> list[Source] | FileError:
    edits: dict[Path, list[Edit]] = defaultdict(list)
    for finding in batch:
        for path, group in finding.edits.items():
            edits[path] += group
    try:
        sources = [
            _rewritten(project, options, path, group) for path, group in edits.items() if group
        ]
    except FileError as error:
        return error
    changed = [source for source in sources if source.text != project.source(source.path).text]
    return FileError(batch[0].path, "it would change nothing") if batch and not changed else changed


def _rewritten(project: Project, options: Options, path: Path, edits: Sequence[Edit]) -> Source:
    rewrite = importlib.import_module("codemods.rewrite")  # libcst is slow to import.
    module = project.module(path)
    with blamed_on(path, "the rewrite"):
        source = module.source.with_text(rewrite.apply(module, edits, options.line_length))
        _verify(module.source, source, edits[0].node.lineno)
    return source


def _verify(before: Source, after: Source, line: int) -> None:
    after.encode()
    try:
        after.parse()
    except FileError as error:
        raise FileError(after.path, "the rewritten code would not parse", line) from error
    # The compiler knows more rules than the parser: where `global` and `__future__` may stand.
    if (complaint := _compile_error(after)) and not _compile_error(before):
        raise FileError(after.path, f"the rewritten code would not compile: {complaint}", line)


def _compile_error(source: Source) -> str | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            symtable.symtable(source.text, "", "exec")
    except SyntaxError as error:
        return error.msg
    return None
