"""Check a copy of legacy_train.py, show its migration, and verify that it trains the same."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = Path(__file__).with_name("legacy_train.py")
# This environment's amp-migrate and python come first.
PATH = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])


def run(command: str, folder: str) -> int:
    print(f"\n$ {command}", flush=True)
    return subprocess.call(command.split(), cwd=folder, env={**os.environ, "PATH": PATH})


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(SCRIPT, folder)
        for command in ("amp-migrate check .", "amp-migrate --diff ."):
            if (status := run(command, folder)) not in (0, 1):  # 1 says that there were findings.
                return status
        return run(f"amp-migrate verify -- python {SCRIPT.name} --fp16", folder)


if __name__ == "__main__":
    sys.exit(main())
