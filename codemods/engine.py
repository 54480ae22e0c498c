"""Run the rules over one project, and apply their fixes in memory."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from codemods.analysis.project import Project
from codemods.edits import Edit, Remove, Replace, Unwrap
from codemods.model import FileError, Finding, Options, Rule
from codemods.source import Source

# One fix can uncover or hold back another, so fixing repeats until nothing changes.
_MAX_ROUNDS = 10


@dataclass
class Result:
    fixed: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    remaining: list[Finding] = field(default_factory=list)
    errors: dict[Path, FileError] = field(default_factory=dict)
    #: For each changed file, its source before and after.
    changes: dict[Path, tuple[Source, Source]] = field(default_factory=dict)


def check(project: Project, rules: Sequence[Rule], options: Options) -> Result:
    result = Result()
    result.remaining = _findings(project, project.targets, rules, options, result)
    return result


def migrate(project: Project, rules: Sequence[Rule], options: Options) -> Result:
    from codemods import migration

    result = Result()
    if any(rule.code == "APEX001" for rule in rules):
        _apply(project, migration.plan(project, options), result)
    for _ in range(_MAX_ROUNDS):
        result.remaining = _findings(project, project.targets, rules, options, result)
        if not _apply(project, result.remaining, result):
            break
    return result


def _findings(
    project: Project, paths: Iterable[Path], rules: Sequence[Rule], options: Options, result: Result
) -> list[Finding]:
    found: list[Finding] = []
    for path in sorted(paths):
        try:
            text = project.source(path).text
            for rule in rules:
                if rule.check and all(re.search(trigger, text) for trigger in rule.triggers):
                    found += rule.check(project.module(path), options)
        except FileError as error:
            result.errors[path] = error
    return sorted(set(found))


def _apply(project: Project, findings: Iterable[Finding], result: Result) -> bool:
    """Apply every fix that does not compete for a node with an earlier one."""
    from codemods import rewrite

    edits: dict[Path, list[Edit]] = defaultdict(list)
    claims: dict[ast.AST, Edit] = {}
    accepted = []
    for finding in findings:
        if finding.fix is None or not project.targets.issuperset(finding.fix.edits):
            continue
        wanted = [edit for group in finding.fix.edits.values() for edit in group]
        exclusive = {e.node: e for e in wanted if isinstance(e, Remove | Replace | Unwrap)}
        if all(claims.get(node, edit) == edit for node, edit in exclusive.items()):
            claims.update(exclusive.items())
            accepted.append((finding, finding.fix))
            for path, group in finding.fix.edits.items():
                edits[path] += group
    try:
        modules = [project.module(path) for path in edits]
        sources = [m.source.with_text(rewrite.apply(m, edits[m.path])) for m in modules]
        for source in sources:
            source.parse()
    except FileError as error:
        result.errors[error.path] = error
        return False
    for source in sources:
        before = result.changes.get(source.path, [project.source(source.path)])[0]
        result.changes[source.path] = before, source
        project.update(source)
    for finding, fix in accepted:
        result.fixed.append(finding)
        result.notes += fix.notes
    return bool(sources)
