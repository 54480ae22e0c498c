"""Each report survives any path and any message."""

import json
import os
import re
from pathlib import Path
from urllib.parse import unquote

import pytest
from click.testing import CliRunner

from codemods.cli import main
from codemods.files.diff import LineMap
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


def test_a_patch_made_in_a_subfolder_says_where_it_applies(folder, monkeypatch):
    folder.git("init")
    folder.write({"a.py": "old()\n", "sub/b.py": "old()\n"})
    monkeypatch.chdir("sub")
    result = folder.run("--diff", "..")
    assert f"Apply the patch in {folder.path}." in result.stderr
    folder.git("apply", input=result.stdout_bytes, cwd="..")
    assert folder.read("a.py") == folder.read("sub/b.py") == "new()\n"


def test_github_and_sarif_name_files_from_the_top_of_the_repository(folder, monkeypatch):
    folder.write({"a.py": "old()\n", "sub/b.py": "old()\n"})
    monkeypatch.chdir("sub")
    annotations = folder.run("check", "--format", "github", "..").stdout
    assert re.findall("file=([^,]*)", annotations) == ["a.py", "sub/b.py"]
    log = folder.run("check", "--format", "sarif", "..").stdout
    assert re.findall('"uri": "(.*)"', log) == ["a.py", "sub/b.py"]


@pytest.mark.parametrize("name", ["one\n::notice::two/setup.cfg", "::notice::a.py"])
def test_a_path_never_begins_a_command_of_github(folder, name):
    folder.write({name: "[amp-migrate]\nunknown = old(\n", Path(name).with_name("b.py"): ""})
    result = folder.run("check")
    assert "::notice::" in result.stderr
    assert not re.search("(?m)^::", result.stderr)


def test_places_follow_their_code():
    old = Source(Path("a.py"), "gone()\na = f()\nchanged()\nz()\n")
    new = Source(Path("a.py"), "with m:\n    new()\n    a = f()\n    other()\nz()\n")
    places = [LineMap(old, new).place(*place) for place in [(2, 5), (3, 4), (4, 1)]]
    assert places == [(3, 9), (4, 5), (5, 1)]
