"""The devices that a test can run on."""

import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CUDA = pytest.param("cuda", marks=needs_gpu)

#: A CUDA build of torch 2.4 asks the driver even about some ops on fake tensors.
FAKES_NEED_A_DRIVER = (
    torch.__version__ < "2.5" and torch.backends.cuda.is_built() and not torch.cuda.is_available()
)


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    """Runs the test once for each device type, with that device as the default for new tensors."""
    if request.param == "cpu":
        yield "cpu"
        return
    with torch.device(request.param):
        yield request.param
