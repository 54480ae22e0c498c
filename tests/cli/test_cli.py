"""The commands, their streams and their exit statuses."""

import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from codemods.edits import Insert, Replace
from codemods.engine import checking, discovery
from codemods.engine import passes as engine
from codemods.findings import Finding, Fix, Options
from codemods.report import reference
from codemods.rules import Rule, all_rules
from tests.toy_rules import PAIR, plan_with

COMMAND = [sys.executable, "-c", "from codemods.cli import main; main()"]
APEX = "from apex import amp\n"


def test_check_prints_sorted_findings_and_changes_nothing(folder):
    folder.write({"b.py": "old()\n", "a.py": "é = 1; bad()\nold()\n"})
    before = folder.snapshot()
    result = folder.run("check")
    assert result.stdout.splitlines() == [
        "a.py:1:8: TEST002 bad() is bad",
        "a.py:2:1: TEST001 old() is old",
        "b.py:1:1: TEST001 old() is old",
    ]
    assert result.stderr == "Checked 2 files, 3 findings.\n"
    assert folder.snapshot() == before


@pytest.mark.parametrize(
    ("code", "check", "diff", "write"),
    [
        ("fine()", 0, 0, 0),
        ("old()", 1, 1, 0),
        ("old(); bad()", 1, 1, 1),
        ("old(", 2, 2, 2),
        ("of_no_interest(", 0, 0, 0),
    ],
)
def test_exit_status(folder, code, check, diff, write):
    folder.write({"a.py": code})
    statuses = [folder.run(*mode, ".").exit_code for mode in (["check"], ["--diff"], [])]
    assert statuses == [check, diff, write]


def test_no_files_is_clean(folder):
    assert folder.run(".").exit_code == 0
    assert folder.run("check", "--format", "json").stdout == "[]\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a file or folder"),
        ([".", "gone.py"], "'gone.py' does not exist"),
        ([".", "-"], "as the only PATH"),
        (["--select", "TEST01", "."], "did you mean 'TEST0"),
        (["--to", "shin", "."], "did you mean 'shim'"),
        (["--device-type", "cuda:0", "."], "such as cuda or cpu"),
        (["--target-torch", "new", "."], "such as 1.13"),
        (["--target-torch", "1.4", "."], "came with 1.6"),
        (["--dtype", "bfloat16", "."], "only applies with --add-amp"),
        (["explain", "APEX01"], "did you mean 'APEX00"),
    ],
)
def test_wrong_usage_changes_nothing(folder, arguments, message):
    folder.write({"a.py": "old()\n"})
    result = folder.run(*arguments)
    assert result.exit_code == 2
    assert message in result.stderr
    assert folder.read("a.py") == "old()\n"


@pytest.mark.parametrize(
    ("arguments", "codes"),
    [
        (["--select", "TEST001"], ["TEST001"]),
        (["--select", "test001,APEX", "--select", "TEST002"], ["APEX001", "TEST001", "TEST002"]),
        (["--ignore", "TEST"], ["APEX001"]),
        (["--select", "TEST", "--ignore", "TEST001"], ["TEST002"]),
        (["--select", "TEST001", "--ignore", "TEST"], ["TEST001"]),
    ],
)
def test_select_and_ignore(folder, arguments, codes):
    folder.write({"a.py": f"{APEX}old()\nbad()\n"})
    result = folder.run("check", "--format", "json", *arguments)
    assert [finding["code"] for finding in json.loads(result.stdout)] == codes


def test_options_reach_the_plan(folder, monkeypatch):
    seen = []
    plan_with(monkeypatch, lambda project, options: seen.append(options) or [])
    folder.write({"a.py": APEX})
    folder.run("--to", "shim", "--device-type", "cpu", "--target-torch", "1.13.1+cu117", ".")
    folder.run("--ignore", "APEX", ".")
    assert seen == [Options("cpu", "shim", (1, 13), line_length=79)]
    folder.run("--add-amp", "--dtype", "bfloat16", ".")
    assert (seen[-1].add_amp, seen[-1].dtype) == (True, "bfloat16")


