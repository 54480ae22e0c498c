"""What a fix must keep besides values: TorchScript, layout and the meaning of a script."""

import textwrap

import pytest
import torch

from tests import harness
from tests.views import execution

SCRIPTED = [
    "a, b = (x * 2).chunk(2)\na *= x[0]\nb.clamp_(0.0, 1.0).exp_()\nreturn a + b",
    "a, b = (x * 2).chunk(2)\nfor i in range(2):\n    a[i] = a[i + 1].sin()\nreturn a + b",
    "a, b = x.chunk(2, 1)\na += 1\nreturn b",
    "a, b, c = x.split([1, 2, 3])\nb += 1\nreturn c",
    "for part in x.split(4):\n    part += 1\nreturn x",
    "for part in x.chunk(4, dim=1):\n    part += 1\nreturn x",
    "parts = (x * 2).unbind(1)\nparts[0].neg_()\nreturn torch.stack(parts)",
    "for row in x.view(3, 12):\n    row.neg_()\nreturn x",
]


def function(body):
    return f"def f(x: torch.Tensor):\n{textwrap.indent(body, '    ')}\n"


def fixed(root, source):
    return harness.fix(root, {"program.py": source}, "VIEW").files["program.py"]


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("body", SCRIPTED)
def test_torchscript_gives_the_same(body, tmp_path):
    before = "import torch\n" + function(body)
    after = fixed(tmp_path, before)
    assert after != before
    units = [torch.jit.CompilationUnit(text.partition("\n")[2]) for text in (before, after)]
    old, new = (execution.observe(unit.f, grad=False) for unit in units)
    torch.testing.assert_close(new, old, rtol=0, atol=0)


@pytest.mark.parametrize("length", range(8))
@pytest.mark.parametrize("cut", ["chunk(2)", "chunk(3)", "chunk(9)", "split(3)", "unbind()"])
def test_reslicing_gives_the_same_views_of_any_length(cut, length, tmp_path):
    body = f"seen = []\nfor t in x.{cut}:\n    t += 1\n    seen.append(t)\nreturn seen"
    before = "import torch\n" + function(body)
    after = fixed(tmp_path, before)
    assert after != before

    def layout(source):
        views = execution.load(source)(torch.zeros(2, length).t())
        return [(t.shape, t.stride(), t.storage_offset(), t.tolist()) for t in views]

    assert layout(after) == layout(before)


def test_one_copy_is_made_before_a_loop(tmp_path):
    body = (
        "a, b = (x * 2).chunk(2)\n{}for i in range(3):\n    a[i, 0] = 0\n    a[i, 1] = 1\nreturn a"
    )
    assert fixed(tmp_path, function(body.format(""))) == function(body.format("a = a.clone()\n"))


def test_comments_and_line_ends_stay(tmp_path):
    body = "a, b = (x * 2).chunk(2)\n# Halve it.\n{}(\n    0.5,  # Really.\n)  # Done.\nreturn a"
    before, after = (function(body.format(call)) for call in ("a.mul_", "a = a.mul"))
    assert fixed(tmp_path, before.replace("\n", "\r\n")) == after.replace("\n", "\r\n")


def test_a_variable_at_the_top_of_a_file_may_be_read_from_outside(tmp_path):
    start = "import torch\nfrom model import net, x\n"
    script = start + "y = net(x)\na, b = y.chunk(2)\na *= 2\n"
    assert "a = a * 2" in fixed(tmp_path, script)
    assert "a *= 2" in fixed(tmp_path, script + "def show():\n    print(y)\n")
    files = {"program.py": script, "main.py": "from program import y\n"}
    assert "a *= 2" in harness.fix(tmp_path, files, "VIEW").files["program.py"]


def test_losses_cut_from_a_model_output_in_a_training_loop(tmp_path):
    source = textwrap.dedent("""
        import torch

        def train(model, batches, three):
            for batch in batches:
                outputs = model(**batch)
                losses = outputs[0].view(6, -1)
                if three:
                    first, second, third = torch.split(losses, batch["n"], dim=0)
                    third*=batch["mask"]
                else:
                    first, second = torch.split(losses, batch["n"], dim=0)
                first*=batch["mask"]
                (first + second + (third if three else 0)).sum().backward()
    """)
    expected = source
    for name in ("first", "third"):
        new = f'{name} = ({name} * batch["mask"]).to({name}.dtype)'
        expected = expected.replace(f'{name}*=batch["mask"]', new)
    assert fixed(tmp_path, source) == expected


@pytest.mark.parametrize(
    "filler",
    [
        "    items = [items, items]\n" * 200,
        "    if items:\n        items = items.view(-1).chunk(2)[0]\n" * 300,
        "".join(f"{'    ' * (depth + 1)}for items in items.chunk(2):\n" for depth in range(18))
        + f"{'    ' * 19}pass\n",
        "    items = items + 1\n" * 7_000,
    ],
    ids=["nested lists", "branches", "loops", "length"],
)
def test_code_too_big_to_follow_is_never_rebound_blindly(filler, tmp_path):
    start = "def f(x, items):\n    y = x * 2\n    a, b = y.chunk(2)\n    a += 1\n"
    (finding,) = harness.check(tmp_path, {"big.py": f"{start}{filler}    return y\n"}, "VIEW")
    assert finding.line == 4
    assert "take ordinary views" in finding.message


def test_the_pieces_of_an_expanded_tensor_see_each_other(tmp_path):
    before = function("a, b = (x * 2).expand(2, 6, 6).unbind()\na += 1\nreturn a * b")
    after = fixed(tmp_path, before)
    results = [
        execution.observe(execution.load(execution.IMPORTS + s), grad=False)
        for s in (before, after)
    ]
    assert after != before
    torch.testing.assert_close(*results)
