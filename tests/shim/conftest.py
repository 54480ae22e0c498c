import pytest
import torch

import amp_shim as amp
from tests.devices import device  # noqa: F401


@pytest.fixture(autouse=True)
def _fresh_amp():
    torch.manual_seed(0)
    yield
    amp.reset()