@pytest.fixture
def planned(folder, monkeypatch):
    """A plan with one finding of each kind that the real one may return."""

    def plan(project, options):
        def at(name, code, message, fix=None):
            return Finding(project.root / name, 2, 1, code, message, fix)

        def fix(name, summary, *notes):
            first = project.module(project.root / name).tree.body[0]
            edits = [Replace(first, "import torch"), Insert(first, "import os")]
            return at(name, "APEX001", "gone", Fix(summary, {project.root / name: edits}, notes))

        return [
            fix("native.py", "native torch.amp", at("native.py", "APEX003", "now in fp32")),
            fix("shim.py", "the shim", at("shim.py", "APEX002", "O2 needs it")),
            at("stays.py", "APEX002", "still O2"),
            at("stuck.py", "APEX001", "half a group"),
        ]

    plan_with(monkeypatch, plan)
    folder.write(dict.fromkeys(("native.py", "shim.py", "stuck.py"), f"{APEX}x()\n"))
    folder.write({"stays.py": "import amp_shim\nx()\nold()\n"})
    return folder


def test_an_import_with_a_fallback_is_no_need_for_apex(folder):
    norm = "try:\n    from apex.normalization import FusedLayerNorm as Norm\nexcept ImportError:\n"
    folder.write({"a.py": "from apex import amp\n", "b.py": f"{norm}    from mine import Norm\n"})
    assert "The project needs neither apex nor amp-shim." in folder.run(".").stdout


def test_summary_groups_what_happened_at_the_lines_as_written(planned):
    result = planned.run(".")
    assert result.stdout == (
        "Went native:\n"
        "  native.py:3:1: APEX001 native torch.amp\n\n"
        "On the shim, and why:\n"
        "  shim.py:3:1: APEX001 the shim\n"
        "  shim.py:3:1: APEX002 O2 needs it\n"
        "  stays.py:2:1: APEX002 still O2\n\n"
        "Other fixes:\n"
        "  stays.py:3:1: TEST001 renamed\n\n"
        "Changes in behaviour, to review:\n"
        "  native.py:3:1: APEX003 now in fp32\n\n"
        "To fix by hand:\n"
        "  stuck.py:2:1: APEX001 half a group\n\n"
        "Changed files:\n  native.py\n  shim.py\n  stays.py\n\n"
        "The project still needs amp-shim: amp_shim is imported in stays.py.\n"
        "The project still needs apex or `python -m amp_shim`: see stuck.py.\n"
        "To see that training stays the same: amp-migrate verify --before HEAD -- YOUR COMMAND\n"
        "Checked 4 files, changed 3 (3 fixes), 1 finding left.\n"
    )
    assert result.exit_code == 1


def test_summary_states_each_message_once_and_lists_every_changed_file(folder):
    folder.write({**PAIR, "a.py": "bad()\nbad('other')\nbad()\n", "b.py": "bad()\n"})
    assert folder.run(".").stdout == (
        "Other fixes:\n"
        "  main.py:3:1: TEST003 paired\n\n"
        "To fix by hand:\n"
        "  a.py:1:1: TEST002 bad() is bad\n"
        "    also a.py:3:1\n"
        "    also b.py:1:1\n"
        "  a.py:2:1: TEST002 other\n\n"
        "Changed files:\n  main.py\n  other.py (paired)\n\n"
        "Checked 4 files, changed 2 (1 fix), 4 findings left.\n"
    )


def test_summary_says_whether_any_file_of_the_project_needs_the_shim(folder):
    folder.write({"a.py": f"{APEX}# amp_shim\n"})
    assert "the project needs neither apex nor amp-shim." in folder.run("--diff", ".").stderr
    folder.write({"b.py": "import amp_shim as amp\n"})
    assert "still needs amp-shim: amp_shim is imported in b.py." in folder.run("a.py").stdout


