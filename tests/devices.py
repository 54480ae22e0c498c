"""The devices that a test can run on."""

import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CUDA = pytest.param("cuda", marks=needs_gpu)


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    """Runs the test once for each device type, with that device as the default for new tensors."""
    if request.param == "cpu":
        yield "cpu"
        return
    with torch.device(request.param):
        yield request.param
