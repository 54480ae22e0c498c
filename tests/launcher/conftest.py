import os
import subprocess
import sys
import textwrap

import pytest

from amp_shim.launcher import boot_variables


class Project:
    """A folder of files, and Python run inside it."""

    def __init__(self, folder):
        self.folder = folder
        self.environment = {**os.environ, "OMP_NUM_THREADS": "1"}

    def write(self, files):
        for name, text in files.items():
            path = self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text))

    def add_to_path(self, name):
        entries = [str(self.folder / name), self.environment.get("PYTHONPATH")]
        self.environment["PYTHONPATH"] = os.pathsep.join(filter(None, entries))

    def python(self, *arguments, **environment):
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=self.folder,
            env={**self.environment, **environment},
            capture_output=True,
            text=True,
            check=False,
            timeout=300,
        )

    def hooked(self, *arguments, **environment):
        """The interpreter that the launcher turns into, without the seconds it takes to start."""
        return self.python(*arguments, **boot_variables(self.environment), **environment)

    def check(self, script):
        self.write({"check.py": script})
        result = self.hooked("check.py")
        assert (result.returncode, result.stderr) == (0, ""), result.stderr


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
