"""Rounds of fixes, failures, noqa comments and workers."""

import ast
import gc
import multiprocessing
import pickle
import weakref
from concurrent import futures
from functools import partial

import pytest

from codemods.edits import Insert, Remove, Replace
from codemods.engine import checking, discovery, workers
from codemods.engine import passes as engine
from codemods.files.source import Source
from codemods.findings import Finding, Fix, Options, Place
from codemods.program.project import Project
from codemods.rules import Rule
from tests.toy_rules import PAIR, RULES, calls, plan_with


def migrate(folder, files, *extra, **options):
    folder.write(files)
    [project] = discovery.projects([folder.path])
    rules = [*RULES, *(Rule(f"MORE{n}", "", "", (), check) for n, check in enumerate(extra))]
    return engine.migrate(project, rules, Options(), **options)


def texts(result):
    return {path.name: after.text for path, (_, after) in result.changes.items()}


def replacing(name, code):
    def check(module, program, options):
        for call in calls(module, name):
            fix = Fix("done", {module.path: [Replace(module.statement(call), code)]})
            yield module.finding(call, "MORE", name, fix)

    return check


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("1 +", "libcst cannot handle"),
        ("x = 1" + " + 1" * 1001, "would not parse"),
        ("x()", "would change nothing"),
        ("from __future__ import nothing", "would not compile"),
        ("x = '日本'", "cannot be written in"),
    ],
    ids=range(5),
)
def test_a_failing_fix_stops_no_other(folder, code, cause):
    text = "# coding: latin-1\nx()\nold()\nold()\n"
    result = migrate(folder, {"a.py": text}, replacing("x", code))
    assert texts(result) == {"a.py": text.replace("old", "new")}
    [error] = result.errors.values()
    assert cause in error.cause
    assert error.line == 2
    assert [finding.message for finding in result.remaining] == ["x"]


def test_a_plan_that_fails_in_one_file_changes_neither(folder, monkeypatch):
    def plan(project, options):
        a, b = (project.module(project.root / name) for name in ("a.py", "b.py"))
        edits = {a.path: [Remove(a.tree.body[0])], b.path: [Insert(b.tree.body[0], "1 +")]}
        return [Finding(a.path, 1, 1, "APEX001", "gone", Fix("native", edits))]

    plan_with(monkeypatch, plan)
    folder.write({"a.py": "from apex import amp\n", "b.py": "x()\n", "c.py": "old()\n"})
    before = folder.snapshot()
    result = folder.run(".")
    assert result.exit_code == 2
    assert "b.py:1: error: the fix for APEX001 was not made" in result.stderr
    assert folder.snapshot() == {**before, "c.py": b"new()\n"}


def test_fixes_that_never_end_are_withdrawn(folder):
    result = migrate(folder, {"a.py": "x()\n", "b.py": "old()\n"}, replacing("x", "y()\nx()"))
    assert texts(result) == {"b.py": "new()\n"}
    assert [finding.code for finding in result.fixed] == ["TEST001"]
    assert [(finding.line, finding.message) for finding in result.remaining] == [(1, "x")]
    assert "coming to an end" in str(*result.errors.values())


def test_places_in_a_message_follow_their_code_and_its_text_stays(folder):
    def point(module, program, options):
        for call in calls(module, "here"):
            places = module.place(call), ", ", Place(module.path.with_name("other.py"), 1)
            yield module.finding(call, "MORE", ("line 3 is ", *places))

    files = {**PAIR, "main.py": "import other\nhere()\npair()\n"}
    [finding] = migrate(folder, files, point, as_written=False).remaining
    assert (finding.line, finding.message) == (2, "line 3 is line 2, line 1 of other.py")


def test_a_rule_that_crashes_stops_no_other(folder):
    result = migrate(folder, {"a.py": "old()\n"}, lambda module, program, options: 1 / 0)
    assert texts(result) == {"a.py": "new()\n"}
    assert "a bug in amp-migrate stopped MORE0: ZeroDivision" in str(*result.errors.values())


def test_a_fix_inside_a_replaced_statement_is_not_counted(folder):
    result = migrate(folder, {"a.py": "x(old())\n"}, replacing("x", "y()"))
    assert texts(result) == {"a.py": "y()\n"}
    assert [finding.code for finding in result.fixed] == ["MORE"]


def test_a_fix_that_waited_gets_its_turn(folder):
    result = migrate(folder, {"a.py": "begin()\nold()\nend()\nbad()\n"})
    assert texts(result) == {"a.py": "with guard:\n    begun()\n    new()\n    end()\nbad()\n"}
    assert [(finding.line, finding.code) for finding in result.remaining] == [(5, "TEST002")]


