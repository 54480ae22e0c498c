"""Migrate copies of legacy_train.py to the shim and to torch.amp, and train both on the CPU."""

import math
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

SCRIPT = Path(__file__).with_name("legacy_train.py")
AMP_MIGRATE = Path(sysconfig.get_path("scripts"), "amp-migrate")


def migrate(folder: Path, *arguments: str) -> None:
    print(f"\n$ amp-migrate {' '.join(arguments)}", flush=True)
    status = subprocess.run([AMP_MIGRATE, *arguments], cwd=folder, check=False).returncode
    if status not in (0, 1):  # 1 only says that there were findings.
        sys.exit(status)


def train(folder: Path) -> list[float]:
    command = [sys.executable, SCRIPT.name, "--fp16"]
    return [float(line) for line in subprocess.check_output(command, cwd=folder).split()]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        shim, native = Path(scratch, "shim"), Path(scratch, "native")
        for folder in (shim, native):
            folder.mkdir()
            shutil.copy(SCRIPT, folder)
        migrate(native, "check", SCRIPT.name)
        migrate(native, "--diff", "--device-type", "cpu", SCRIPT.name)
        migrate(native, "--device-type", "cpu", SCRIPT.name)
        migrate(shim, "--to", "shim", SCRIPT.name)
        rows = list(zip(train(shim), train(native), strict=True))

    print(f"\n{'step':>4}  {'amp_shim':>9}  {'torch.amp':>9}")
    for step, (on_shim, on_torch) in enumerate(rows, start=1):
        print(f"{step:4}  {on_shim:9.6f}  {on_torch:9.6f}")
    if not all(math.isclose(*row, abs_tol=1e-3) for row in rows):
        sys.exit("The two runs differ.")


if __name__ == "__main__":
    main()
