import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[1] / "examples" / "demo.py"


def test_the_demo_migrates_and_ends_by_verifying():
    output = subprocess.check_output([sys.executable, DEMO], text=True, stderr=subprocess.STDOUT)
    migration, _, verification = output.partition("$ amp-migrate verify")

    for part in ("APEX001", "VIEW001", "+        scaler.scale(loss)", "amp-migrate verify --"):
        assert part in migration
    assert "Same. Over 20 steps" in verification
    assert "The project fails as it is" in verification
