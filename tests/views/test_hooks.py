"""The commands in .pre-commit-hooks.yaml do what the hooks promise."""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from codemods.cli import main

MANIFEST = (Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_text()
ENTRIES = dict(re.findall(r"(?s)- id: (\S+).*?entry: ([^\n]+)", MANIFEST))
FAULTY = "def f(x):\n    a, b = (x * 2).chunk(2)\n    a += 1{}\n    return a\n"


@pytest.fixture
def hook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name, source):
        program, *arguments = shlex.split(ENTRIES[name])
        assert program == "amp-migrate"
        Path("model.py").write_text(source)
        result = CliRunner().invoke(main, [*arguments, "model.py"])
        return result.exit_code, result.output, Path("model.py").read_text()

    return run


def test_the_reporting_hook_fails_on_views_alone_and_changes_nothing(hook):
    source = "from apex import amp\n" + FAULTY.format("")
    status, output, after = hook("inplace-view-ops", source)
    assert (status, after) == (1, source)
    assert "model.py:4:5: VIEW001" in output
    assert "APEX" not in output


def test_the_rewriting_hook_fixes(hook):
    assert "    a = a + 1\n" in hook("amp-migrate", FAULTY.format(""))[2]


@pytest.mark.parametrize("name", ENTRIES)
def test_noqa_silences_a_line(hook, name):
    source = FAULTY.format("  # noqa: VIEW001")
    status, _, after = hook(name, source)
    assert (status, after) == (0, source)
