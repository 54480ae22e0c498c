"""CUDA's autocast rules and GradScaler calls, on fake tensors, which need no GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import amp_shim as amp
from tests.devices import FAKES_NEED_A_DRIVER

HALF, FLOAT = torch.float16, torch.float32


def fake(*shape, dtype=FLOAT):
    return torch.empty(shape, dtype=dtype, device="cuda")


@pytest.fixture
def model(monkeypatch):
    # Otherwise autocast and GradScaler switch themselves off on a machine without a GPU.
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    with FakeTensorMode():
        model = nn.Module()
        model.weight = nn.Parameter(fake(4, 4))
        yield model


OPS = {
    "linear": (lambda x, h: F.linear(x, x), HALF),
    "mm of mixed types": (lambda x, h: torch.mm(h, x), HALF),
    "einsum": (lambda x, h: torch.einsum("ij,jk->ik", x, x), FLOAT),
    "softmax": (lambda x, h: F.softmax(h, 1), FLOAT),
    "log_softmax": (lambda x, h: F.log_softmax(h, 1), FLOAT),
    "layer_norm": (lambda x, h: F.layer_norm(h, [4]), FLOAT),
    "exp": (lambda x, h: h.exp(), FLOAT),
    "pow": (lambda x, h: h.pow(2), FLOAT),
    "sum": (lambda x, h: h.sum(), FLOAT),
    "mse_loss": (lambda x, h: F.mse_loss(h, x), FLOAT),
    "binary_cross_entropy": (lambda x, h: F.binary_cross_entropy(x, x), FLOAT),
    "binary_cross_entropy of half": (lambda x, h: F.binary_cross_entropy(h, x, weight=h), FLOAT),
    "relu": (lambda x, h: h.relu(), HALF),
    "gelu": (lambda x, h: F.gelu(h), HALF),
    "var": (lambda x, h: h.var(), FLOAT),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", OPS)
def test_op_dtype(model, name):
    op, expected = OPS[name]
    amp.initialize(model)
    assert op(fake(4, 4), fake(4, 4, dtype=HALF)).dtype == expected


def test_cpu_tensors_are_left_alone(model):
    amp.initialize(model)
    cpu = torch.empty(4, 4)
    assert (cpu @ cpu).dtype == FLOAT
    assert amp.half_function(lambda a, b: (a.dtype, b.dtype))(cpu, fake(4)) == (FLOAT, HALF)


def test_bfloat16_and_disable_casts(model):
    amp.initialize(model, dtype=torch.bfloat16)
    with amp.disable_casts():
        assert torch.mm(fake(4, 4), fake(4, 4)).dtype == FLOAT
    assert torch.mm(fake(4, 4), fake(4, 4)).dtype == torch.bfloat16


def test_reset_restores_the_ban_on_binary_cross_entropy(model):
    amp.initialize(model)
    amp.reset()
    with torch.autocast("cuda"), pytest.raises(RuntimeError, match="unsafe to autocast"):
        F.binary_cross_entropy(fake(4), fake(4))


@pytest.mark.skipif(FAKES_NEED_A_DRIVER, reason="needs a CUDA driver")
@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="copy_ needs a CUDA build")
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_scale_loss_stays_on_the_device(model, level):
    """Fake tensors have no values, so a host sync would raise. They have no backward either."""
    model, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters()), opt_level=level)
    assert model.weight.dtype == (HALF if level == "O2" else FLOAT)
    for _ in range(2):
        with amp.scale_loss(fake(dtype=HALF), optimizer) as scaled:
            model.weight.grad = torch.empty_like(model.weight)
    assert (scaled.device.type, scaled.dtype) == ("cuda", FLOAT)
    [master] = amp.master_params(optimizer)
    assert (master.grad.device.type, master.grad.dtype) == ("cuda", FLOAT)


@pytest.mark.usefixtures("model")
def test_model_moved_to_the_gpu_too_late():
    model = nn.ParameterList([torch.empty(4)])
    model, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters()), loss_scale=1.0)
    with (
        pytest.warns(UserWarning, match="Move the model before") as caught,
        amp.scale_loss(fake(), optimizer),
    ):
        pass
    assert caught[0].filename == __file__
