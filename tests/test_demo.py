import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[1] / "examples" / "demo.py"


def test_the_demo_learns_the_same_on_the_shim_and_natively():
    output = subprocess.check_output([sys.executable, DEMO], text=True, stderr=subprocess.STDOUT)
    rows = [line.split() for line in output.rpartition("torch.amp\n")[2].splitlines()]
    shim, native = ([float(row[column]) for row in rows] for column in (1, 2))

    assert all(code in output for code in ("APEX001", "VIEW001", "+        scaler.scale(loss)"))
    assert shim == native
    assert native[-1] < native[0] / 2
