"""A notebook is one module to the rules, and comes back with only its code changed."""

import json

import pytest

from codemods.files import storage
from codemods.findings import FileError


def notebook(*cells, language="python", as_lines=True, counts=(), **layout):
    def cell(code):
        source = code.splitlines(keepends=True) if as_lines else code
        outputs = [{"output_type": "stream", "text": ['old() é "source": ['], "n": 1.50}]
        return {"cell_type": "code", "outputs": outputs, "source": source, "metadata": {}}

    text = {"cell_type": "markdown", "source": ["old()"]}
    metadata = {"kernelspec": {"language": language}}
    document = {"metadata": metadata, "cells": [text, *map(cell, cells)], "nbformat": 4}
    for code_cell, count in zip(document["cells"][1:], counts, strict=False):
        code_cell["execution_count"] = count
    return json.dumps(document, **layout)


LAYOUTS = {
    "Jupyter": lambda *cells: notebook(*cells, indent=1, ensure_ascii=False) + "\n",
    "Colab": lambda *cells: notebook(*cells, indent=2),
    "one line": lambda *cells: notebook(*cells, separators=(",", ":")),
    "strings": lambda *cells: notebook(*cells, as_lines=False),
    "Windows": lambda *cells: "\ufeff" + notebook(*cells, indent="\t").replace("\n", "\r\n"),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_the_layout_stays(folder, layout):
    folder.write({"a.ipynb": layout("", "old('é')\n\n", "begin(); end()", "# note")})
    assert folder.run(".").exit_code == 0
    wrapped = "with guard:\n    begun()\n    end()"
    assert folder.read("a.ipynb") == layout("", "new('é')\n\n", wrapped, "# note")


def test_untouched_lines_keep_their_escapes(folder):
    text = notebook("x = '<a/>'\nold()").replace("<a/>", "\\u003ca\\/>")
    folder.write({"a.ipynb": text})
    folder.run(".")
    assert folder.read("a.ipynb") == text.replace('"old()"], "meta', '"new()"], "meta')


@pytest.mark.parametrize(
    "cell",
    [
        "!pip install it's (\n@()",
        "!echo old() \\\n    more\n@()",
        "%cd /content\n@()\n%matplotlib inline",
        "files = !ls old()\na, b = %sx ls\n@()",
        "if x:\n    !rm old()\n    @()",
        "old?\n??old\n@()",
        "pip install torch\ncd ..\nls = @()\nrun (@())",
        "x = (1\n% @())\ns = '''\n!old()\n'''",
        "x = 1 \\\n% @()",
        "%%time\n@()",
        "%time y = @()  # why\nfor _ in x:\n    %timeit -n 1 @()",
        "%%bash\nold()\n'''",
        "# title\n\n%%writefile a.py\n@()\n",
        "%%writefile notes.txt\nold()",
        "%%writefile -a 'my script.py'\r\n\r\n@()\r\n",
        "%%unknown --flag\n@()",
        "%%capture\n%%time\n!ls\n@()",
        "x = %time old()\n@()",
        "d = {}\nd['a'] = !ls\nprint('a=%d' % @())",
        "(a,\n b) = !ls\nd['a=b'] = \\\n  !ls\n@()  # x = !y",
        "time @()",
        "/print old()\n,print old()\n@()",
        "  x = 1\n  y = 2",
        ">>> import os\n>>> if os:\n...     pass",
        "In [1]: import os",
        "!ls\r\n@()\r\n",
        "await @()",
    ],
)
def test_magics_stay_and_the_python_between_them_is_fixed(folder, cell):
    folder.write({"a.ipynb": notebook(cell.replace("@", "old"), "old()")})
    assert folder.run(".").stderr == ""
    assert folder.read("a.ipynb") == notebook(cell.replace("@", "new"), "new()")


@pytest.mark.parametrize("cell", ["  x = 1\n  old()", ">>> x = 1\n>>> old()"])
def test_a_cell_that_is_fixed_loses_the_margin_that_ipython_strips(folder, cell):
    folder.write({"a.ipynb": notebook(cell)})
    folder.run(".")
    assert folder.read("a.ipynb") == notebook("x = 1\nnew()")


def test_scripts_are_files_of_their_own_within_the_notebook(folder):
    def cells(main, other, first):
        return notebook(
            f"%%writefile other.py\n{other}",
            "%%writefile main.py\n" + first + "import other\n",
            f"%%writefile -a main.py\n{main}\n",
            "%%writefile main.py\nbad()",
        )

    folder.write({"a.ipynb": cells("pair()", "partner()", "")})
    result = folder.run(".")
    assert folder.snapshot() == {
        "a.ipynb": cells("paired()", "partnered()", "prepare()\n").encode()
    }
    assert "a.ipynb:cell 5:2:1: TEST002" in result.stdout
    assert "Checked 1 file, changed 1 " in result.stdout


def test_magics_move_with_their_block(folder):
    folder.write({"a.ipynb": notebook("begin()\n!ls\n%time f()\nend()")})
    folder.run(".")
    expected = "with guard:\n    begun()\n    !ls\n    %time f()\n    end()"
    assert folder.read("a.ipynb") == notebook(expected)


def test_names_resolve_across_cells(folder):
    folder.write({"a.ipynb": notebook("import apex as nv", "!ls\nx = nv.amp")})
    assert folder.run("check").stdout.startswith("a.ipynb:cell 3:2:5: APEX001")


def test_a_new_line_stays_in_the_cell_of_its_statement(folder):
    cells = ["import other", "!ls", "pair()"]
    folder.write({"a.ipynb": notebook(*cells), "other.py": "partner()\n"})
    folder.run(".")
    assert folder.read("a.ipynb") == notebook("prepare()\nimport other", "!ls", "paired()")


def test_a_cell_magic_stays_on_top(folder):
    folder.write({"a.ipynb": notebook("%%time\nimport other\npair()"), "other.py": "partner()"})
    folder.run(".")
    assert folder.read("a.ipynb") == notebook("%%time\nprepare()\nimport other\npaired()")


def test_a_line_in_a_message_is_told_by_its_cell(folder):
    code = "with torch.autocast('cuda'):\n    optimizer.step()"
    folder.write({"a.ipynb": notebook("import torch\noptimizer = torch.optim.SGD(p)", code)})
    assert " line 1 of cell 3" in folder.run("check").stdout


def test_an_edit_across_cells_is_refused(folder):
    text = notebook("begin()", "end()")
    folder.write({"a.ipynb": text})
    assert "a.ipynb:cell 2:1: error: the fix for TEST004" in folder.run(".").stderr
    assert folder.read("a.ipynb") == text


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: text * 2, "repeat a magic"),
        (lambda text: text[3:], "part one from its statement"),
        (lambda text: text.replace("(name)", "(other)"), "change a magic"),
        (lambda text: text.splitlines(keepends=True)[0], "delete `!unzip {name}`"),
    ],
)
def test_an_edit_that_repeats_tears_or_deletes_a_magic_is_refused(tmp_path, edit, cause):
    source = storage.decode(tmp_path / "a.ipynb", notebook("%time f()\n!unzip {name}").encode())
    with pytest.raises(FileError, match=cause):
        source.with_text(edit(source.text)).encode()