def test_diff_reports_the_lines_on_disk_beside_the_patch(planned):
    planned.write({"native.py": f"{APEX}x()\nbad()\n"})
    before = planned.snapshot()
    result = planned.run("--diff", ".")
    assert "native.py:2:1: APEX003" in result.stderr
    assert "native.py:3:1: TEST002" in result.stderr
    assert all(line[0] in "+-@ " for line in result.stdout.splitlines())
    assert planned.snapshot() == before


def test_notes_leave_the_exit_status_alone(planned):
    planned.write({"stuck.py": "x()\nx()  # noqa: APEX001\n"})
    result = planned.run("--format", "json", ".")
    assert {entry["status"] for entry in json.loads(result.stdout)} == {"fixed", "note"}
    assert result.exit_code == 0


def test_noqa_on_any_import_declines_a_migration(folder):
    main = f"{APEX}import loop\nmodel, opt = amp.initialize(model, opt)\n"
    loop = "from apex import amp  # noqa: APEX001\nwith amp.scale_loss(x, o) as s: s.backward()\n"
    folder.write({"main.py": main, "loop.py": loop})
    before = folder.snapshot()
    assert folder.run(".").exit_code == 1
    assert folder.snapshot() == before


@pytest.mark.parametrize(
    ("data", "output", "status"),
    [
        (b"# coding: latin-1\r\nold('\xe9')", b"# coding: latin-1\r\nnew('\xe9')", 0),
        (b"bad()\n", b"bad()\n", 1),
        (b"old(\n", b"old(\n", 2),
        (b"", b"", 0),
    ],
)
def test_stdin_comes_back_on_stdout(folder, data, output, status):
    result = folder.run("-", input=data)
    assert (result.stdout_bytes, result.exit_code) == (output, status)
    assert folder.snapshot() == {}


def test_stdin_can_stand_for_a_file(folder):
    folder.write({"a.py": "fine()\n", "setup.cfg": "[amp-migrate]\nexclude = b.py\n"})
    assert folder.run("check", "-", input="old()").stdout.startswith("<stdin>:1:1: TEST001")
    assert folder.run("--stdin-filename", "a.py", "-", input="old()").stdout == "new()"
    assert folder.run("--stdin-filename", "b.py", "-", input="old()").stdout == "old()"
    assert folder.read("a.py") == "fine()\n"


def test_half_of_a_group_is_never_fixed(folder):
    folder.write(PAIR)
    before = folder.snapshot()
    assert folder.run("main.py").exit_code == 1
    assert folder.run("--exclude", "other.py", ".").exit_code == 1
    assert folder.snapshot() == before


def test_ctrl_c_during_analysis_writes_nothing(folder, monkeypatch):
    def interrupted(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(engine, "migrate", interrupted)
    folder.write({"a.py": "old()\n"})
    result = folder.run(".")
    assert (result.exit_code, result.stderr) == (130, "Interrupted. No file was changed.\n")
    assert folder.read("a.py") == "old()\n"


def test_explain_prints_the_page_of_the_manual(folder):
    for code, rule in all_rules().items():
        page = folder.run("explain", code.lower()).stdout
        assert rule.doc in page
        assert page in reference.manual()
        assert code in folder.run("explain").stdout


def test_the_manual_is_current():
    manual = Path(__file__).parents[2] / "docs" / "rules.md"
    command = "python -m codemods.report.reference > docs/rules.md"
    assert manual.read_text("utf-8") == reference.manual(), f"run: {command}"


def test_help_and_version(folder):
    assert "amp-migrate check ." in folder.run("--help").stdout
    assert "--format github" in folder.run("check", "-h").stdout
    assert re.fullmatch(r"amp-migrate \d+\.\d+\S*\n", folder.run("--version").stdout)


def test_every_option_is_in_the_manual(folder):
    manual = (Path(__file__).parents[2] / "docs" / "cli.md").read_text("utf-8")
    for option in re.findall(r"--[a-z][a-z-]+", folder.run("--help").stdout):
        assert f"`{option}" in manual


def on_a_terminal(*arguments, **environment):
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()
    command = [*COMMAND, *arguments]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=os.environ | environment):
        os.close(theirs)
        output = b""
        try:
            while chunk := os.read(ours, 4096):
                output += chunk
        except OSError:  # This is how Linux ends a terminal's output.
            pass
    os.close(ours)
    return output


