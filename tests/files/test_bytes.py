"""Every byte outside an edit stays, and what cannot be read is refused with its cause."""

from contextlib import nullcontext
from pathlib import Path

import pytest

from codemods.files import limits
from codemods.files.source import Source
from codemods.findings import FileError

ODD_FILES = {
    "CRLF": b"a = 1\r\nold()\r\n",
    "mixed line ends": b"a = 1\r\nif a:\n    old()\r\n    b = '''\r\n\n'''\rc = 2\n",
    "lone CRs": b"a = 1\rif a:\r    old()\r",
    "BOM": b"\xef\xbb\xbfold('\xc3\xa9')\n",
    "latin-1": b"# -*- coding: latin-1 -*-\nx = '\xe9'; old()\n",
    "stateful encoding": "# coding: iso-2022-jp\nold('日本')\n".encode("iso-2022-jp"),
    "tabs": b"if a:\n\tif b:\n\t\told(\t1 )\t# c\n",
    "form feeds": b"a = 1\n\x0c\n\x0cdef f():\n    old()\n\x0c",
    "Unicode line separators": "a = '\u2028\x85'\nold()\n".encode(),
    "no final newline": b"a = 1\nold()",
    "blank tail": b"old()   \n\n   \n  ",
    "space before a colon": b"try :\n    old()\nexcept E :\n    old()\n",
    "backslashes": b"x = 1 + \\\n    old()\n# end \\",
    "semicolons": b"a = 1 ;old() ;  b = 2;\n",
    "a decorator": b"@old()\n@ other\nclass A: pass\n",
    "an f-string": b"x = f'{old()!r:>{n}}'\n",
    "thousands of adjacent strings": b"def f():\n    x = (" + b"'a' " * 5000 + b")\n    old()\n",
}


@pytest.mark.parametrize("data", ODD_FILES.values(), ids=ODD_FILES)
def test_only_the_edit_changes(folder, data):
    folder.write({"a.py": data})
    assert folder.run(".").exit_code == 0
    assert folder.snapshot() == {"a.py": data.replace(b"old(", b"new(")}
    assert "no changes" in folder.run(".").stdout


@pytest.mark.parametrize("data", ODD_FILES.values(), ids=ODD_FILES)
def test_the_patch_applies_with_git(folder, data):
    folder.git("init")
    folder.write({"a.py": data})
    folder.git("apply", input=folder.run("--diff", ".").stdout_bytes)
    assert (folder.path / "a.py").read_bytes() == data.replace(b"old(", b"new(")


@pytest.mark.parametrize(
    ("data", "line", "cause"),
    [
        (b"old()\nprint 'x'\n", 2, "Python 2"),
        (b"old()\ndef move(async=True): ...\n", 2, "non_blocking"),
        (b"old()\n\n<<<<<<< HEAD\na\n=======\nb\n>>>>>>> c\n", 3, "merge conflict"),
        (b"old()\nx = a ?? b\n", 2, "language_version"),
        (b"old()\n\n# caf\xe9\n", 3, "save it as UTF-8"),
        (b"old()  # caf\xe9\n", 1, "save it as UTF-8"),
        (b"# coding: nonsense\nold()\n", 1, "unknown encoding"),
        (b"# coding: hex\nold()\n", 1, "cannot be decoded"),
        ("old()\n".encode("utf-16"), 1, "save it as UTF-8"),
        (b"# coding: cp932\nold()  # \x87\x90\n", 2, "would change other lines"),
        (b"old()\n\0\n", 2, "null byte"),
    ],
)
def test_a_bad_file_is_named_and_stops_no_other(folder, data, line, cause):
    folder.write({"a.py": data, "b.py": "old()\n"})
    result = folder.run(".")
    assert result.exit_code == 2
    assert result.stderr.startswith(f"a.py:{line}: error: ")
    assert cause in result.stderr
    assert folder.snapshot() == {"a.py": data, "b.py": b"new()\n"}


NESTED = {
    "calls": lambda depth: "x = old()" + ".f()" * (depth // 2),
    "terms": lambda depth: "x = old()" + " + 1" * depth,
    "alternatives": lambda depth: "x = old()" + " or y" * depth,
    "elifs": lambda depth: "if a: pass\n" + "elif a: pass\n" * depth + "else: old()",
    "a decorator": lambda depth: "@old()" + ".a" * depth + "\ndef f(): pass",
}


@pytest.mark.parametrize("depth", [limits.MAX_DEPTH + 10, 10_000])
@pytest.mark.parametrize("shape", NESTED)
def test_nesting_past_the_limit_is_refused(folder, shape, depth):
    text = NESTED[shape](depth)
    folder.write({"a.py": text})
    result = folder.run(".")
    assert result.exit_code == 2
    assert limits.TOO_DEEP in result.stderr
    assert folder.read("a.py") == text


def test_nesting_that_would_overflow_the_stack_of_python_itself_is_refused(folder):
    folder.write({"a.py": NESTED["calls"](200_000)})
    assert limits.TOO_DEEP in folder.run(".").stderr


@pytest.mark.parametrize("shape", NESTED)
def test_nesting_within_the_limit_is_fixed(folder, shape):
    text = NESTED[shape](limits.MAX_DEPTH - 10)
    folder.write({"a.py": text})
    assert folder.run(".").stderr == ""
    assert folder.read("a.py") == text.replace("old", "new")


@pytest.mark.parametrize("limit", ["MAX_CODE_SIZE", "MAX_FILE_SIZE"])
def test_size_past_the_limit_is_refused(folder, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, limits.MEGABYTE)
    folder.write({"a.py": "old()\n" + "#" * limits.MEGABYTE})
    result = folder.run(".")
    assert result.exit_code == 2
    assert "than 1 MB" in result.stderr


@pytest.mark.parametrize("excess", [0, 1])
def test_the_limit_on_depth_is_exact_for_the_shortest_code(excess):
    # The file, the statement and the name are three of the levels.
    source = Source(Path("a.py"), "-" * (limits.MAX_DEPTH - 3 + excess) + "x\n")
    outcome = pytest.raises(FileError, match="nested") if excess else nullcontext()
    with limits.room_to_recurse(), outcome:
        assert source.parse().body
