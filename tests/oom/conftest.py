import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

PROGRAM = str(Path(__file__).with_name("program.py"))
# Large blocks then go back to the system when freed, so that a limit means what it says.
ENVIRONMENT = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}


@dataclass
class Outcome:
    status: int
    output: str

    @property
    def note(self):
        """On one line, so that a test need not know where it wraps."""
        return " ".join(self.output.rpartition("amp_shim: ")[2].split())

    @property
    def factor(self):
        return int(re.search(r"batch size by (\d+)", self.note)[1])

    def mebibytes(self, label):
        """What a row of the breakdown has now, and what is still to come."""
        row = re.search(
            rf"^  {re.escape(label)} +([\d.]+) MiB(?:  \+ ([\d.]+))?", self.output, re.M
        )
        return float(row[1]), float(row[2] or 0)


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Runs program.py with 120 MiB to spare."""
    if sys.platform != "linux":
        pytest.skip("needs RLIMIT_AS and /proc")
    log = tmp_path_factory.mktemp("oom") / "log"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, PROGRAM, "--serve"], env=ENVIRONMENT, **pipes) as server:

        def run(**options):
            request = {"budget": 120, **options, "log": str(log)}
            print(json.dumps(request), file=server.stdin, flush=True)
            return Outcome(int(server.stdout.readline()), log.read_text())

        yield run
