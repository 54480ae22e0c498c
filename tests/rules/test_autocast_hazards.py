"""AMP008 and AMP012 report a line exactly if torch raises there."""

import pytest

from tests import harness

HEAD = "import torch\nx = torch.ones(2, 2)\nmask = x > 0\n"


def assert_reported_if_it_raises(root, line, code, dtype="float16"):
    text = f"{HEAD}with torch.autocast('cpu', dtype=torch.{dtype}):\n    scores = x @ x\n    {line}"
    try:
        exec(text, {})
    except RuntimeError:
        text += f"  # {code}"
    harness.verify(harness.case(text + "\n", select=["AMP"]), root)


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
    assert_reported_if_it_raises(tmp_path, fill.format(value), "AMP008")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "line",
    [
        "scores[mask] = torch.rand(4)",
        "scores[mask] = torch.rand(4).to(scores.dtype)",
        "scores[mask] = torch.rand(4, dtype=scores.dtype)",
        "scores[mask] += torch.rand(4)",
        "scores[mask] = -1e4",
        "scores[0] = torch.rand(2)",
        "scores[:, :1] = torch.rand(2, 1)",
        "scores[torch.arange(2), :] = x",
        "x[~mask | mask] = scores[mask] * 2",
        "x[mask] = scores[mask].float()",
        "x[mask] = scores[mask] + x[mask]",
        "torch.zeros_like(scores)[mask] = scores[mask]",
        "x.index_add_(0, torch.arange(2), scores)",
        "x.index_add_(0, torch.arange(2), scores.float())",
        "torch.index_add(scores, 0, torch.arange(2), source=x)",
        "x.index_copy_(0, torch.arange(2), scores)",
        "x.index_put_((mask,), scores[mask])",
        "x.put_(torch.arange(4), scores)",
        "x.masked_scatter(mask, scores)",
        "scores.scatter(0, mask.long(), x)",
        "scores.scatter_(0, mask.long(), 1.0)",
        "x.scatter_add_(0, mask.long(), src=scores)",
        "x.scatter_reduce(0, mask.long(), scores, 'sum')",
        "scores.new_zeros(2, 2).scatter_add_(0, mask.long(), scores)",
    ],
)
def test_an_assignment_is_reported_exactly_if_torch_raises(tmp_path, line, dtype):
    assert_reported_if_it_raises(tmp_path, line, "AMP012", dtype)
