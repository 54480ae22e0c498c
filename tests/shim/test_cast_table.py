"""O1: no op is less precise than under apex, and none raises where apex ran.

Every test runs on the CPU, on fake CUDA tensors, and on a GPU if there is one.
"""

import contextlib
import operator
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import amp_shim as amp
from amp_shim._autocast import table
from tests.devices import CUDA, FAKES_NEED_A_DRIVER
from tests.shim import apex_lists

HALF, FLOAT = torch.float16, torch.float32


class Tensors:
    def __init__(self, device):
        self.device = device

    def __call__(self, *shape, dtype=FLOAT):
        return torch.full(shape, 0.5, dtype=dtype, device=self.device)

    def half(self, *shape):
        return self(*shape, dtype=HALF)

    def labels(self, *shape):
        return torch.ones(shape, dtype=torch.long, device=self.device)


@pytest.fixture(params=["cpu", "fake", CUDA])
def t(request, monkeypatch):
    """Makes tensors, with the casts on."""
    if request.param == "fake" and FAKES_NEED_A_DRIVER and "attention" in request.node.name:
        pytest.skip("needs a CUDA driver")
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    with FakeTensorMode() if request.param == "fake" else contextlib.nullcontext():
        tensors = Tensors("cpu" if request.param == "cpu" else "cuda")
        model = nn.Module()
        model.register_buffer("anything", tensors(1))
        amp.initialize(model, verbosity=0)
        yield tensors


