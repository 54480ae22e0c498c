"""AMP007 and AMP008: code that fails only under autocast, and only where it can get there."""

import pytest
import torch

from tests.rules.projects import assert_marked

TRAIN = """
    import torch
    from nets import model

    with torch.autocast("cuda"):
        model.Net()(x)
"""


def network(*lines, head=""):
    body = "".join(f"        {line}\n" for line in lines)
    return (
        f"import torch\nimport torch.nn.functional as F\n{head}\n"
        f"class Net(torch.nn.Module):\n    def forward(self, q, k, mask):\n{body}"
    )


FORWARDS = {
    "functional": ["F.binary_cross_entropy(q, k)  # AMP007"],
    "under another name": [
        "from torch.nn.functional import binary_cross_entropy as bce",
        "bce(q, k)  # AMP007",
    ],
    "in brackets": ["(F.binary_cross_entropy)(q, k)  # AMP007"],
    "with logits": ["F.binary_cross_entropy_with_logits(q, k)"],
    "autocast off": [
        "with torch.autocast('cuda', enabled=False):",
        "    F.binary_cross_entropy(q, k)",
        "    (q @ k).masked_fill(mask, -1e9)",
    ],
    "product": ["(q @ k / 8).masked_fill(mask, -1e9)  # AMP008"],
    "through variables": [
        "a = torch.einsum('ij,kj', q, k)",
        "b = a.view(2, -1) + 1",
        "b.masked_fill_(mask, value=-2 ** 32 + 1)  # AMP008",
    ],
    "by its name": ["scores = self.f(q)", "torch.full_like(scores, 100_000)  # AMP008"],
    "just past the range": ["torch.bmm(q, k).fill_(65505)  # AMP008"],
    "local constant": ["low = -1e30", "torch.mm(q, k).new_full((2,), low)  # AMP008"],
    "hexadecimal": ["(q @ k).masked_fill(mask, -0xFFFFF)  # AMP008"],
    "constant on a line of its own": [
        "low = (  # not -inf",
        "    -1e9",
        ")",
        "(q @ k).masked_fill(mask, low)  # AMP008",
    ],
    "bracket in a string": ["(q @ k).masked_fill(mask[':)'], -1e9)  # AMP008"],
    "bracket in a comment": [
        "(q @ k  # AMP008",
        ").masked_fill(mask,  # 1) padding",
        "    -1e9)",
    ],
    "comment after a name": [
        "low = -1e9",
        "(q @ k  # AMP008",
        ").masked_fill(mask, low  # for padding.",
        ")",
    ],
    "value before the mask": ["low = -1e9", "(q @ k).masked_fill(value=low, mask=mask)  # AMP008"],
    "mask chosen by a test": ["(q @ k).masked_fill(mask if q.ndim else k, -1e9)  # AMP008"],
    "value chosen by a test": ["(q @ k).masked_fill(mask, -1e9 if self.wide else -1e4)"],
    "values that fit": [
        "(q @ k).masked_fill(mask, -65504)",
        "(q @ k).masked_fill(mask, float('-inf'))",
    ],
    "wider tensors": [
        "scores = (q @ k).float()",
        "scores.masked_fill(mask, -1e9)",
        "logits = F.log_softmax(q @ k, -1)",
        "logits.masked_fill(mask, -1e9)",
        "mask.masked_fill(mask, -1e9)",
        "biased_scores = q @ k + self.bias",
        "biased_scores.masked_fill(mask, -1e9)",
        "(q @ k / torch.FloatTensor([8])).masked_fill(mask, -1e9)",
        "torch.full_like(q @ k, -1e9, dtype=torch.float32)",
    ],
    "value chosen by type": [
        "scores = q @ k",
        "if scores.dtype == torch.float32:",
        "    scores.masked_fill_(mask, -1e9)",
    ],
}
BOTH = ["F.binary_cross_entropy(q, k)", "(q @ k).masked_fill(mask, -1e9)"]

PROJECTS = {
    "no autocast": {"model.py": network(*BOTH)},
    "another program's autocast": {
        "one/train.py": "import torch\nwith torch.autocast('cuda'):\n    f()\n",
        "two/model.py": network(*BOTH),
    },
    "bfloat16 has the range, and still refuses the loss": """
        import torch

        with torch.autocast("cuda", dtype=torch.bfloat16):
            (q @ k).masked_fill(mask, -1e9)
            torch.nn.functional.binary_cross_entropy(q, k)  # AMP007
    """,
    "constant of another file, script in a sibling folder": {
        "tools/train.py": TRAIN,
        "nets/__init__.py": "",
        "nets/common.py": "HUGE = 1e10\n",
        "nets/model.py": network(
            "(q @ k).masked_fill_(mask.view(1, -1), -HUGE)  # AMP008",
            head="from .common import HUGE",
        ),
    },
    "criterion passed to the loop": {
        "main.py": """
            from torch import nn
            from loop import train

            inside = nn.BCELoss().cuda()  # AMP007
            outside = nn.BCELoss()
            train(inside, outside)
        """,
        "loop.py": """
            import torch

            def train(first, second):
                with torch.autocast("cuda"):
                    first(p, y)
                second(p.float(), y)
        """,
    },
    "another variable of the same name": """
        import torch

        def train():
            loss_fn = torch.nn.BCEWithLogitsLoss()
            with torch.autocast("cuda"):
                loss_fn(p, y)

        def evaluate():
            loss_fn = torch.nn.BCELoss()
            loss_fn(p, y)
    """,
    "helpers that are and are not called under it": {
        "losses.py": """
            import torch
            from torch.nn.functional import binary_cross_entropy as bce

            def training(p, y):
                return bce(p, y)  # AMP007

            def metric(p, y):
                return bce(p, y)

            class EdgeLoss(torch.nn.Module):
                def forward(self, p, y):
                    return bce(p, y)
        """,
        "train.py": """
            import torch
            import losses

            edges = losses.EdgeLoss()
            with torch.autocast("cuda"):
                losses.training(p, y)
            losses.metric(p, y) + edges(p, y)
        """,
    },
}


@pytest.mark.parametrize("name", FORWARDS)
def test_forward(tmp_path, name):
    files = {"train.py": TRAIN, "nets/model.py": network(*FORWARDS[name])}
    assert_marked(tmp_path, files, "AMP")


@pytest.mark.parametrize("name", PROJECTS)
def test_project(tmp_path, name):
    assert_marked(tmp_path, PROJECTS[name], "AMP")


@pytest.mark.parametrize(
    "fill",
    [
        "scores.masked_fill(mask, {})",
        "scores.index_fill_(0, mask.long()[0], {})",
        "scores.fill_({})",
        "torch.full_like(scores, {})",
        "scores.new_full((2,), {})",
    ],
)
@pytest.mark.parametrize("value", ["-6e4", "-65504.0", "-7e4", "1.5E5", "-10 ** 9", "1_000_000"])
def test_a_fill_is_reported_exactly_if_torch_raises(tmp_path, fill, value):
    text = (
        "import torch\nx = torch.ones(2, 2)\nmask = x > 0\n"
        "with torch.autocast('cpu', dtype=torch.float16):\n"
        f"    scores = x @ x\n    {fill.format(value)}"
    )
    try:
        exec(text, {"torch": torch})
    except RuntimeError:
        text += "  # AMP008"
    assert_marked(tmp_path, text + "\n", "AMP")
