"""Finds ops that are missing from the table of casts: ``python -m tests.shim.op_sweep [DEVICE]``.

It runs PyTorch's own samples of every op with and without the O1 casts, and lists each op that
makes float16 out of float32 arguments though apex did not, or that raises only with the casts.
Run it for a new release of PyTorch. It needs the ``expecttest`` package, and takes a few minutes.

On the CPU, the rules that CPU autocast has and CUDA autocast lacks are switched off. They would
hide the matrix products that CUDA autocast reaches inside linear algebra ops.
"""

import contextlib
import itertools
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import amp_shim as amp
from amp_shim._autocast import table
from tests.shim.apex_lists import HALF_FUNCTIONS

SAMPLES = 12
# Written in Python on top of functions that apex cast, or asked for float16 by a sample.
EXPECTED = {
    *HALF_FUNCTIONS,
    *"__rmatmul__ multi_head_attention_forward linear_cross_entropy".split(),
    *"half to chalf".split(),
}
# They hand a product, which apex cast too, to a decomposition that takes no float16.
RAISED_UNDER_APEX = {"pca_lowrank", "svd_lowrank", "linalg.pinv.singular"}
# Parts of their results are memory that nothing has written to.
UNINITIALIZED = ("empty", "_efficient_attention_forward")


class HalfWatch(TorchDispatchMode):
    seen = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.seen |= any(getattr(x, "dtype", None) is torch.float16 for x in tree_leaves(result))
        return result


def run(op, sample):
    """The results, or the error."""
    torch.manual_seed(0)
    try:
        return tree_leaves(op(sample.input, *sample.args, **sample.kwargs))
    except Exception as error:
        return error


def fault(op, sample, dtype):
    with amp.disable_casts():
        plain = run(op, sample)
    if isinstance(plain, Exception):
        return None
    if isinstance(cast := run(op, sample), Exception):
        return f"raises on {dtype}: {str(cast)[:100]}"
    if dtype is not torch.float32 or op.name.rpartition(".")[2] in EXPECTED:
        return None
    with amp.disable_casts(), HalfWatch() as before:
        run(op, sample)
    with HalfWatch() as after:
        run(op, sample)
    if after.seen and not before.seen:
        return "runs in float16"
    # The watch does not see inside an op that has a kernel of its own.
    if not any(word in op.name for word in UNINITIALIZED):
        try:
            torch.testing.assert_close(cast, plain, rtol=1e-5, atol=1e-6, equal_nan=True)
        except AssertionError:
            return "gives another result"
        except TypeError:  # Not a tensor or a number.
            return None
    return None


def without_cpu_only_rules():
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    library = torch.library.Library("aten", "IMPL")
    for name in set(registered("AutocastCPU")) - set(registered("AutocastCUDA")):
        if name.removeprefix("aten::").partition(".")[0] not in table.OPS:
            library.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")
    return library


def main(device="cpu"):
    warnings.simplefilter("ignore")
    _library = without_cpu_only_rules()
    faults = {}
    for op, dtype in itertools.product(op_db, (torch.float32, torch.float16)):
        if dtype not in op.supported_dtypes(device) or op.full_name in RAISED_UNDER_APEX:
            continue
        amp.initialize(torch.nn.Linear(1, 1, device=device), verbosity=0)
        samples = []
        with amp.disable_casts(), contextlib.suppress(Exception):
            samples = list(op.sample_inputs(device, dtype))
        for sample in samples[:: max(1, len(samples) // SAMPLES)]:
            if found := fault(op, sample, dtype):
                faults.setdefault(op.name, found)
    for name, found in faults.items():
        print(f"{name}: {found}")
    print(f"{len(op_db)} ops, {len(faults)} to look at")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
