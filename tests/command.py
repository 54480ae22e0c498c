"""Run `amp-migrate` in a folder of its own, with the toy rules beside the real ones."""

import os
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from codemods import cli
from codemods.rules import all_rules
from tests.toy_rules import RULES


class Folder:
    """The working folder of a test, and the command run in it."""

    def __init__(self, path):
        self.path = path

    def write(self, files):
        for name, content in files.items():
            path = self.path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())

    def read(self, name):
        return (self.path / name).read_bytes().decode()

    def snapshot(self):
        files = (path for path in self.path.rglob("*") if path.is_file())
        return {path.relative_to(self.path).as_posix(): path.read_bytes() for path in files}

    def run(self, *arguments, **options):
        result = CliRunner().invoke(cli.main, list(map(str, arguments)), **options)
        assert "Traceback" not in result.stderr
        assert isinstance(result.exception, SystemExit | None)
        return result

    def flagged(self, *arguments):
        """The files in which `check` finds something."""
        result = self.run("check", *arguments)
        assert result.exit_code in (0, 1), result.stderr
        return sorted({line.partition(":")[0] for line in result.stdout.splitlines()})

    def git(self, *arguments, **options):
        environment = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
        command = ["git", *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for rule in RULES:
        monkeypatch.setitem(all_rules(), rule.code, rule)
    monkeypatch.delenv("NO_COLOR", raising=False)
    (tmp_path / "work" / ".git").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    return Folder(Path.cwd())
