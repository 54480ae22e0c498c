"""Pieces are followed through the project's own imports."""

import pytest

from tests.views import harness

HELPERS = """
    import torch
    from torch import nn


    def halves(t):
        return t.tanh().chunk(2)


    def first(t):
        return halves(t)[0]


    def views(t):
        return t.split([1, 5])


    def copies(t):
        return [piece.clone() for piece in t.chunk(2)]


    def bump(t):
        t += 1


    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, t):
            return t.view_as(t)


    class Halves(nn.Module):
        def forward(self, t):
            return halves(t)

        def project(self, t):
            return halves(t)


    class First(nn.Module):
        def forward(self, t):
            return first(t)


    class Bold(nn.Module):
        def __init__(self):
            super().__init__()
            self.act = nn.ReLU(True)

        def forward(self, t):
            return self.act(t)
"""
USERS = {
    "a function": """
        import torch
        from pkg.helpers import halves
        def f(x):
            a, b = halves(x)
            a += 1  # VIEW001
    """,
    "a file that never names torch": """
        from pkg.helpers import halves
        def f(x):
            a, b = halves(x)
            a += 1  # VIEW001
    """,
    "one piece, through a relative import of the module": """
        import torch
        from . import helpers as h
        def f(x):
            a = h.first(x)
            a = a.view(-1)
            a[0] = 1  # VIEW001
    """,
    "a package's own import": """
        import pkg
        def f(x):
            parts = pkg.halves(x)
            a = parts[0]
            a.mul_(2)  # VIEW001
    """,
    "a star import": """
        from pkg.helpers import *
        def f(x):
            a, b = x.tanh().chunk(2)
            bump(a)  # VIEW001
    """,
    "an import inside the function": """
        def f(x):
            from pkg.helpers import bump
            a, b = x.tanh().chunk(2)
            bump(a)  # VIEW001
    """,
    "a submodule that gives pieces": """
        from torch import nn
        from pkg.helpers import Halves
        class Net(nn.Module):
            def __init__(self):
                self.halves = Halves()
            def forward(self, x):
                a, b = self.halves(x)
                a *= 2  # VIEW001
    """,
    "one piece from a submodule, and a second fault below it": """
        import torch
        from pkg.helpers import First
        class Net(torch.nn.Module):
            def __init__(self):
                self.first = First()
            def forward(self, x):
                a = self.first(x)
                a *= 2  # VIEW001
                b, c = x.tanh().chunk(2)
                b += a  # VIEW001
    """,
    "a fault below an unread call, where there is no constructor to ask": """
        import torch
        def f(x, model):
            a, b = x.tanh().chunk(2)
            model(a)
            b += 1  # VIEW001
    """,
    "an inherited method": """
        import torch
        from pkg.helpers import Halves
        class Net(Halves):
            def forward(self, x):
                a, b = self.project(x)
                a *= 2  # VIEW001
    """,
    "a submodule that writes": """
        from torch import nn
        from pkg import helpers
        class Net(nn.Module):
            def __init__(self):
                self.body = nn.Sequential(helpers.Bold(), nn.Linear(6, 6))
            def forward(self, x):
                a, b = x.tanh().chunk(2)
                return self.body(a)  # VIEW001
    """,
    "a Function": """
        from pkg.helpers import Reverse
        def f(x):
            return Reverse.apply(x * 2).relu_()  # VIEW003
    """,
    "copies": """
        import torch
        from pkg.helpers import copies
        def f(x):
            a, b = copies(x)
            a += 1
    """,
    "a library that we cannot read": """
        import torch
        from elsewhere import halves
        def f(x):
            a, b = halves(x)
            a += 1
    """,
}
THROUGH = """
    import torch
    from pkg.helpers import views
    def f(x):
        a, b = views(x)
        a += 1
"""


def package(user):
    init = "from .helpers import halves\n"
    return harness.dedented(
        {"pkg/__init__.py": init, "pkg/helpers.py": HELPERS, "pkg/user.py": user}
    )


@pytest.mark.parametrize("name", USERS)
def test_found_and_fixed_across_files(name, tmp_path):
    files = package(USERS[name])
    assert harness.places(tmp_path, harness.check(tmp_path, files)) == harness.marked(files)
    fixed, left = harness.fix(tmp_path, files)
    assert left == []
    assert (fixed != files) == bool(harness.marked(files))


def test_the_message_names_the_line_that_made_the_piece(tmp_path):
    (finding,) = harness.check(tmp_path, package(USERS["a function"]))
    assert finding.message == (
        "`a` is a piece from the chunk on line 6 of helpers.py and is written in place; "
        "use `a = a + 1`"
    )


def test_a_cut_is_changed_in_its_own_file(tmp_path):
    files = package(THROUGH)
    fixed, _ = harness.fix(tmp_path, files)
    assert fixed["pkg/user.py"] == files["pkg/user.py"]
    assert "return t.tensor_split([1])" in fixed["pkg/helpers.py"]


def test_circles_of_imports_and_calls_end(tmp_path):
    files = {
        "a.py": "import torch\nfrom b import g, h\ndef f(x):\n    p, q = g(x)\n    p += h(q)\n",
        "b.py": "from a import h\ndef g(x):\n    return g(x) if x.dim() else x.chunk(2)\n",
    }
    assert harness.places(tmp_path, harness.check(tmp_path, files)) == [("a.py", 5, "VIEW001")]
