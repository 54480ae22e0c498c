"""The program model's answers on small projects."""

import ast
import textwrap

import pytest

from codemods.program import constants
from codemods.program.calls import Calls
from codemods.program.conditions import Conditions, guards
from codemods.program.program import Program
from codemods.program.project import Project
from codemods.program.reaching import reaching
from codemods.program.versions import is_guarded
from tests import harness


@pytest.fixture
def probe(tmp_path):
    """Gives the program of main.py, and the argument of each `probe(...)` in that file."""

    def build(main, **others):
        texts = {f"{name}.py": textwrap.dedent(t) for name, t in {"main": main, **others}.items()}
        paths = harness.write(tmp_path, texts)
        project = Project(tmp_path, paths, lambda folder: paths)
        program = Program(project, paths[:1])
        module = program.add(project.module(paths[0]))
        return program, *(module.call_of(name).args[0] for name in module.named("probe"))

    return build


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("import torch as th\nprobe(th.split)", "torch.split"),
        ("from compat import F\nprobe(F.relu)", "torch.nn.functional.relu"),
        ("from compat import *\nprobe(F.relu)", "torch.nn.functional.relu"),
        ("import torch\ndef f(torch):\n    probe(torch.split)", ""),
        ("probe(len)", "builtins.len"),
    ],
)
def test_a_name_is_followed_through_imports(probe, code, name):
    program, node = probe(code, compat="import torch.nn.functional as F")
    assert program.qualified(node) == name


@pytest.mark.parametrize(
    ("body", "values"),
    [
        ("x = 1\nx = 2\nprobe(x)\nx = 3", [2]),
        ("x = 1\nif a:\n    x = 2\nprobe(x)", [1, 2]),
        ("x = 1\nfor _ in a:\n    probe(x)\n    x = 2", [1, 2]),
        ("x = 1\nfor _ in a:\n    probe(x)\n    x = 2\n    break", [1]),
        ("x = 1\ntry:\n    x = 2\n    f()\nexcept E:\n    probe(x)", [1, 2]),
        ("x = 1\nif a:\n    x = 2\n    raise E\nprobe(x)", [1]),
    ],
)
def test_the_assignments_that_reach_a_use(probe, body, values):
    program, node = probe(body)
    assert [program.assigned(store).value for store in reaching(program, node)] == values


def test_a_value_is_followed_through_a_constructor_in_another_file(probe):
    program, node = probe(
        """
        class Job:
            def __init__(self, limit):
                self.limit = limit

            def run(self):
                probe(-self.limit + 1)
        """,
        start="from main import Job\nJob(2 ** 10).run()",
    )
    assert constants.number(program, node) == -1023


def test_a_method_is_chosen_by_the_class_of_its_object(probe):
    program, call = probe(
        "from nets import make\nprobe(make().step())",
        nets="""
        class A:
            def step(self): ...
        class B:
            def step(self): ...
        def make():
            return B()
        """,
    )
    assert [program.parent(f).name for f in program.cached(Calls).targets(call)] == ["B"]


@pytest.mark.parametrize(
    ("test", "truth"),
    [("a.x", True), ("not a.x or a.y", False), ("a.z", None), ("a.mode == 'b'", False)],
)
def test_what_the_guards_of_a_line_say_of_a_test(probe, test, truth):
    program, node = probe(
        f"""
        def f(a):
            if a.y:
                return
            if a.x and a.mode == 'a':
                probe({test})
        """
    )
    conditions = program.cached(Conditions)
    assert conditions.truth(node, conditions.facts(guards(program, node))) is truth


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("try:\n    probe(x)\nexcept ImportError:\n    x = 1", True),
        ("try:\n    probe(x)\nexcept ImportError:\n    raise", False),
        ("try:\n    probe(x)\nexcept KeyError:\n    x = 1", False),
        ("old = lib.__version__ < '2'\nif old:\n    probe(x)", True),
        ("if verbose:\n    probe(x)", False),
    ],
)
def test_code_that_provides_for_other_versions(probe, code, expected):
    assert is_guarded(*probe(code)) is expected


def test_a_nearby_search_leaves_out_what_does_not_fit(probe):
    large = f"x.wanted\n{'#' * 200_000}"
    [program] = probe("import large, small", large=large, small="y.wanted")
    assert [ast.unparse(node) for node in program.nearby.attributes("wanted")] == ["y.wanted"]
    assert len(program.nearby.whole.attributes("wanted")) == 2
