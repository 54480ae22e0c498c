import gc
import sys
import threading
import weakref

import pytest
import torch
from torch import nn

import amp_shim as amp
from amp_shim import _process
from tests.shim.training import BIG, OK, Run, assert_equal, batch, linear, scale, sgd

pytestmark = pytest.mark.usefixtures("device")

REPORT = """\
Selected optimization level O2:  FP16 training with FP32 batchnorm and FP32 master weights.

Defaults for this optimization level are:
enabled                : True
opt_level              : O2
cast_model_type        : torch.float16
patch_torch_functions  : False
keep_batchnorm_fp32    : True
master_weights         : True
loss_scale             : dynamic
Processing user overrides (additional kwargs that are not None)...
After processing overrides, optimization options are:
enabled                : True
opt_level              : O2
cast_model_type        : torch.float16
patch_torch_functions  : False
keep_batchnorm_fp32    : False
master_weights         : True
loss_scale             : 128.0
"""


def test_report(capsys):
    amp.initialize(linear(), opt_level="O2", keep_batchnorm_fp32="False", loss_scale="128")
    assert capsys.readouterr().out == REPORT


def test_verbosity_0_is_silent(capsys):
    Run("O1", verbosity=0).train(BIG)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("level", "weight", "master", "output"),
    [
        ("O1", torch.float32, torch.float32, torch.bfloat16),
        ("O2", torch.bfloat16, torch.float32, torch.float32),
        ("O3", torch.bfloat16, torch.bfloat16, torch.float32),
    ],
)
def test_bfloat16(level, weight, master, output):
    run = Run(level, dtype=torch.bfloat16)
    [step] = run.train(OK)
    assert (run.model.weight.dtype, run.masters()[0].dtype) == (weight, master)
    assert run.model(batch(0)).dtype == output
    assert run.model.state_dict()["weight"].dtype == torch.float32
    assert scale() == 1.0
    amp.reset()
    assert step["weights"] == Run("O0").train(OK)[0]["weights"]


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_bfloat16_scales_if_asked(level):
    run = Run(level, dtype=torch.bfloat16, loss_scale="dynamic")
    assert [step["applied"] for step in run.train(float("inf"), OK)] == [False, True]


def test_o3_with_master_weights():
    run = Run("O3", master_weights=True)
    assert run.train(OK)[0]["masters"] == Run("O2").train(OK)[0]["masters"]
    assert run.masters()[0].dtype == torch.float32


def test_o1_without_patching():
    assert Run("O1", patch_torch_functions=False).model(batch(0)).dtype == torch.float32


class FP16_Optimizer:
    pass


@pytest.mark.parametrize(
    ("options", "error", "advice"),
    [
        ({"opt_level": "02"}, RuntimeError, "letter O"),
        ({"opt_level": "O1", "master_weights": False}, RuntimeError, "Leave it as None"),
        ({"loss_scale": 0}, ValueError, "positive number"),
        ({"dtype": torch.float32}, ValueError, "opt_level='O0'"),
        ({"keep_batchnorm_fp32": 1}, AssertionError, "must be True, False"),
        ({"optimizers": FP16_Optimizer()}, RuntimeError, "the optimizer that it wraps"),
        ({"optimizers": ()}, TypeError, "got tuple"),
        ({"min_loss_scale": -1.0}, ValueError, "min_loss_scale"),
        ({"max_loss_scale": 0.0}, ValueError, "max_loss_scale"),
    ],
)
def test_refused_call_says_what_to_do_and_changes_nothing(options, error, advice):
    model = linear()
    with pytest.raises(error, match=advice):
        amp.initialize(model, **{"opt_level": "O2", **options})
    assert_equal(model.parameters(), linear().parameters())
    assert not hasattr(amp._amp_state, "opt_properties")


def test_scheduler_is_not_taken_for_a_wrapped_optimizer():
    model = linear()
    with pytest.raises(TypeError, match="got StepLR"):
        amp.initialize(model, torch.optim.lr_scheduler.StepLR(sgd(model), 1))


def test_cudnn_must_be_on(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    with pytest.raises(RuntimeError, match="cudnn"):
        amp.initialize(linear())


def test_half_model_can_be_allowed():
    amp._amp_state.allow_incoming_model_not_fp32 = True
    assert Run("O2", linear().half()).train(OK) == Run("O2").train(OK)


@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
def test_same_model_again_with_a_new_optimizer(level):
    first = Run("O2")
    first.backward()
    first.model.float().zero_grad()
    assert Run(level, first.model).train(OK, OK) == Run(level).train(OK, OK)
    assert first.model(batch(0)).dtype == (torch.float16 if level == "O1" else torch.float32)


def test_casts_outlive_a_later_initialize_and_say_so():
    Run("O1")
    with pytest.warns(UserWarning, match=r"amp\.reset\(\)"):
        Run("O0")
    assert linear()(batch(0)).dtype == torch.float16


@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])
def test_folds_leave_nothing_alive(level):
    def fold():
        run = Run(level)
        run.train(OK, BIG)
        run.backward(delay_unscale=True)
        return map(weakref.ref, [run.model, run.optimizer, run.model.weight, *run.masters()])

    refs = [ref for _ in range(3) for ref in fold()]
    gc.collect()
    assert [ref for ref in refs if ref() is not None] == []


def process_state(device):
    """Everything that amp might replace, whether or not it says so."""
    owners = [
        *(torch, torch.Tensor, nn.functional, nn.Module, nn.parallel.DistributedDataParallel),
        *(torch.autograd, torch.autograd.graph, torch.autograd.Function),
        *(
            torch.autograd.function.BackwardCFunction,
            torch.utils.data.dataloader._BaseDataLoaderIter,
        ),
        sys.modules["torch.multiprocessing.spawn"],
    ]
    return {
        "attributes": {
            (owner.__name__, name): id(value)
            for owner in owners
            for name, value in vars(owner).items()
            if callable(value) or isinstance(value, staticmethod) or name == "sys"
        },
        "kernels": torch._C._dispatch_dump("aten::einsum"),
        "autocast": (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)),
        "cache": torch.is_autocast_cache_enabled(),
        "module hooks": len(nn.modules.module._global_forward_pre_hooks),
        "optimizer hooks": len(sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks),
        "profile": threading.getprofile(),
        "excepthook": sys.excepthook,
        "changes": _process.in_force(),
    }


def test_disabled_amp_leaves_the_process_and_its_arguments_untouched(device):
    model = linear()
    optimizer = sgd(model)
    before = process_state(device), set(vars(model)), set(vars(optimizer))
    amp.initialize(model, optimizer, enabled=False, opt_level="O2")
    assert (process_state(device), set(vars(model)), set(vars(optimizer))) == before


def test_reset_undoes_any_number_of_initializations(device):
    sgd(linear())  # The first optimizer imports more of torch.
    before = process_state(device)
    amp.register_half_function(torch, "einsum")
    Run("O2").train(OK)
    for dtype in (torch.float16, torch.bfloat16, torch.float16):
        Run("O1", dtype=dtype).train(OK)
    assert process_state(device) != before
    amp.reset()
    assert process_state(device) == before
    assert vars(amp._amp_state) == {}
