"""Which files are looked at, and with which settings."""

import os

import pytest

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


@pytest.mark.parametrize("patterns", ["runs/**/\n", "old/\n!/runs\n", "*\n!*/\n!/runs/*.py\n"])
def test_folders_within_folders_are_ignored_as_by_git(folder, patterns):
    folder.git("init")
    folder.write({"runs/a.py": OLD, "runs/old/a.py": OLD, ".gitignore": patterns})
    assert folder.flagged(".") == folder.flagged("runs") == ["runs/a.py"]


def test_a_tracked_file_is_never_ignored(folder):
    folder.git("init")
    folder.write({"lib/tracked.py": OLD, "lib/new.py": OLD, "gen/x.py": OLD, "out/a.py": OLD})
    folder.write({".gitignore": "lib/\nx.py\nout/\n"})
    folder.git("add", "--force", "lib/tracked.py")
    assert folder.flagged(".") == folder.flagged("lib", "gen") == ["lib/tracked.py"]
    assert folder.flagged("out") == ["out/a.py"]


def test_a_repository_within_another_has_its_own_ignore_files(folder):
    folder.git("init")
    folder.git("init", "inner")
    folder.write({".gitignore": "a.py", "inner/.gitignore": "b.py"})
    folder.write({"inner/a.py": OLD, "inner/b.py": OLD})
    assert folder.flagged(".") == ["inner/a.py"]


def test_git_starts_no_program_that_the_repository_names(folder):
    folder.git("init")
    folder.write({"a.py": OLD})
    folder.git("add", "a.py")
    folder.git("config", "core.fsmonitor", "touch ran #")
    assert folder.flagged(".") == ["a.py"]
    assert not os.path.exists("ran")


def test_without_git_the_ignore_files_are_read(folder, monkeypatch):
    monkeypatch.setenv("PATH", "")
    folder.write(dict.fromkeys(["a.py", "b.py", "build/a.py", "src/b.py"], OLD))
    folder.write({".gitignore": "b.py\nbuild/\n", "src/.gitignore": "!b.py"})
    assert folder.flagged(".") == ["a.py", "src/b.py"]


@pytest.mark.parametrize(("name", "spared"), [("apex", True), ("my-project", False)])
def test_the_whole_repository_of_apex_is_left_alone(folder, name, spared):
    folder.write({"vendor/apex/amp/a.py": OLD, "vendor/examples/main.py": OLD})
    folder.write({"vendor/setup.py": f"setup(name='{name}')"})
    for path in (".", "vendor/examples/main.py"):
        assert folder.flagged(path) == ([] if spared else ["vendor/examples/main.py"])
        assert ("copy of apex: vendor\n" in folder.run("check", path).stderr) == spared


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


@pytest.mark.parametrize(
    "pattern",
    [
        "vendor",
        "vendor/",
        "./lib/vendor",
        "lib/**/b.py",
        "x,b.py",
        "lib\\vendor",
        ".\\lib\\vendor\\*",
        "build/ vendor/",
        "lib//vendor/.",
        "{}/lib/v*",
        "../work/lib/*",
    ],
)
@pytest.mark.parametrize("paths", [["."], ["a.py", "lib/vendor/b.py"]])
@pytest.mark.parametrize("place", ["option", "setup.cfg"])
def test_excludes_hold_for_folders_and_named_files(folder, pattern, paths, place):
    folder.write({"a.py": OLD, "lib/vendor/b.py": OLD})
    pattern = pattern.format(folder.path)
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
        {
            "pyproject.toml": "[tool.poetry.dependencies.amp-shim]\nversion = '*'\nextras = []",
            "setup.cfg": "[amp-migrate]\nselect = TEST002\n",
        },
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
        ("pyproject.toml", "[tool.amp_migrate]", "did you mean 'tool.amp-migrate'"),
        ("pyproject.toml", "[amp-migrate]\nexclude = []", "did you mean 'tool.amp-migrate'"),
        ("pyproject.toml", "[tools.amp-migrate]\nexclude = []", "'tools.amp-migrate'"),
        ("pyproject.toml", "[tool.amp-shim]\nexclude = []", "did you mean 'tool.amp-migrate'"),
        ("pyproject.toml", "[tool.amp-migrate]\nexclude = ['^vendor/']", "as in .gitignore"),
        ("pyproject.toml", '[tool.amp-migrate]\nexclude = ["lib\\test"]', "control character"),
        ("setup.cfg", "[AMP-Migrate]\nexclude = a.py", "did you mean 'amp-migrate'"),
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


def test_scripts_without_a_suffix(folder):
    python = {"bin/a": "#!/usr/bin/env python3", "b": "#! /opt/bin/python3.9 -u\r", "c": "#!python"}
    others = {"d": "#!/bin/sh", "e": "# python", "f": "#!/opt/python/bin/perl", "g.txt": "#!python"}
    folder.write({name: f"{line}\n{OLD}" for name, line in (python | others).items()})
    assert folder.flagged(".") == sorted(python)


@pytest.mark.parametrize(("where", "path"), [("mine", "."), (".", "mine")])
def test_the_neighbours_of_a_package_count_only_if_they_import_it(folder, monkeypatch, where, path):
    (folder.path / ".git").rmdir()
    folder.write(
        {
            "mine/__init__.py": "from apex import amp\n",
            "other/run.py": "import amp_shim\n",
            "other/setup.sh": "pip install apex\n",
            "loose.py": "import apex.parallel\napex.parallel.LARC\n",
        }
    )
    monkeypatch.chdir(where)
    assert "needs neither apex nor amp-shim" in (said := folder.run("--diff", path).stderr)
    assert "other" not in said
    folder.write({"other/main.py": "import os, mine\n"})
    assert "run.py" in folder.run("--diff", path).stderr
