import pytest
import torch
from torch import nn
from torch.testing import assert_close

from amp_shim.normalization import FusedLayerNorm, FusedRMSNorm

both = pytest.mark.parametrize("cls", [FusedLayerNorm, FusedRMSNorm])


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("shape", [6, (3, 6), torch.Size([6])])
@pytest.mark.parametrize(
    ("ours", "theirs"), [(FusedLayerNorm, nn.LayerNorm), (FusedRMSNorm, nn.RMSNorm)]
)
def test_matches_torch(ours, theirs, shape, affine, device):
    layer = ours(shape, elementwise_affine=affine).to(device)
    reference = theirs(shape, eps=1e-5, elementwise_affine=affine).to(device)
    assert_close(layer.state_dict(), reference.state_dict())
    for param in reference.parameters():
        nn.init.normal_(param)
    layer.load_state_dict(reference.state_dict())
    # Small enough that a wrong default for eps would show.
    x = (0.01 * torch.randn(2, 3, 6, device=device)).requires_grad_()

    def output_and_gradients(module):
        output = module(x)
        return output, torch.autograd.grad(output.sin().sum(), [x, *module.parameters()])

    assert_close(output_and_gradients(layer), output_and_gradients(reference))


def test_fourth_argument_is_not_bias():
    assert FusedLayerNorm(4, 1e-5, True, False).bias is not None


@both
def test_large_half_inputs_do_not_overflow(cls, device):
    x = 1000 * torch.randn(2, 8, device=device)
    output = cls(8).to(device).half()(x.half())
    assert output.dtype == torch.float16
    assert_close(output.float(), cls(8).to(device)(x), rtol=0, atol=5e-3)


@both
def test_is_not_mistaken_for_a_torch_layer(cls):
    assert not isinstance(cls(4), nn.LayerNorm | nn.RMSNorm)


@both
@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_can_be_scripted(cls, affine):
    layer, x = cls(4, elementwise_affine=affine), torch.randn(2, 4)
    assert_close(torch.jit.script(layer)(x), layer(x))
