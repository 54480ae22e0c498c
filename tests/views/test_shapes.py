"""Each program in shapes/ is run, checked, fixed and run again.

A file there holds programs, each under a line `#: name`, that define `f(x)`. A comment with a
rule's code marks each line to be reported. Lines `#+ code` must appear in the fixed program; a
faulty program with none must be left to a person, and `#? text` is then part of the advice.
"""

import re
from pathlib import Path

import pytest
import torch

from tests.views import harness

SHAPES = {
    f"{path.stem}/{name}": body.strip("\n") + "\n"
    for path in sorted(Path(__file__).with_name("shapes").glob("*.txt"))
    for name, body in re.findall(r"(?ms)^#: (.+?)\n(.*?)(?=^#: |\Z)", path.read_text())
}


@pytest.mark.parametrize("name", SHAPES)
def test_shape(name, tmp_path):
    wanted = re.findall(r"(?m)^#\+ (.*)", SHAPES[name])
    advice = re.findall(r"(?m)^#\? (.*)", SHAPES[name])
    source = harness.IMPORTS + re.sub(r"(?m)^#[+?] .*\n", "", SHAPES[name])
    files, before = {"program.py": source}, harness.load(source)

    findings = harness.check(tmp_path, files)
    assert harness.raises_view_error(before) == bool(harness.marked(files))
    assert harness.places(tmp_path, findings) == harness.marked(files)

    fixed, left = harness.fix(tmp_path, files)
    if not wanted:
        assert fixed == files
        assert all(text in findings[0].message for text in advice)
        return
    lines = [line.partition("  # ")[0].strip() for line in fixed["program.py"].splitlines()]
    assert [line for line in wanted if line not in lines] == [], fixed["program.py"]
    assert left == []
    after = harness.load(fixed["program.py"])
    torch.testing.assert_close(harness.observe(after), harness.intended(source))
    with torch.no_grad():
        results = [harness.observe(function, grad=False) for function in (before, after)]
    torch.testing.assert_close(*results)
