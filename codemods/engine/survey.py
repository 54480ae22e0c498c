"""Run the rules over many files, on all cores when that pays."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from codemods.engine import noqa
from codemods.files.source import Source
from codemods.findings import FileError, Finding, Fix, Options, blamed_on
from codemods.program.program import Program
from codemods.program.project import Project
from codemods.program.search import Trigger, as_test
from codemods.rules import Rule

# A worker costs about as much to start as this many files do to check.
FILES_PER_WORKER = 200


class Pace(NamedTuple):
    """How to get through the files. It has no bearing on the result."""

    jobs: int = 1
    #: Called once for each target.
    advance: Callable[[], None] = lambda: None


class Checked(NamedTuple):
    """What the rules say about one file."""

    path: Path
    findings: Sequence[Finding] = ()
    error: FileError | None = None
    #: Where the rules looked. If nowhere, the result holds for every copy of the file.
    reads: frozenset[Path] = frozenset()


class Survey:
    def __init__(self, project: Project, rules: Sequence[Rule], options: Options) -> None:
        self.project, self.rules, self.options = project, rules, options
        #: Rules share triggers, and most files fail every first one.
        self._first_triggers = {rule.triggers[0] for rule in rules if rule.check and rule.triggers}
        self._has_untriggered = any(rule.check and not rule.triggers for rule in rules)
        #: A repository often holds several copies of a library.
        self._rules_for: dict[Hashable, list[Rule]] = {}

    def targets(self, pace: Pace) -> dict[Path, Checked]:
        paths = sorted(self.project.targets, key=str)
        return {checked.path: checked for checked in self.run(paths, *pace)}

    def run(
        self, paths: Sequence[Path], jobs: int = 1, advance: Callable[[], None] = lambda: None
    ) -> Iterator[Checked]:
        """Results in the order of ``paths``. A fix that a worker found comes without its edits."""
        done: dict[Path, Checked] = {}
        count = min(jobs, len(paths) // FILES_PER_WORKER)
        elsewhere = self._in_workers(paths, count) if count > 1 else ()
        for checked in chain(elsewhere, (self.file(path) for path in paths if path not in done)):
            done[checked.path] = checked
            advance()
        return (done[path] for path in paths)

    def file(self, path: Path) -> Checked:
        try:
            with blamed_on(path, "the search for candidates"):
                source = self.project.source(path)
                content = _content(source)
                if (rules := self._rules_for.get(content)) is None:
                    rules = self._rules_for[content] = self._triggered(source.text)
        except FileError as error:
            return Checked(path, error=error)
        if not rules:
            return Checked(path)
        self.project.reads.clear()
        return self._run_rules(path, rules)

    def _run_rules(self, path: Path, rules: Sequence[Rule]) -> Checked:
        project = self.project
        program = Program(project, [path])
        found: list[Finding] = []
        errors: list[FileError] = []
        for rule in rules:
            assert rule.check is not None
            try:
                with blamed_on(path, rule.code):
                    module = program.add(project.module(path))
                    found += list(rule.check(module, program, self.options))
            except FileError as error:
                errors.append(error)
        found = [finding for finding in found if not is_silenced(project, finding)]
        project.release(keep=[edited for f in found if f.fix for edited in f.fix.edits])
        return Checked(path, found, errors[0] if errors else None, frozenset(project.reads))

    def _triggered(self, text: str) -> list[Rule]:
        answers = {trigger: as_test(trigger)(text) for trigger in self._first_triggers}
        if not (self._has_untriggered or any(answers.values())):
            return []

        def holds(trigger: Trigger) -> object:
            if trigger not in answers:
                answers[trigger] = as_test(trigger)(text)
            return answers[trigger]

        return [rule for rule in self.rules if rule.check and all(map(holds, rule.triggers))]

    def _in_workers(self, paths: Sequence[Path], count: int) -> Iterator[Checked]:
        """Results in any order, and only some of them if the workers fail."""
        from codemods.engine import workers

        numbers = range(len(paths))
        copies = self._prepare(paths) if workers.are_forked() else dict.fromkeys(numbers, ())
        task = partial(self._portable, paths)
        with suppress(*workers.FAILURES), workers.started(count, task) as results:
            in_doubt: list[int] = []
            for first, checked in zip(copies, results(list(copies)), strict=True):
                if checked:
                    in_doubt += copies[first]
                    yield checked
                else:
                    yield from (Checked(paths[number]) for number in (first, *copies[first]))
            for number, checked in zip(in_doubt, results(in_doubt), strict=True):
                yield checked or Checked(paths[number])

    def _prepare(self, paths: Sequence[Path]) -> Mapping[int, Sequence[int]]:
        """Do once what each forked worker would do again: import the analysis, read every file.

        Gives the number of each file that is the first with its content, and those of its copies.
        """
        alike: dict[Hashable, list[int]] = {}
        for number, path in enumerate(paths):
            try:
                alike.setdefault(_content(self.project.source(path)), []).append(number)
            except FileError:
                alike[path] = [number]
        return {first: copies for first, *copies in alike.values()}

    def _portable(self, paths: Sequence[Path], number: int) -> Checked | None:
        """Paths are slow to pickle, and of most files there is nothing to say."""
        checked = self.file(paths[number])
        if not (checked.findings or checked.error or checked.reads):
            return None
        # Edits point at nodes of this process's trees, which mean nothing to the parent.
        bare = [replace(f, fix=f.fix and Fix(f.fix.summary, {})) for f in checked.findings]
        return checked._replace(findings=bare)


def _content(source: Source) -> Hashable:
    """What the copies of a file have in common."""
    return source.path.suffix, source.text, source.defect


def is_silenced(project: Project, finding: Finding) -> bool:
    try:
        return noqa.silences(project.source(finding.path), finding)
    except FileError:
        return False


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
