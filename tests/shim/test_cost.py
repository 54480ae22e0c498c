"""The costs that can be counted exactly. Time is measured in benchmarks/shim_cost.py."""

import pytest

from benchmarks import shim_cost

with_and_without_accumulation = pytest.mark.parametrize("passes", [1, 2])


@with_and_without_accumulation
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_one_host_sync_a_step(device, level, passes):
    assert shim_cost.syncs(shim_cost.Shim(shim_cost.tiny, device, passes, level)) == 1


@with_and_without_accumulation
def test_o1_peak_memory_is_that_of_a_native_loop(device, passes):
    native = shim_cost.peak_bytes(shim_cost.Native(shim_cost.transformer, device, passes))
    shim = shim_cost.peak_bytes(shim_cost.Shim(shim_cost.transformer, device, passes, "O1"))
    assert shim <= shim_cost.MAX_MEMORY * native
