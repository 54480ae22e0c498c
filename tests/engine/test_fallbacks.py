"""A fix that has a fallback is checked, and gives way with the reason."""

import json

import pytest

from codemods.edits import Replace
from codemods.findings import Fix
from tests.files.test_notebooks import notebook
from tests.toy_rules import calls, plan_with

LOOP = """import torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler()
for x in data:
    backward()
    scaler.step(optimizer)
    scaler.update()
"""
SOUND = "scaler.scale(model(x).sum()).backward()"
CLIPS_WHILE_SCALED = f"{SOUND}\ntorch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)"


def offer(monkeypatch, code, otherwise="on_the_shim()", reason_code="APEX002"):
    def plan(project, options):
        for module in map(project.module, sorted(project.targets)):
            for call in calls(module, "backward"):
                statement = module.statement(call)
                edits = {module.path: [Replace(statement, otherwise)]} if otherwise else {}
                fallback = Fix("shim", edits, reason_code=reason_code)
                native = Replace(statement, code if module.path.stem == "a" else "sound()")
                fix = Fix("native", {module.path: [native]}, otherwise=fallback)
                yield module.finding(call, "APEX001", "gone", fix)

    plan_with(monkeypatch, plan)


def run(folder):
    result = folder.run("--select", "APEX", "--format", "json", ".")
    entries = json.loads(result.stdout)
    return result.exit_code, [(e["path"], e["line"], e["code"], e["message"]) for e in entries]


def test_a_sound_fix_is_made(folder, monkeypatch):
    offer(monkeypatch, SOUND)
    folder.write({"a.py": LOOP})
    assert run(folder) == (0, [("a.py", 6, "APEX001", "native")])
    assert folder.read("a.py") == LOOP.replace("backward()", SOUND)


@pytest.mark.parametrize(
    ("code", "cause"), [(CLIPS_WHILE_SCALED, "(AMP001)"), ("nonlocal x", "would not compile")]
)
def test_a_faulty_fix_gives_way_and_stops_no_other(folder, monkeypatch, code, cause):
    offer(monkeypatch, code)
    folder.write({"a.py": LOOP, "b.py": "backward()\n"})
    status, entries = run(folder)
    assert status == 0
    assert folder.read("a.py") == LOOP.replace("backward()", "on_the_shim()")
    assert folder.read("b.py") == "sound()\n"
    [(_, line, _, reason)] = [entry for entry in entries if entry[2] == "APEX002"]
    assert cause in reason
    assert line in (6, 7)


def test_a_fault_that_was_there_before_holds_nothing_back(folder, monkeypatch):
    offer(monkeypatch, "one()\ntwo()")
    faulty = LOOP.replace("backward()", CLIPS_WHILE_SCALED.replace("\n", "\n    "))
    folder.write({"a.py": f"backward()\n{faulty}"})
    assert folder.flagged("--select", "AMP001") == ["a.py"]
    assert run(folder) == (0, [("a.py", 1, "APEX001", "native")])


@pytest.mark.parametrize(("reason_code", "status"), [("APEX002", 0), ("APEX001", 1)])
def test_an_empty_fallback_leaves_the_code_and_says_why(folder, monkeypatch, reason_code, status):
    offer(monkeypatch, CLIPS_WHILE_SCALED, None, reason_code)
    folder.write({"a.py": LOOP})
    code, [entry] = run(folder)
    assert (code, entry[2]) == (status, reason_code)
    assert folder.read("a.py") == LOOP


@pytest.mark.parametrize(("counts", "made"), [((1, 2), "new()"), ((2, 1), "on_the_shim()")])
def test_cells_must_have_run_in_their_order(folder, monkeypatch, counts, made):
    def plan(project, options):
        module = project.module(project.root / "a.ipynb")
        nodes = calls(module, "backward")
        native, shim = ([Replace(n, c) for n in nodes] for c in ("new()", "on_the_shim()"))
        fix = Fix("native", {module.path: native}, otherwise=Fix("shim", {module.path: shim}))
        return [module.finding(nodes[0], "APEX001", "gone", fix)]

    plan_with(monkeypatch, plan)
    folder.write({"a.ipynb": notebook("backward()", "backward()", counts=counts)})
    assert run(folder)[0] == 0
    assert folder.read("a.ipynb") == notebook(made, made, counts=counts)
