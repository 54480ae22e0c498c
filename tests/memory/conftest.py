import pytest

import amp_shim as amp
from tests.devices import device  # noqa: F401


@pytest.fixture(autouse=True)
def _without_amp():
    yield
    amp.reset()
