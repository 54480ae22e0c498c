"""O1: the values that ordinary code gave under apex, and the copies of weights that it kept."""

import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import amp_shim as amp
from tests.shim.training import Run, assert_equal, backward, batch, grid, linear, score

pytestmark = pytest.mark.usefixtures("device")


def test_einsum_does_not_overflow():
    Run("O1")
    x = torch.full((2, 4), 200.0)
    assert torch.einsum("id,jd->ij", x, x)[0, 0] == 160_000


def test_einsum_is_lowered_if_registered():
    amp.register_half_function(torch, "einsum")
    Run("O1")
    assert torch.einsum("id,jd->ij", batch(0), batch(0)).dtype == torch.float16


def test_float_functions_give_float32():
    amp.register_float_function(torch, "bmm")
    Run("O1")
    x = torch.full((1, 4, 4), 300.0).half()
    assert torch.bmm(x, x)[0, 0, 0] == 360_000
    assert amp.float_function(lambda a: torch.einsum("i,i->", a, a))(x[0, 0]) == 360_000


def test_a_hand_written_norm_survives_large_activations():
    Run("O1")
    x = torch.tensor([-300.0, 300.0]).half()
    assert ((x - x.mean()) / (x.var(unbiased=False) + 1e-5).sqrt()).tolist() == [-1, 1]


def test_an_identity_warp_of_a_wide_image():
    Run("O1")
    image = (torch.arange(2000) % 2).float().expand(1, 1, 2, 2000)
    points = F.affine_grid(torch.eye(2, 3)[None], list(image.shape), align_corners=False)
    assert (F.grid_sample(image, points, align_corners=False) - image).abs().max() < 0.01


def test_pseudo_inverse():
    x = torch.randn(4, 3)
    expected = torch.linalg.pinv(x)
    Run("O1")
    assert_equal([torch.linalg.pinv(x), x.pinverse()], [expected] * 2)


def test_a_residual_stream_passes_the_range_of_float16():
    hidden = Run("O1").model(batch(0))
    hidden += torch.full((4, 2), 1e5)
    assert (hidden - 1e5).abs().max() < 4


def test_a_metric_summed_on_the_host_does_not_stall():
    Run("O1")
    assert sum(torch.ones(1).half().cpu() for _ in range(2050)) == 2050


@pytest.mark.parametrize("when", ["tensor", "module", "parameter before initialize"])
def test_backward_hooks_are_cast(when):
    model, seen = linear(), []

    def hook(grad):
        seen.append((grad.half() @ torch.eye(grad.shape[-1], device=grad.device)).dtype)

    if when == "parameter before initialize":
        model.weight.register_hook(hook)
    if when == "module":
        model.register_full_backward_hook(lambda module, _, grads: hook(grads[0]))
    run = Run("O1", model)
    output = model(batch(0).requires_grad_())
    if when == "tensor":
        output.register_hook(hook)
    backward(score(output), run.optimizer)
    assert seen == [torch.float16]


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize("lengths", [[3, 3], [3, 2]])
def test_packed_sequences(kind, lengths):
    model, packed = kind(4, 4), pack_padded_sequence(torch.randn(3, 2, 4), lengths)
    expected = model(packed)[0].data
    amp.initialize(model, verbosity=0)
    torch.testing.assert_close(model(packed)[0].data, expected.half(), rtol=0, atol=5e-3)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_keep_small_gradients_in_bfloat16(kind, monkeypatch):
    # torch 2.4 takes oneDNN's LSTM also on a CPU for which that has no bfloat16.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    model, x = kind(4, 4), torch.randn(3, 2, 4)

    def gradient():
        return torch.autograd.grad(1e-10 * model(x)[0].float().sum(), model.weight_ih_l0)[0]

    expected = gradient()
    amp.initialize(model, dtype=torch.bfloat16, verbosity=0)
    assert (gradient() - expected).norm() < 0.05 * expected.norm()
    assert model(x.bfloat16())[0].dtype != torch.float16


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_wrapped_functions_can_still_be_scripted_traced_compiled_and_pickled():
    def function(a, b):
        return torch.add(a @ b.t(), 1) * 2

    Run("O1")
    x = batch(0)
    expected = function(x, x).float()
    for tool in (torch.jit.script, torch.fx.symbolic_trace):
        assert_equal([tool(function)(x, x).float()], [expected])
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert_equal([compiled(x, x)], [expected.half()])
    assert pickle.loads(pickle.dumps(torch.add)) is torch.add
    amp.reset()
    assert_equal([compiled(x, x)], [expected])


def test_operators_compile_whole_under_a_default_device(device):
    def function(a, b):
        return (a * b + a).div(2).cpu()

    Run("O1")
    x = batch(0)
    with torch.device(device):
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
        assert_equal([compiled(x, x)], [function(x, x)])


@pytest.mark.parametrize(
    "use",
    [
        lambda cell, state: F.linear(state, cell.weight_hh),
        lambda cell, state: state @ cell.weight_hh.t(),
        lambda cell, state: cell(state, state),
        lambda cell, state: state @ cell.plain,
    ],
    ids=["linear", "transposed", "cell", "plain tensor"],
)
def test_a_weight_used_many_times_is_kept_in_float16_once(use):
    cell = amp.initialize(nn.RNNCell(128, 128), verbosity=0)
    cell.plain = torch.zeros(128, 128, requires_grad=True)
    state, saved = torch.ones(1, 128), {}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        for _ in range(20):
            state = use(cell, state).tanh()
    assert sum(saved.values()) < 3 * 128 * 128 * 2


@pytest.mark.parametrize("through_data", [False, True])
def test_the_copy_of_a_weight_is_never_stale(through_data):
    model = Run("O1").model
    model.bias.data.zero_()
    first = model(batch(0))
    (model.weight.data if through_data else model.weight.detach()).neg_()
    assert_equal([model(batch(0))], [-first])


def test_a_weight_used_twice_gets_both_gradients():
    def gradient(model):
        inputs = grid(4, 3).requires_grad_()
        score(model(model(inputs))).backward()
        return model.weight.grad, inputs.grad

    expected = gradient(linear(outputs=3))
    assert_equal(gradient(amp.initialize(linear(outputs=3), verbosity=0)), expected)


def test_a_model_with_hooks_can_be_saved():
    model = linear()
    model.weight.register_hook(torch.utils.hooks.unserializable_hook(lambda grad: grad))
    torch.save(Run("O1", model).model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_equal(loaded.parameters(), model.parameters())
