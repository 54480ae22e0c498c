"""Compares the casts of `--cpu` with CUDA's own, on PyTorch's samples of its ops.

`python -m tests.cpu.op_sweep` takes every op, on a GPU if there is one and otherwise on fake CUDA
tensors. It lists each op whose results have other dtypes, or that only one side refuses.
"""

import contextlib
import itertools
import sys
import warnings

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.cpu.forks import on_cpu

SAMPLES = 3
REFUSALS = ("unsafe to autocast", "at::autocast::prioritize")
# The dtype of an op's first argument, of its others, and of the autocast block.
HALF, BRAIN, FLOAT = torch.float16, torch.bfloat16, torch.float32
DTYPES = [(FLOAT, FLOAT, HALF), (HALF, HALF, HALF), (HALF, FLOAT, HALF), (HALF, HALF, BRAIN)]
DTYPES += [(torch.float64, torch.float64, HALF)]


def samples(op):
    torch.manual_seed(0)
    with contextlib.suppress(Exception):
        found = list(op.sample_inputs("cpu", FLOAT))
        return found[:: max(1, len(found) // SAMPLES)][:SAMPLES]
    return []


def outcome(op, sample, dtypes, move):
    """The dtypes of the results, the refusal, or None if the op does not run for another reason."""

    def moved(values, dtype):
        def one(tensor):
            return move(tensor, dtype if tensor.dtype is FLOAT else tensor.dtype)

        return tree_map_only(torch.Tensor, one, values)

    first, others, block = dtypes
    try:
        input = moved(sample.input, first)
        args, kwargs = moved((sample.args, sample.kwargs), others)
        # Without a GPU, `torch.autocast` would switch itself off.
        torch.set_autocast_enabled("cuda", True)
        torch.set_autocast_dtype("cuda", block)
        results = tree_leaves(op(input, *args, **kwargs))
        return [str(each.dtype) for each in results if isinstance(each, torch.Tensor)]
    except Exception as error:
        return next((words for words in REFUSALS if words in str(error)), None)
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", HALF)


def outcomes(cases, move):
    return [outcome(op, sample, dtypes, move) for op, sample, dtypes in cases]


def real(tensor, dtype):
    return tensor.to("cuda", dtype)


def fake(tensor, dtype):
    return torch.empty(tensor.shape, dtype=dtype, device="cuda")


def compare(ops, on_gpu=False):
    """The cases that both sides could run, as the op's name, the dtypes and the two outcomes."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = [(op, *rest) for op in ops for rest in itertools.product(samples(op), DTYPES)]
        ours = on_cpu(outcomes, cases, real, start="fork")
        with contextlib.nullcontext() if on_gpu else FakeTensorMode():
            theirs = outcomes(cases, real if on_gpu else fake)
    both = zip(cases, ours, theirs, strict=True)
    return [(op.name, dtypes, a, b) for (op, _, dtypes), a, b in both if a and b]


def main(shard="0", shards="1"):
    compared = compare(op_db[int(shard) :: int(shards)], on_gpu=torch.cuda.device_count() > 0)
    differing = {name: rest for name, *rest in compared if rest[1] != rest[2]}
    for name, (dtypes, ours, theirs) in differing.items():
        print(f"{name} of {dtypes}: {ours} on the CPU, {theirs} on CUDA")
    print(
        f"{len(compared)} calls of {len({row[0] for row in compared})} ops, {len(differing)} differ"
    )
    return bool(differing)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