def test_a_later_round_checks_only_what_could_have_changed(folder):
    seen = []

    def watch(module, program, options):
        seen.append(module.path.name)
        if module.path.name == "reader.py":
            other = program.project.module(module.path.with_name("a.py"))
            if calls(other, "new"):
                yield module.finding(module.tree.body[0], "MORE", "a.py has changed")

    result = migrate(folder, {"a.py": "old()", "reader.py": "import a", "idle.py": "x"}, watch)
    assert sorted(seen) == ["a.py", "a.py", "idle.py", "reader.py", "reader.py"]
    assert [finding.message for finding in result.remaining] == ["a.py has changed"]


def test_modules_are_freed_but_pending_fixes_stay_valid(folder, monkeypatch):
    monkeypatch.setattr(Project, "_RECENT_MODULES", 1)
    modules, alive = [], []

    def watch(module, program, options):
        gc.collect()
        modules.append(weakref.ref(module))
        alive.append(sum(reference() is not None for reference in modules))
        return []

    result = migrate(folder, {**PAIR, **{f"z{n}.py": "x" for n in range(8)}}, watch)
    assert max(alive) <= 4
    assert texts(result)["other.py"] == "partnered()\n"


@pytest.mark.parametrize(
    ("text", "is_silent"),
    [
        ("old()  # noqa: TEST001", True),
        ("old()  # NOQA:E501,TEST001 because", True),
        ("old()  # type: ignore # noqa: E501 TEST", True),
        ("old()  # noqa", True),
        ("old(  # noqa: TEST001\n)", True),
        ("old() + \\\n    1  # noqa: TEST001", True),
        ("old('''\n''')  # noqa: TEST001", True),
        ("old() + \\\r\n    1  # noqa: TEST001\r\n", True),
        ("x = 1\rold()  # noqa: TEST001\r", True),
        ("old()  # noqa: TEST002, E501", False),
        ("old()  # noqa: T", False),
        ("old()\nx = 'a'  # noqa: TEST001", False),
        ("old()  # noqa: E501 - see the test", False),
        ("old('# noqa: TEST001')", False),
        ("# noqa: TEST001\nold()", False),
    ],
)
def test_noqa_silences_a_finding_and_its_fix(folder, text, is_silent):
    folder.write({"a.py": text})
    assert folder.flagged() == ([] if is_silent else ["a.py"])
    assert folder.run(".").exit_code == 0
    assert (folder.read("a.py") == text) == is_silent


def test_a_bare_noqa_does_not_hide_apex(folder):
    folder.write({"a.py": "from apex import amp  # noqa\n"})
    assert folder.flagged() == ["a.py"]


def edit_that_workers_must_see(project, options):
    module = project.module(project.root / "0/3.py")
    fix = Fix("native", {module.path: [Insert(module.tree.body[0], "bad()")]})
    return [Finding(module.path, 1, 1, "APEX001", "gone", fix)]


def many_files():
    bodies = ["old()\n", "bad()\n", "old(\n", "x\n", "begin()\nold()\nend()\n"]
    return {**PAIR, **{f"{n // 7}/{n}.py": bodies[n % 5] for n in range(30)}}


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_workers_give_the_same_output(folder, monkeypatch, method):
    pools = []

    def pool(*arguments, real=futures.ProcessPoolExecutor, **options):
        pools.append(real(*arguments, mp_context=multiprocessing.get_context(method), **options))
        return pools[-1]

    monkeypatch.setattr(futures, "ProcessPoolExecutor", pool)
    plan_with(monkeypatch, edit_that_workers_must_see)
    monkeypatch.setattr(checking, "FILES_PER_WORKER", 4)
    monkeypatch.setattr(workers, "_BATCH", 3)
    folder.write(many_files())
    alone, together = (folder.run("--diff", "--jobs", jobs, ".") for jobs in (1, 2))
    assert len(pools) == 1
    assert "also 0/3.py:1:1" in together.stderr
    assert (together.stdout, together.stderr) == (alone.stdout, alone.stderr)


def test_a_machine_without_processes_still_works(folder, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError("no semaphores")

    monkeypatch.setattr(futures, "ProcessPoolExecutor", refuse)
    monkeypatch.setattr(checking, "FILES_PER_WORKER", 4)
    folder.write(many_files())
    run = partial(folder.run, "check", "--jobs")
    assert run(2).output == run(1).output


def test_a_project_travels_with_its_edits_and_without_its_trees(folder):
    folder.write({"a.py": "on_disk\n"})
    [project] = discovery.projects([folder.path])
    path = folder.path / "a.py"
    project.update(Source(path, "edited\n"))
    project.module(path)
    data = pickle.dumps(project)
    assert b"ast" not in data.replace(bytes(folder.path), b"")
    assert ast.unparse(pickle.loads(data).module(path).tree) == "edited"
