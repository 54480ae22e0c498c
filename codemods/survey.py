"""Run the rules over many files, on all cores when that pays."""

from __future__ import annotations

import importlib
import os
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from codemods import analysis, heap, limits, noqa
from codemods.analysis.project import Project
from codemods.model import FileError, Finding, Fix, Options, Rule, Trigger, as_test, blamed_on

# A worker costs about as much to start as this many files do to check.
FILES_PER_WORKER = 200
# Neighbours import the same modules, so a worker takes a run of them.
_BATCH = 100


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
    #: The files that the rules looked into.
    reads: frozenset[Path] = frozenset()


class Survey:
    def __init__(self, project: Project, rules: Sequence[Rule], options: Options) -> None:
        self.project, self.rules, self.options = project, rules, options
        #: Rules share triggers, and most files fail every first one.
        self._first_triggers = {rule.triggers[0] for rule in rules if rule.check and rule.triggers}
        self._has_untriggered = any(rule.check and not rule.triggers for rule in rules)
        #: Triggers see only the text, and a repository often holds several copies of a library.
        self._rules_for: dict[str, list[Rule]] = {}

    def targets(self, pace: Pace) -> dict[Path, Checked]:
        checked = {}
        for file in self.run(sorted(self.project.targets, key=str), pace.jobs):
            checked[file.path] = file
            pace.advance()
        return checked

    def run(self, paths: Sequence[Path], jobs: int = 1) -> Iterator[Checked]:
        """Results in the order of ``paths``. A fix that a worker found comes without its edits."""
        workers = min(jobs, len(paths) // FILES_PER_WORKER)
        return self._in_workers(paths, workers) if workers > 1 else map(self.file, paths)

    def file(self, path: Path) -> Checked:
        try:
            with blamed_on(path, "the search for candidates"):
                text = self.project.source(path).text
                if (rules := self._rules_for.get(text)) is None:
                    rules = self._rules_for[text] = self._triggered(text)
        except FileError as error:
            return Checked(path, error=error)
        if not rules:
            return Checked(path)
        self.project.reads.clear()
        if self._is_screened_out(path, rules):
            self.project.release(keep=())
            return Checked(path, reads=frozenset(self.project.reads))
        return self._run_rules(path, rules)

    def _is_screened_out(self, path: Path, rules: Sequence[Rule]) -> bool:
        screens = {rule.screen for rule in rules}
        if None in screens:
            return False
        try:
            sketch = self.project.sketches.module(path)
            return not any(screen(sketch) for screen in filter(None, screens))
        except Exception:
            return False  # The rules will meet the same error, and say where.

    def _run_rules(self, path: Path, rules: Sequence[Rule]) -> Checked:
        project = self.project
        found: list[Finding] = []
        errors: list[FileError] = []
        for rule in rules:
            assert rule.check is not None
            try:
                with blamed_on(path, rule.code):
                    found += list(rule.check(project.module(path), self.options))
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
        import multiprocessing
        from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

        if multiprocessing.get_start_method() == "fork":
            self._prepare(paths)
        done = 0
        try:
            pool = ProcessPoolExecutor(count, initializer=_start, initargs=(self, paths))
            try:
                # Paths are slow to pickle, and of most files there is nothing to say.
                batches = (slice(start, start + _BATCH) for start in range(0, len(paths), _BATCH))
                for checked in chain.from_iterable(pool.map(_check, batches)):
                    yield checked or Checked(paths[done])
                    done += 1
            finally:
                pool.shutdown(cancel_futures=True)
        except (BrokenExecutor, NotImplementedError, OSError):
            # Some sandboxes allow no processes, and a worker may be killed for its memory.
            yield from map(self.file, paths[done:])

    def _prepare(self, paths: Sequence[Path]) -> None:
        """Do once what each forked worker would do again: import the analysis, read every file."""
        for part in pkgutil.walk_packages(analysis.__path__, f"{analysis.__name__}."):
            importlib.import_module(part.name)
        for path in paths:
            with suppress(FileError):
                self.project.source(path)


def is_silenced(project: Project, finding: Finding) -> bool:
    try:
        return noqa.silences(project.source(finding.path), finding)
    except FileError:
        return False


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


# Set in worker processes only.
_survey: Survey
_paths: Sequence[Path]


def _start(survey: Survey, paths: Sequence[Path]) -> None:
    import signal
    import threading

    global _survey, _paths
    _survey, _paths = survey, paths
    heap.tune()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """If the parent is killed, a worker would wait for its next task for ever."""
    from multiprocessing import parent_process

    if parent := parent_process():
        parent.join()
        os._exit(1)


def _check(batch: slice) -> list[Checked | None]:
    with limits.room_to_recurse():
        return [_portable(_survey.file(path)) for path in _paths[batch]]


def _portable(checked: Checked) -> Checked | None:
    if not (checked.findings or checked.error or checked.reads):
        return None
    # Edits point at nodes of this process's trees, which mean nothing to the parent.
    bare = [replace(f, fix=f.fix and Fix(f.fix.summary, {})) for f in checked.findings]
    return checked._replace(findings=bare)
