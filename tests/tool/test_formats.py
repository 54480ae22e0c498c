"""Each report survives any path and any message."""

import json
import os
import random
from pathlib import Path
from urllib.parse import unquote

import pytest
from click.testing import CliRunner

from codemods.cli import main
from codemods.files.diff import LineMap, LocalMatcher
from codemods.files.source import Source

NAME = 'a b,c:%é"\n.py'
MESSAGE = "50%\n::error::{0} \x1b[2J [x](1)"


@pytest.fixture
def odd(folder):
    folder.write({NAME: f"\nx = bad({MESSAGE!r})\n", "broken.py": "\nbad(\n"})
    return folder


def test_text_is_one_line_without_control_characters(odd):
    assert odd.run("check").stdout == (
        'a b,c:%é"\\n.py:2:5: TEST002 50%\\n::error::{0} \\x1b[2J [x](1)\n'
    )


def test_text_fits_any_encoding_of_the_output(folder):
    folder.write({"日本.py": "bad()"})
    result = CliRunner(charset="latin-1").invoke(main, ["check"])
    assert result.stdout.startswith("\\u65e5\\u672c.py:1:1: TEST002")


def test_json(odd):
    result = odd.run("check", "--format", "json")
    place = {"path": NAME, "cell": None, "line": 2, "column": 5}
    assert json.loads(result.stdout) == [
        {**place, "code": "TEST002", "message": MESSAGE, "status": "open"}
    ]
    assert result.stderr.startswith("broken.py:2: error:")


def test_github(odd):
    finding, error = odd.run("check", "--format", "github").stdout.splitlines()
    assert finding == (
        '::error file=a b%2Cc%3A%25é"%0A.py,line=2,col=5,title=TEST002'
        "::50%25%0A::error::{0} \\x1b[2J [x](1)"
    )
    assert error.startswith("::error file=broken.py,line=2,col=1,title=amp-migrate::does not parse")


def test_sarif(odd):
    log = json.loads(odd.run("check", "--format", "sarif").stdout)
    [run] = log["runs"]
    [result] = run["results"]
    place = result["locations"][0]["physicalLocation"]
    assert log["version"] == "2.1.0"
    assert result["ruleId"] in [rule["id"] for rule in run["tool"]["driver"]["rules"]]
    assert result["message"]["text"] == "50%\n::error::{{0}} \x1b[2J \\[x\\](1)"
    assert place["artifactLocation"]["uri"] == "a%20b%2Cc%3A%25%C3%A9%22%0A.py"
    assert unquote(place["artifactLocation"]["uri"]) == NAME
    assert place["region"] == {"startLine": 2, "startColumn": 5}
    assert run["invocations"][0]["executionSuccessful"] is False


@pytest.mark.parametrize("start", [".", "sub", ".."])
def test_the_patch_names_files_as_git_needs(folder, monkeypatch, start):
    folder.git("init")
    names = [f"sub/{name}" for name in (NAME, "a b.py", "back\\slash.py", "real.txt")]
    folder.write(dict.fromkeys(names, "old()\n"))
    os.symlink("real.txt", "sub/link.py")
    monkeypatch.chdir(start)
    folder.git("apply", input=folder.run("--diff", folder.path).stdout_bytes)
    assert {folder.read(name) for name in names} == {"new()\n"}


def test_the_patch_of_a_project_elsewhere_applies_at_its_top(folder):
    folder.write({"../other/sub/a.py": "old()\n"})
    folder.git("apply", input=folder.run("--diff", "../other").stdout_bytes, cwd="../other")
    assert folder.read("../other/sub/a.py") == "new()\n"


@pytest.mark.parametrize("seed", range(5))
def test_a_comparison_always_leads_from_old_to_new(seed):
    pick = random.Random(seed)
    for size in [*range(100), 1000]:
        old = pick.choices("abcd", k=size)
        odds = [8, 1, 1] if size < 1000 else [0, 1, 8]  # The last is one long change.
        new = [line for kept in old for line in pick.choices([kept, "", kept + "x"], odds)[0]]
        rebuilt = []
        for kind, i, next_i, j, next_j in LocalMatcher(old, new).get_opcodes():
            rebuilt += old[i:next_i] if kind == "equal" else new[j:next_j]
        assert rebuilt == new


def test_places_follow_their_code():
    old = Source(Path("a.py"), "gone()\na = f()\nchanged()\nz()\n")
    new = Source(Path("a.py"), "with m:\n    new()\n    a = f()\n    other()\nz()\n")
    places = [LineMap(old, new).place(*place) for place in [(2, 5), (3, 4), (4, 1)]]
    assert places == [(3, 9), (4, 5), (5, 1)]
