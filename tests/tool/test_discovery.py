"""Which files are looked at, and with which settings."""

import os
import random
from pathlib import Path

import pytest
from pathspec import GitIgnoreSpec

from codemods.engine import discovery
from codemods.files import walk

OLD = "old()\n"


def test_folders_honour_ignore_files_as_git_does(folder):
    folder.git("init")
    names = ["a.py", "gen_a.py", "gen_keep.py", "top.py", "private.py", "build/a.py", "src/top.py"]
    names += ["src/gen_b.py", "src/gen_c.py", "src/build/a.py", "src/deep/er/x.py", "src/x.py"]
    folder.write(dict.fromkeys(names, OLD))
    folder.write(
        {
            ".gitignore": "#\r\ngen_*\r\n!gen_keep.py\r\n/top.py\r\nbuild/\r\n!\r\nbroken\\\r\n",
            "src/.gitignore": "!gen_b.py\ndeep/**/x.py\n!build/a.py\n",
            ".git/info/exclude": "private.py\n",
        }
    )
    expected = folder.git("ls-files", "--others", "--exclude-standard", "*.py").decode().split()
    assert len(expected) == 5
    assert folder.flagged(".") == expected
    assert folder.flagged("src") == [name for name in expected if name.startswith("src/")]


def test_passing_over_patterns_changes_no_verdict():
    rng = random.Random(0)
    words = ["a", "b", "ab", ".py", "-", "é"]
    marks = ["*", "?", "/", "/", "**/", "/**", "[ab]", "[!a]", "[]a]", "\\a", "\\*", "\\#", " "]
    verdicts = []
    for _ in range(300):
        drawn = ("".join(rng.choices(words + marks, k=rng.randint(1, 3))) for _ in range(6))
        lines = [rng.choice(["", "", "!"]) + line for line in drawn if line.strip("/ ")]
        patterns, whole = walk.Patterns(Path("top"), lines), GitIgnoreSpec.from_lines(lines)
        for _ in range(10):
            parts = ("".join(rng.choices([*words, "*", "#"], k=rng.randint(1, 2))) for _ in "abc")
            name = os.path.join(*list(parts)[: rng.randint(1, 3)], *rng.choice([[], [""]]))
            verdicts.append(patterns.verdict(os.path.join("top", name)))
            assert verdicts[-1] == whole.check_file(name).include, (lines, name)
    assert set(verdicts) == {True, False, None}


def test_environments_and_copies_of_apex_are_skipped(folder):
    skipped = ["env/a.py", "conda/a.py", ".tox/a.py", "lib/site-packages/a.py", "._a.py", "a.txt"]
    folder.write(dict.fromkeys([*skipped, "apex/amp/a.py", "venv/own.py", "a.py"], OLD))
    folder.write({"env/pyvenv.cfg": "", "conda/conda-meta/history": ""})
    assert folder.flagged(".") == ["a.py", "venv/own.py"]
    assert folder.flagged("apex/amp/a.py") == []


def test_a_named_path_is_checked_although_ignored_and_sees_its_neighbours(folder):
    folder.write({".gitignore": "build/\n", "build/a.py": OLD, "build/b.py": OLD, "script": OLD})
    assert folder.flagged("build", "script") == ["build/a.py", "build/b.py", "script"]
    [project] = discovery.projects([folder.path / "build/a.py"])
    assert [path.name for path in project.paths] == ["a.py", "b.py"]


@pytest.mark.parametrize("pattern", ["vendor", "vendor/", "./lib/vendor", "lib/**/b.py", "x,b.py"])
@pytest.mark.parametrize("paths", [["."], ["a.py", "lib/vendor/b.py"]])
@pytest.mark.parametrize("place", ["option", "setup.cfg"])
def test_excludes_hold_for_folders_and_named_files(folder, pattern, paths, place):
    folder.write({"a.py": OLD, "lib/vendor/b.py": OLD})
    if place == "option":
        paths = ["--exclude", pattern, *paths]
    else:
        folder.write({place: f"[amp-migrate]\nexclude = {pattern}\n"})
    assert folder.flagged(*paths) == ["a.py"]


def test_a_link_does_not_undo_an_exclude(folder):
    folder.write({"vendor/a.py": OLD})
    os.symlink("vendor/a.py", "link.py")
    assert folder.flagged("--exclude", "vendor") == []


def test_exclude_takes_a_path_from_outside(folder):
    folder.write({"../other/a.py": OLD, "../other/vendor/b.py": OLD})
    flagged = folder.flagged("../other", "--exclude", "../other/vendor")
    assert flagged == [str(folder.path.parent / "other" / "a.py")]


