"""What users stored with an earlier release still loads, and trains on as it did there."""

from pathlib import Path

import pytest
import torch

import amp_shim as amp
from amp_shim.parallel import _allreduce
from tests.shim.stored.make import build, train


@pytest.fixture(params=["0.1.0", "0.2.0"])
def stored(request):
    return torch.load(Path(__file__).with_name(f"{request.param}.pt"), weights_only=False)


def assert_next_step(model, optimizer, saved, tolerance=1e-4):
    train(model, optimizer)
    masters = list(amp.master_params(optimizer))
    torch.testing.assert_close(masters, saved["next"], rtol=0, atol=tolerance)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_state_dicts(stored, level):
    saved = stored[level]
    model, optimizer = amp.initialize(*build(), opt_level=level, verbosity=0)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    amp.load_state_dict(saved["amp"])
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 256.0, "unskipped": 3}}
    # The recipe in that release's manual.
    for master, values in zip(amp.master_params(optimizer), saved["masters"], strict=True):
        master.data.copy_(values)
    assert_next_step(model, optimizer, saved)


def test_a_pickled_model_still_casts(stored):
    model, _ = stored["O2"]["whole"]
    assert model[0].weight.dtype == torch.float16
    assert model(torch.ones(2, 3)).dtype == torch.float32
    assert model.state_dict().keys() == stored["O2"]["model"].keys()
    assert model.state_dict()["0.weight"].equal(stored["O2"]["model"]["0.weight"])


def test_a_pickled_optimizer_at_o1(stored):
    model, optimizer = amp.initialize(*stored["O1"]["whole"], max_loss_scale=256, verbosity=0)
    assert_next_step(model, optimizer, stored["O1"])


@pytest.mark.parametrize("stored", ["0.2.0"], indirect=True)
def test_the_masters_come_back_from_the_optimizers_state_dict_and_from_its_pickle(stored):
    saved, options = stored["O2"], {"opt_level": "O2", "max_loss_scale": 256, "verbosity": 0}
    model, optimizer = amp.initialize(*build(), **options)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    torch.testing.assert_close(list(amp.master_params(optimizer)), saved["masters"], rtol=0, atol=0)
    model, optimizer = saved["whole"]
    assert_next_step(*amp.initialize(model.float(), optimizer, **options), saved)


@pytest.mark.parametrize("stored", ["0.1.0"], indirect=True)
def test_a_pickled_optimizer_at_o2_is_refused_with_advice_that_works(stored):
    """It holds the masters, with no link to the model, so it never trained it."""
    model, old = stored["O2"]["whole"]
    options = {"opt_level": "O2", "max_loss_scale": 256, "verbosity": 0}
    with pytest.raises(RuntimeError, match=r"new\.load_state_dict\(old\.state_dict\(\)\)"):
        amp.initialize(model.float(), old, **options)
    new = type(old)(model.parameters())
    new.load_state_dict(old.state_dict())
    assert_next_step(*amp.initialize(model, new, **options), stored["O2"], tolerance=1e-3)


def test_the_names_in_a_pickled_ddp_wrapper_resolve():
    for name in ("AllReduce", "reduce_bucket"):
        assert hasattr(_allreduce, name)
