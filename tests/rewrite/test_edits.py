"""Edits keep the layout and the comments of the code around them."""

import ast
from pathlib import Path

import pytest

from codemods import rewrite
from codemods.edits import Append, Code, Insert, Remove, Replace, Unwrap, Wrap
from codemods.files.source import Source
from codemods.program.module import Module


def edited(text, make_edits):
    """Apply the edits that `make_edits` builds from a look-up of nodes by their first words."""
    module = Module(Source(Path("/project/a.py"), text))

    def find(start, kind=ast.stmt):
        nodes = (node for node in module.index.scopes if isinstance(node, kind))
        return next(node for node in nodes if ast.unparse(node).startswith(start))

    return rewrite.apply(module, make_edits(find))


def out_of_place(find):
    node = find("a *=")
    return [Replace(node, Code("{0} = {0} * {1}", (node.target, node.value)))]


CASES = {
    "new function in place of a removed import": (
        "import a\n\nimport b\n# next\nrun()\n",
        lambda find: [
            Remove(find("import b")),
            Insert(find("import b"), "\n\ndef f():\n    pass", after=True),
        ],
        "import a\n\n\ndef f():\n    pass\n\n\n# next\nrun()\n",
    ),
    "part that needs parentheses": (
        "a *= b + c  # why\n",
        out_of_place,
        "a = a * (b + c)  # why\n",
    ),
    "part that needs none": ("a *= (b ** 2)\n", out_of_place, "a = a * b ** 2\n"),
    "part over several lines": (
        "if x:\n    a *= (\n        1  # one\n        - b\n    )\n",
        out_of_place,
        "if x:\n    a = a * (\n        1  # one\n        - b\n    )\n",
    ),
    "one-line suite": ("if x: a *= 2  # c\n", out_of_place, "if x: a = a * 2  # c\n"),
    "non-ASCII before the edit": ("é = 'ü'; a *= 2\n", out_of_place, "é = 'ü'; a = a * 2\n"),
    "semicolons part where they must": (
        "a(); b()  # c\n",
        lambda find: [Wrap(find("b()"), find("b()"), "m")],
        "a()\nwith m:\n    b()  # c\n",
    ),
    "code that libcst rejects, beside the edit": (
        "def f():\n    (x): int = 1\n    a *= 2\n    \\\n    y = 1\n",
        out_of_place,
        "def f():\n    (x): int = 1\n    a = a * 2\n    \\\n    y = 1\n",
    ),
    "form feeds": (
        "z()\n\f\n\fdef f():\n    a *= 2\n\fdef g(): ...\n",
        out_of_place,
        "z()\n\f\n\fdef f():\n    a = a * 2\n\fdef g(): ...\n",
    ),
    "last comment ends in a backslash": ("a *= 2\n# c \\", out_of_place, "a = a * 2\n# c \\"),
    "code that libcst prints differently, inside a wrap": (
        "try:\n    a()\nexcept E :\n    pass\n",
        lambda find: [Wrap(find("try"), find("try"), "m")],
        "with m:\n    try:\n        a()\n    except E :\n        pass\n",
    ),
    "a comment that closes the block above stays there": (
        "if x:\n    z()\n    # end\na()\n",
        lambda find: [Wrap(find("a()"), find("a()"), "m")],
        "if x:\n    z()\n    # end\nwith m:\n    a()\n",
    ),
    "no final newline": ("b = 1\na *= 2", out_of_place, "b = 1\na = a * 2"),
    "code that libcst prints differently": (
        "try:\n    a *= 2\nexcept E :\n    pass\n",
        out_of_place,
        "try:\n    a = a * 2\nexcept E :\n    pass\n",
    ),
    "expression that binds too loosely": (
        "y = x.size\n",
        lambda find: [Replace(find("x", ast.Name), "a + b")],
        "y = (a + b).size\n",
    ),
    "expression inside its own replacement": (
        "f(x, 1)\n",
        lambda find: [Replace(x := find("x", ast.Name), Code("{0}.clone()", (x,)))],
        "f(x.clone(), 1)\n",
    ),
    "insert into a one-line suite": (
        "def f():\n\tif x: a()\n",
        lambda find: [Insert(find("a()"), "if y:\n    b()", after=True)],
        "def f():\n\tif x:\n\t\ta()\n\t\tif y:\n\t\t\tb()\n",
    ),
    "insert below the shebang": (
        "#!/usr/bin/env python\na()\n",
        lambda find: [Insert(find("a()"), "import b")],
        "#!/usr/bin/env python\nimport b\na()\n",
    ),
    "wrap leaves strings alone": (
        'def f():\n  z()\n\n  # about a\n  a = """1\n  2"""\n  b(1,\n    2)\n  c()\n',
        lambda find: [Wrap(find("a ="), find("b("), "m"), Insert(find("b("), "d()", after=True)],
        'def f():\n  z()\n\n  with m:\n    # about a\n    a = """1\n  2"""\n'
        "    b(1,\n      2)\n  d()\n  c()\n",
    ),
    "unwrap keeps the comments of both arms": (
        "if x:  # head\n    a()\nelse:\n    # plain\n    b()\n",
        lambda find: [Unwrap(find("if x"))],
        "# head\n# plain\na()\n",
    ),
    "unwrap an elif": (
        "if w:\n    c()\nelif x:\n    a()\nelse:\n    b()\n",
        lambda find: [Unwrap(find("if x"), "orelse")],
        "if w:\n    c()\nelse:\n    b()\n",
    ),
    "unwrap a try": (
        "try:\n    import a\n    ok = True\nexcept E:\n    ok = False\n",
        lambda find: [Unwrap(find("try")), Remove(find("import a"))],
        "ok = True\n",
    ),
    "remove closes the gap": (
        "import a\n\nimport b\n\n\ndef f(): ...\n",
        lambda find: [Remove(find("import b"))],
        "import a\n\n\ndef f(): ...\n",
    ),
    "remove the last statement of a block": (
        "if x:\n    # note\n    a()\nelse:\n    b()\n",
        lambda find: [Remove(find("a()")), Remove(find("b()"))],
        "if x:\n    # note\n    pass\n",
    ),
    "remove one imported name": (
        "from m import a, b\n",
        lambda find: [Remove(find("b", ast.alias))],
        "from m import a\n",
    ),
    "append on a line of its own": (
        "f(\n    a,\n    b,  # about b\n)\n",
        lambda find: [Append(find("f(", ast.Call), "c=c")],
        "f(\n    a,\n    b,  # about b\n    c=c,\n)\n",
    ),
    "append where only the last have a line each": (
        "f(a, b,\n  c=1,\n)\n",
        lambda find: [Append(find("f(", ast.Call), "d=d")],
        "f(a, b,\n  c=1,\n  d=d,\n)\n",
    ),
    "append before **kwargs": (
        "def f(a, *rest, **more): ...\n",
        lambda find: [Append(find("def f"), "c=None")],
        "def f(a, *rest, c=None, **more): ...\n",
    ),
}


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["LF", "CRLF"])
@pytest.mark.parametrize("name", CASES)
def test_edit(name, newline):
    before, make_edits, after = CASES[name]
    assert edited(before.replace("\n", newline), make_edits) == after.replace("\n", newline)


def test_only_edits_of_one_kind_are_equal():
    node = ast.parse("f()").body[0]
    kinds = (Replace, Insert, Unwrap, Append)
    assert len({kind(node, "body") for kind in kinds * 2}) == len(kinds)