def test_colour_and_progress_only_on_a_terminal(folder):
    folder.write({"a.py": APEX} | {f"{n}.py": "" for n in range(checking.FILES_PER_WORKER)})
    piped = subprocess.run([*COMMAND, "check"], capture_output=True)
    assert b"\x1b" not in piped.stdout + piped.stderr
    assert b"Checking" not in piped.stderr
    shown = on_a_terminal("check")
    assert b"\x1b[31mAPEX001" in shown
    assert b"Checking" in shown
    assert b"\x1b[31m" not in on_a_terminal("check", NO_COLOR="1")


def test_check_of_a_file_loads_nothing_heavy(folder):
    folder.write({"a.py": f"import torch\n{APEX}a, b = x.chunk(2)\na += 1\n"})
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "check", "a.py"]
    log = subprocess.run(command, capture_output=True, text=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "click" in loaded
    assert not loaded & {"libcst", "torch", "pathspec", "multiprocessing", "importlib.metadata"}


def test_the_code_that_is_read_never_runs(folder):
    trap = "open('ran', 'w').close()\n"
    folder.write({"a.py": f"{trap}import b\n{APEX}old()\n", "b.py": trap, "setup.py": trap})
    folder.run(".")
    assert "new()" in folder.read("a.py")
    assert set(folder.snapshot()) == {"a.py", "b.py", "setup.py"}


def test_text_about_apex_takes_one_line(folder):
    folder.write({"a.py": APEX + "x = 1  # as with apex\n" * 30})
    [line] = [line for line in folder.run(".").stdout.splitlines() if "APEX003" in line]
    assert line.endswith("a.py:1, a.py:2, a.py:3 and 27 more.")


def test_a_compiled_module_still_needs_apex(folder):
    folder.write({"a.py": APEX, "b.py": "import amp_C\namp_C.scale()\n"})
    assert "still needs apex" in folder.run(".").stdout.splitlines()[-3]


@pytest.mark.parametrize(
    ("code", "step"),
    [
        ("AMP001", "torch.nn.utils.clip_grad_norm_(p, 1)\nscaler.step(o)\nscaler.update()"),
        ("AMP002", "o.step()"),
        ("AMP003", "extra.backward()\nscaler.step(o)\nscaler.update()"),
    ],
)
def test_a_fix_that_changes_training_has_to_be_selected(folder, code, step):
    start = "import torch\no = torch.optim.SGD(p)\nscaler = torch.amp.GradScaler()\n"
    script = f"{start}scaler.scale(loss).backward()\n{step}\n"
    folder.write({"a.py": script})
    result = folder.run(".")
    assert (result.exit_code, folder.read("a.py")) == (1, script)
    assert f"--select {code} makes the fix" in result.stdout
    assert folder.run("--select", code, ".").exit_code == 0
    assert folder.read("a.py") != script


def test_progress_goes_on_during_the_work_on_a_whole_program(folder):
    folder.write({"a.py": "x = 1\n"})
    has_beaten = threading.Event()

    def slow(program, options):
        assert has_beaten.wait(60)
        return []

    [project] = discovery.projects([folder.path])
    rule = Rule("TEST009", "slow", "", check_program=slow)
    assert not engine.migrate(project, [rule], Options(), 1, lambda done: has_beaten.set()).errors