class Results(TorchDispatchMode):
    """The dtypes that the ops in the block produce."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.dtypes.update(x.dtype for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        return result


def in_float32(function, *args):
    with Results() as results:
        function(*args)
    return FLOAT in results.dtypes and HALF not in results.dtypes


def spellings(name, owners=(torch, torch.Tensor, F)):
    found = [getattr(owner, name) for owner in owners if hasattr(owner, name)]
    assert found
    return found


def product_shapes(name):
    if convolution := re.fullmatch(r"conv(_transpose)?(\d)d", name):
        return [[2] * (2 + int(convolution[2]))] * 2
    matrix, vector, batch = (2, 2), (2,), (2, 2, 2)
    return {
        "conv_tbc": [batch, batch, vector],
        "prelu": [matrix, vector],
        "addmm": [matrix] * 3,
        "addmv": [vector, matrix, vector],
        "addr": [matrix, vector, vector],
        "mv": [matrix, vector],
        "addbmm": [matrix, batch, batch],
        "baddbmm": [batch] * 3,
        "bmm": [batch] * 2,
    }.get(name, [matrix] * 2)


@pytest.mark.parametrize("name", apex_lists.HALF_FUNCTIONS)
def test_apexs_half_list(t, name):
    first, *others = product_shapes(name)
    for function in spellings(name):
        for dtype in (HALF, FLOAT, torch.float64):
            assert function(t(*first, dtype=dtype), *(t(*s) for s in others)).dtype == HALF


@pytest.mark.parametrize("name", ["addmm", "addmv", "addr", "addbmm", "baddbmm"])
@pytest.mark.parametrize(("target", "other"), [(FLOAT, HALF), (HALF, FLOAT)])
def test_products_in_place(t, name, target, other):
    first, *others = product_shapes(name)
    written = t(*first, dtype=target)
    assert getattr(written, f"{name}_")(*(t(*s, dtype=other) for s in others)) is written
    assert written.dtype == target


@pytest.mark.parametrize("name", apex_lists.FLOAT_FUNCTIONS)
def test_apexs_float_list(t, name):
    x = t.half(2, 2)
    more = {"pow": [2], "cumprod": [0], "cumsum": [0], "dist": [x], "renorm": [2, 0, 1.0]}
    for function in spellings(name, (torch, torch.Tensor)):
        assert in_float32(function, x, *more.get(name, []))


@pytest.mark.parametrize("name", sorted(set(apex_lists.FLOAT_FUNCTIONALS) - {"gelu"}))
def test_apexs_float_functionals(t, name):
    x, image, labels = t.half(2, 2), t.half(1, 2, 2, 2), t.labels(2)
    arguments = {
        "interpolate": [image, 4],
        "grid_sample": [image, image, "bilinear", "zeros", False],
        "softplus": [x],
        "normalize": [x],
        "layer_norm": [x, [2], t(2)],
        "local_response_norm": [image, 2],
        "cosine_embedding_loss": [x, x, labels],
        "kl_div": [x, x, None, None, "sum"],
        "multilabel_margin_loss": [x, t.labels(2, 2)],
        "ctc_loss": [t.half(2, 1, 2), t.labels(1, 1), [2], [1]],
        **dict.fromkeys(["softmin", "softmax", "log_softmax", "group_norm"], (x, 1)),
        **dict.fromkeys(["cross_entropy", "nll_loss", "multi_margin_loss"], (x, labels)),
        **dict.fromkeys(["margin_ranking_loss", "triplet_margin_loss"], (x, x, x)),
    }.get(name, [x, x])
    if name in ("ctc_loss", "grid_sample") and type(x) is not torch.Tensor:
        pytest.skip("asks cuDNN whether it takes the arguments")
    if name == "softmin":  # It negates in float16 first, which is exact.
        assert F.softmin(*arguments).dtype == FLOAT
    else:
        assert in_float32(getattr(F, name), *arguments)


@pytest.mark.parametrize("name", sorted(set(apex_lists.PROMOTED_FUNCTIONS) - {"equal"}))
@pytest.mark.parametrize("order", [(HALF, FLOAT), (FLOAT, HALF)])
def test_apexs_promotions(t, name, order):
    a, b = (t(3, dtype=dtype) for dtype in order)
    arguments = {
        "addcdiv": [a, b, b],
        "addcmul": [a, b, b],
        "cross": [a, b, 0],
        "bilinear": [a, b, t(1, 3, 3), None],
        "cat": [[a, b]],
        "stack": [[a, b]],
    }.get(name, [a, b])
    for function in spellings(name):
        assert function(*arguments).dtype in (FLOAT, torch.bool)


@pytest.mark.parametrize("name", "add sub mul truediv iadd isub imul itruediv pow ipow".split())
def test_operators_promote(t, name):
    function = getattr(operator, name)
    assert function(t.half(2), t(2)).dtype == FLOAT
    assert function(t.half(2), t()).dtype == FLOAT
    assert function(t(2), t.half(2)).dtype == FLOAT


WRITES = {
    "index_put": lambda index, values: ([index], values),
    "index_add": lambda index, values: (0, index, values),
    "index_copy": lambda index, values: (0, index, values),
    "masked_scatter": lambda index, values: (index > 0, values),
    "put": lambda index, values: (index, values),
    "scatter": lambda index, values: (0, index, values),
    "scatter_add": lambda index, values: (0, index, values),
    "scatter_reduce": lambda index, values: (0, index, values, "sum"),
    "lerp": lambda index, values: (values, 0.5),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_result_that_is_wider_than_in_apex_can_be_written_to_a_half_tensor(t, name):
    """A mixture of experts scatters ``logits.softmax(0)``, which apex left in float16."""
    logits = t.half(2)
    arguments = WRITES[name](t.labels(2), logits.softmax(0))
    assert getattr(logits, name)(*arguments).dtype == FLOAT
    assert getattr(logits, f"{name}_")(*arguments) is logits


NOT_CAST_BY_APEX = {
    "einsum": lambda t: torch.einsum("ij,jk->ik", t(2, 2), t(2, 2)),
    "einsum of mixed types": lambda t: torch.einsum("ij,jk->ik", t.half(2, 2), t(2, 2)),
    "tensordot": lambda t: torch.tensordot(t(2, 2), t(2, 2), 1),
    "inner": lambda t: torch.inner(t(2, 2), t(2, 2)),
    "multi_dot": lambda t: torch.linalg.multi_dot([t(2, 2)] * 3),
    "vecdot": lambda t: torch.linalg.vecdot(t(2, 2), t(2, 2)),
    "matrix_power": lambda t: torch.matrix_power(t(2, 2), 3),
    "pinverse": lambda t: torch.pinverse(t(2, 2)),
    "affine_grid": lambda t: F.affine_grid(t(1, 2, 3), [1, 1, 2, 2], align_corners=False),
    "attention": lambda t: F.scaled_dot_product_attention(*[t(1, 1, 2, 8)] * 3),
    "binary_cross_entropy": lambda t: F.binary_cross_entropy(t(2), t(2)),
}


@pytest.mark.parametrize("name", NOT_CAST_BY_APEX)
def test_ops_that_apex_left_in_float32(t, name):
    assert NOT_CAST_BY_APEX[name](t).dtype == FLOAT


def test_every_op_that_cuda_autocast_lowers_is_in_the_table():
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    macro = header.partition("#define AT_FORALL_LOWER_PRECISION_FP(_)")[2].partition("#define")[0]
    lowered = set(re.findall(r"_\((\w+)", macro))
    assert "einsum" in lowered
    # These are reached only from inside ops of the table, where autocast is off.
    inner = {"_thnn_fused_lstm_cell", "_thnn_fused_gru_cell", "_scaled_dot_product_flash_attention"}
    assert lowered - table.OPS.keys() <= inner


def test_a_dtype_that_the_call_asks_for_is_kept(t):
    assert torch.linalg.vector_norm(t.half(2), dtype=HALF).dtype == HALF
    assert t.half(2).sum(dtype=HALF).dtype == HALF


def test_half_operands_of_einsum_and_attention_stay_half(t):
    assert torch.einsum("ij,jk->ik", t.half(2, 2), t.half(2, 2)).dtype == HALF
    assert F.scaled_dot_product_attention(*[t.half(1, 1, 2, 8)] * 3, t(2, 2)).dtype == HALF
