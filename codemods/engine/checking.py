"""Run rules over the files of a project."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TypeAlias

from codemods.findings import FileError, Finding, Fix, Options, blamed_on, join
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.program.project import Project
from codemods.rules import Rule

# A worker costs about as much to start as this many files do to check.
FILES_PER_WORKER = 100
#: Takes the number of files that were just checked, which is 0 while other work goes on.
Progress: TypeAlias = Callable[[int], None]


class Checked(NamedTuple):
    """What the rules say, before ``noqa`` comments are applied."""

    findings: Sequence[Finding] = ()
    errors: Sequence[FileError] = ()


class Checker(NamedTuple):
    project: Project
    rules: Sequence[Rule]
    options: Options

    def files(
        self, paths: Iterable[Path], jobs: int = 1, progress: Progress = lambda done: None
    ) -> dict[Path, Checked]:
        """With several ``jobs``, a fix may come without its edits: see ``lacks_edits``."""
        paths = sorted(paths)
        done: dict[Path, Checked] = {}
        from_workers: Iterable[tuple[Path, Checked]] = ()
        if (count := min(jobs, len(paths) // FILES_PER_WORKER)) > 1:
            workers = importlib.import_module("codemods.engine.workers")
            from_workers = workers.results(partial(_without_edits, self), paths, count)
        rest = ((path, self.file(path)) for path in paths if path not in done)
        for path, checked in chain(from_workers, rest):
            done[path] = checked
            progress(1)
        return done

    def file(self, path: Path) -> Checked:
        """Run the rules that check one file. A file that concerns any rule must parse."""
        try:
            with blamed_on(path, "reading it"):
                text, original = self.project.source(path).text, self.project.original(path)
                rules = [rule for rule in self.rules if not rule.tidy and rule.concerns(text)]
                rules += (
                    r for r in self.rules if r.tidy and original and r.concerns(original.text)
                )
                if not rules:
                    return Checked()
                program = Program(self.project, [path])
                module = program.add(self.project.module(path))
        except FileError as error:
            return Checked(errors=[error])
        checks = {r.code: partial(r.check, module, program) for r in rules if r.check}
        if original and any(rule.tidy for rule in rules):
            before = Module(original)
            checks |= {r.code: partial(r.tidy, before, module, program) for r in rules if r.tidy}
        findings, errors = self._run(path, checks)
        unasked = {rule.code for rule in rules if rule.only_reports}
        return Checked([self._withheld(f) if f.code in unasked else f for f in findings], errors)

    def _withheld(self, finding: Finding) -> Finding:
        offer = f"; --select {finding.code} makes the fix, which changes how the script trains"
        parts = join(finding.parts, offer) if finding.fix and self.options.fixing else finding.parts
        return replace(finding, parts=parts, fix=None)

    def program(self) -> Checked:
        """Run the rules that check the whole program."""
        checks = {
            rule.code: partial(rule.check_program, Program(self.project, seeds))
            for rule in self.rules
            if rule.check_program and (seeds := self._concerned(rule))
        }
        return self._run(self.project.root, checks)

    def _concerned(self, rule: Rule) -> list[Path]:
        sources = self.project.readable(sorted(self.project.targets))
        return [source.path for source in sources if rule.concerns(source.text)]

    def _run(
        self, path: Path, checks: Mapping[str, Callable[[Options], Iterable[Finding]]]
    ) -> Checked:
        found: list[Finding] = []
        errors = []
        for code, check in checks.items():
            try:
                with blamed_on(path, code):
                    found += list(check(self.options))
            except FileError as error:
                errors.append(error)
        fixes = (fix for f in found if f.fix for fix in (f.fix, f.fix.otherwise) if fix)
        self.project.release(keep=[edited for fix in fixes for edited in fix.edits])
        return Checked(found, errors)


def _without_edits(checker: Checker, path: Path) -> Checked:
    """Edits point at nodes of a worker's trees, which mean nothing to its parent."""
    findings, errors = checker.file(path)
    return Checked([replace(f, fix=f.fix and Fix(f.fix.summary, {})) for f in findings], errors)


def lacks_edits(checked: Checked) -> bool:
    """Whether it came from a worker, and the file must be checked again here to be fixed."""
    return any(finding.fix and not finding.edits for finding in checked.findings)


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
