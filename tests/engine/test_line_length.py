"""New code keeps to the project's own line length."""

import pytest

from codemods.engine import discovery, line_length


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"pyproject.toml": "[tool.ruff]\nline-length = 110\n[tool.black]\nline-length = 1"}, 110),
        ({"pyproject.toml": "[tool.black]\nline_length = 119"}, 119),
        ({"ruff.toml": "line-length = 90", "src/.flake8": "[flake8]\nmax-line-length = 95"}, 95),
        ({"setup.cfg": "[flake8]\nmax-line-length = 99  # why"}, 99),
        ({"pyproject.toml": "[broken", "tox.ini": "[flake8]\nmax-line-length = long"}, 79),
        ({"src/b.py": f"x = '{'a' * 90}'\n" * 5}, 100),
        ({"src/b.py": f"x = '{'a' * 144}'\n" * 5}, 150),
        ({"src/b.py": "x = 1\n" * 300 + f"x = '{'a' * 500}'\n"}, 79),
    ],
)
def test_the_limit_comes_from_the_settings_or_else_the_code(folder, files, expected):
    folder.write({"src/a.py": "x = 1\n", **files})
    [project] = discovery.projects([folder.path])
    assert line_length.of_project(project) == expected


def test_a_line_that_a_fix_indents_is_folded(folder):
    text = "begin()\nresult = function(first, second)\nend()\n"
    folder.write({"a.py": text, "ruff.toml": "line-length = 32"})
    folder.run(".")
    assert "    result = function(\n        first, second\n    )\n" in folder.read("a.py")