def test_a_file_is_in_one_project_however_it_is_named(folder):
    os.rmdir(".git")
    folder.write({"a.py": OLD, "sub/b.py": OLD})
    [project] = discovery.projects([folder.path / name for name in ("sub", ".", "sub/../a.py")])
    assert len(project.targets) == 2


def test_named_files_need_no_walk(folder, monkeypatch):
    folder.write({"sub/a.py": "import os\nold()\n"})
    monkeypatch.delattr(walk.Walker, "_walk")
    assert folder.flagged("sub/a.py") == ["sub/a.py"]


def test_a_folder_that_cannot_be_listed_is_an_error(folder, monkeypatch):
    def scandir(path, real=os.scandir):
        if path.name == "locked":
            raise PermissionError(13, "Permission denied")
        return real(path)

    folder.write({"locked/a.py": OLD})
    monkeypatch.setattr(os, "scandir", scandir)
    assert "locked:1: error: cannot be listed: Permission denied" in folder.run(".").stderr
    assert folder.run("--exclude", "locked/", ".").exit_code == 0


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": '[tool.amp-migrate]\nselect = ["TEST"]\nignore = ["TEST001"]\n'},
        {"setup.cfg": "\ufeff[DEFAULT]\nx = 1\n[amp-migrate]\nignore =\n  TEST001 # why\n APEX\n"},
        {"setup.cfg": "[amp-migrate]\rselect = TEST002\r".encode("utf-16")},
        {"pyproject.toml": "[broken", "setup.cfg": "[amp-migrate]\nselect = TEST002\n"},
        {
            "pyproject.toml": '[tool.amp-migrate]\nselect = "TEST002"\n',
            "setup.cfg": "[amp-migrate]\nselect = TEST001\n",
        },
    ],
)
def test_settings_are_found_above_the_file(folder, monkeypatch, files):
    folder.write({**files, "sub/old.py": OLD, "sub/bad.py": "bad()\n"})
    monkeypatch.chdir("sub")
    assert folder.flagged(".") == folder.flagged("old.py", "bad.py") == ["bad.py"]


def test_the_command_line_wins_and_adds_to_ignore(folder):
    settings = "[amp-migrate]\nselect = APEX\nignore = TEST001\ndevice-type = cpu\nto = shim\n"
    folder.write({"setup.cfg": settings, "a.py": OLD})
    overrides = {"select": ("TEST",), "ignore": ("TEST002",), "to": "native"}
    [(_, found)] = discovery.discover([folder.path], overrides).projects
    assert [rule.code for rule in found.rules] == ["TEST003", "TEST004"]
    assert (found.options.device_type, found.options.to) == ("cpu", "native")


def test_the_nearest_settings_hold_but_every_exclude(folder):
    folder.write(dict.fromkeys(["a.py", "sub/a.py", "sub/gen.py"], OLD))
    folder.write(
        {
            "../setup.cfg": "[amp-migrate]\nexclude = *.py\n",  # Outside the repository.
            "setup.cfg": "[amp-migrate]\nignore = TEST\nexclude = gen.py\n",
            "sub/setup.cfg": "[amp-migrate]\n",
        }
    )
    assert folder.flagged(".") == ["sub/a.py"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("pyproject.toml", "[tool.amp-migrate]\nexclued = []", "did you mean 'exclude'"),
        ("pyproject.toml", "[tool.amp-migrate]\ndevice_type = 'x'", "did you mean 'device-type'"),
        ("pyproject.toml", "[tool.amp-migrate]\nignore = ['APX001']", "did you mean 'APEX001'"),
        ("pyproject.toml", "[tool.amp-migrate]\ntarget-torch = 1.10", "target-torch: expected a"),
        ("pyproject.toml", "[tool.amp-migrate]\nselect = [1]", "select: expected a string"),
        ("pyproject.toml", "[tool.amp-migrate]\nselect = ]", "line 2"),
        ("pyproject.toml", "[tool]\namp-migrate = 1", "must be a table"),
        ("pyproject.toml", "[tool.amp_migrate]", "did you mean 'amp-migrate'"),
        ("setup.cfg", '[amp-migrate]\nexclude = ["a.py"]', "take no quotes"),
        ("setup.cfg", "[tool:amp-migrate]", "did you mean 'amp-migrate'"),
        ("setup.cfg", "[amp-migrate]\nto = shim\nto = shim", "already exists"),
    ],
)
def test_wrong_settings_stop_the_run(folder, name, text, message):
    folder.write({name: text, "a.py": OLD})
    result = folder.run(".")
    assert result.exit_code == 2
    assert name in result.stderr
    assert message in result.stderr
    assert folder.read("a.py") == OLD
