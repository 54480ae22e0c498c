"""SyncBatchNorm in one process. Two ranks are covered in test_distributed.py."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from amp_shim.parallel import SyncBatchNorm, convert_syncbn_model


@pytest.mark.parametrize("training", [True, False])
def test_alone_it_is_batchnorm(training, device):
    layer, plain = SyncBatchNorm(3).to(device), nn.BatchNorm2d(3).to(device)
    x = torch.randn(4, 3, 2, 5, device=device)
    assert_close(layer.train(training)(x), plain.train(training)(x))
    assert_close(layer.state_dict(), plain.state_dict())


def test_channel_last_with_residual_and_relu():
    x, z = torch.randn(2, 4, 2, 5, 3)
    expected = nn.BatchNorm2d(3)(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1) + z
    assert_close(SyncBatchNorm(3, channel_last=True, fuse_relu=True)(x, z), expected.relu())


def test_conversion_keeps_state_and_spares_instance_norm():
    model = nn.Sequential(nn.Sequential(nn.BatchNorm1d(3, 0.1, 0.3)), nn.InstanceNorm1d(3)).double()
    nn.init.normal_(model[0][0].weight)
    x = torch.randn(4, 3, 5, dtype=torch.float64)
    expected, state = model(x), model.state_dict()

    assert convert_syncbn_model(model) is model
    assert [type(model[0][0]), type(model[1])] == [SyncBatchNorm, nn.InstanceNorm1d]
    assert_close(model.state_dict(), state)
    assert_close(model(x), expected)


def test_conversion_unfreezes_as_apex_did_and_says_so():
    frozen = nn.BatchNorm1d(3).requires_grad_(False).eval()
    with pytest.warns(UserWarning, match="freeze them after converting"):
        layer = convert_syncbn_model(frozen)
    assert layer.training
    assert layer.weight.requires_grad