def test_reports_name_the_cell_or_its_line_in_the_json(folder):
    text = notebook("x", "\nbad()", indent=1)
    folder.write({"a.ipynb": text})
    [finding] = json.loads(folder.run("check", "--format", "json").stdout)
    assert (finding["cell"], finding["line"]) == (3, 2)
    line = text.splitlines().index('    "bad()"') - 1
    annotation = folder.run("check", "--format", "github").stdout
    assert f"line={line},col=1,title=TEST002::cell 3, line 2: " in annotation


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (notebook("old()", "x\nprint 1"), "a.ipynb:cell 3:2: error: does not parse"),
        ('{\n"cells": [\n<<<<<<< old()', "a.ipynb:3: error: is not a valid notebook"),
        ('{"worksheets": ["old()"]}', "only format 4"),
        ('{"cells": ["old()"]}', "cell 1 is not an object"),
        ('{"cells": [{"cell_type": "code", "source": ["old()", 1]}]}', "is not text"),
        ("[" * 100_000 + "old()", "is not a valid notebook"),
    ],
    ids=range(6),
)
def test_a_broken_notebook_is_named(folder, text, error):
    folder.write({"a.ipynb": text})
    assert error in folder.run(".").stderr
    assert folder.read("a.ipynb") == text


@pytest.mark.parametrize("text", [notebook("old()", language="R"), notebook(), ""], ids=range(3))
def test_a_notebook_without_python_is_clean(folder, text):
    folder.write({"a.ipynb": text})
    assert folder.run(".").exit_code == 0
    assert folder.read("a.ipynb") == text


@pytest.mark.parametrize("magic", ["%time  # note", "%timeit -n 1 # note", "%prun\t#"])
def test_a_timing_magic_that_holds_only_a_comment(folder, magic):
    folder.write({"a.ipynb": notebook(f"{magic}\nold()")})
    assert folder.run(".").exit_code == 0
    assert folder.read("a.ipynb") == notebook(f"{magic}\nnew()")


@pytest.mark.parametrize("magic", ["%%time", "%%capture out", "%%writefile lib.py"])
def test_a_cell_magic_keeps_a_body(folder, magic):
    folder.write({"a.ipynb": notebook(f"{magic}\nfrom apex import amp\n", "x = 1")})
    assert folder.run(".").exit_code == 0
    assert folder.read("a.ipynb") == notebook(f"{magic}\npass\n", "x = 1")
