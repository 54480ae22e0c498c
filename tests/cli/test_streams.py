"""Output that cannot be written is an error, without a traceback."""

import os
import subprocess

import pytest

from tests.cli.test_cli import COMMAND

pytestmark = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
VIEW = "import torch\ndef f(x):\n    a, b = x.chunk(2)\n    a *= 2\n    return a + b\n"


def shell(line, **environment):
    command = ["sh", "-c", line.replace("amp-migrate", '"$@"'), "sh", *COMMAND]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert "Traceback" not in done.stderr
    assert "Exception ignored" not in done.stderr
    return done


@pytest.mark.parametrize(
    "line",
    [
        "amp-migrate check > /dev/full",
        "amp-migrate --help > /dev/full",
        "amp-migrate --diff . >&-",
        "amp-migrate - <&-",
    ],
)
def test_a_full_or_closed_stream_is_named(folder, line):
    folder.write({"a.py": VIEW})
    done = shell(line)
    assert done.returncode == 2
    assert "Error: " in done.stderr


def test_a_full_standard_error_is_an_error(folder):
    assert shell("amp-migrate check 2> /dev/full").returncode == 2


def test_a_lost_summary_still_names_what_changed(folder):
    folder.write({"a.py": VIEW})
    assert shell("amp-migrate . > /dev/full").stderr.endswith("The run changed 1 file: a.py.\n")


def test_a_short_write_is_an_error(folder):
    folder.write({"a.py": "x = 1\n" * 1000})
    done = shell("ulimit -f 1; amp-migrate - < a.py > b.txt", PYTHONUNBUFFERED="1")
    assert done.returncode == 2
    assert "cannot write to standard output" in done.stderr
