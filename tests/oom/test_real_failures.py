"""Real allocation failures under RLIMIT_AS.

The default model has 8 MiB of weights, and a layer's activations take 0.25 MiB a row.
"""

import json
import shlex
import subprocess
import sys

import pytest
import torch

from tests.oom.conftest import ENVIRONMENT, PROGRAM, Outcome


def assert_advice_works(run, failed, batch, **options):
    assert f"accumulation steps by {failed.factor} " in failed.note
    advised = run(batch=batch // failed.factor, accumulate=2, **options)
    assert advised.output.endswith("trained 3 steps\n"), advised.output
    assert "amp_shim" not in advised.output


def test_forward(run):
    failed = run(batch=160)
    assert failed.status == 1
    assert failed.output.index("DefaultCPUAllocator") < failed.output.index("amp_shim: ")
    assert failed.note.startswith("out of memory on cpu in the forward pass of step 1.")
    assert failed.mebibytes("weights") == (8, 0)
    assert failed.mebibytes("gradients") == (0, 8)
    assert failed.mebibytes("optimizer state") == pytest.approx((0, 16), abs=0.2)
    assert failed.mebibytes("the rest (activations)") == pytest.approx((80, 0), abs=0.2)
    assert failed.mebibytes("failed request") == (40, 0)
    assert failed.mebibytes("room for tensors") == pytest.approx((120, 0), abs=5)
    assert failed.note.index("--save-memory") < failed.note.index("Divide")
    for irrelevant in ["master", "foreach", "no_grad", "zeros", "CUDA", "Mixed", "data set"]:
        assert irrelevant not in failed.note
    # A row needs 2.5 MiB at the peak, and 88 MiB are left: 20 or 32 rows, but not 40.
    assert failed.factor in (5, 8)
    assert_advice_works(run, failed, 160)


def test_backward(run):
    failed = run(batch=48)
    assert "in the backward pass of step 1." in failed.note
    assert failed.factor <= 4
    assert_advice_works(run, failed, 48)


def test_later_step_with_zero_filled_gradients(run):
    failed = run(batch=256, from_step=3, zero_fill=True)
    assert "in the forward pass of step 3." in failed.note
    assert failed.mebibytes("gradients") == (8, 0)
    assert failed.mebibytes("optimizer state") == pytest.approx((16, 0), abs=0.2)
    assert "zero_grad(set_to_none=True)" in failed.note


def test_master_weights(run):
    failed = run(batch=256, opt_level="O2")
    assert failed.mebibytes("weights") == (4, 0)
    assert failed.mebibytes("master weights") == (8, 0)
    assert failed.mebibytes("gradients") == (0, 12)
    assert failed.mebibytes("optimizer state") == pytest.approx((0, 16), abs=0.2)
    assert_advice_works(run, failed, 256, opt_level="O2")


def test_autocast_block_is_taken_into_account(run):
    assert run(batch=256, autocast=True).factor == 8  # float32 would need 16.


def test_state_still_to_come_is_budgeted_for(run):
    options = {"weights": 24, "copies": 256}
    failed = run(batch=256, **options)
    # Without Adam's 48 MiB, a quarter of the batch would seem to fit.
    assert failed.factor >= 8
    assert_advice_works(run, failed, 256, **options)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="fake tensors cannot index by a mask")
def test_transformer_that_computes_its_own_loss(run):
    options = {"model": "tagger", "depth": 2, "budget": 60}
    failed = run(batch=96, **options)
    assert "own output" not in failed.note
    assert_advice_works(run, failed, 96, **options)


def test_loss_outside_the_model(run):
    options = {"copies": 1, "wide_loss": 1024}
    failed = run(batch=256, **options)
    assert "in the forward pass" in failed.note
    assert_advice_works(run, failed, 256, **options)


@pytest.mark.parametrize(("batch", "phase"), [(1, "update"), (256, "forward pass")])
def test_no_batch_fits(run, batch, phase):
    failed = run(batch=batch, weights=40)
    assert f"in the {phase} of step 1." in failed.note
    assert sum(failed.mebibytes("optimizer state")) == pytest.approx(80, abs=0.2)
    assert "No batch size will fit" in failed.note
    assert "Divide" not in failed.note
    assert "--save-memory" not in failed.note


def test_temporaries_of_the_update(run):
    failed = run(batch=1, weights=27, foreach=True)
    assert "27.0 MiB of temporaries. Pass foreach=False" in failed.note
    assert run(batch=1, weights=27, foreach=False).status == 0


def test_one_example_is_too_large(run):
    assert "too little for one example" in run(batch=2, copies=2**17).note


@pytest.mark.parametrize("obstacle", ["branch_on_data", "in_parts"])
def test_no_estimate(run, obstacle):
    failed = run(batch=256, **{obstacle: True})
    assert "No batch factor can be estimated" in failed.note
    assert "--save-memory" in failed.note
    assert "Halve the batch size until it fits" in failed.note
    assert failed.mebibytes("weights") == (8, 0)


def test_evaluation(run):
    options = {"batch": 512, "steps": 2, "from_step": 2, "evaluate_at": 2}
    assert "run it under torch.no_grad()" in run(**options, forget_no_grad=True).note
    failed = run(**options)
    assert "evaluation batch size" in failed.note
    assert "no_grad" not in failed.note
    assert "accumulation" not in failed.note
    assert "--save-memory" not in failed.note


def test_data_set_beside_the_model(run):
    failed = run(batch=256, data_set=50)
    assert "50.0 MiB of the rest is in tensors outside this pass" in failed.note
    assert_advice_works(run, failed, 256, data_set=50)


def test_note_appears_when_the_last_byte_is_taken(run):
    failed = run(batch=1, weights=500)
    assert "outside the model and optimizer" in failed.note
    assert failed.mebibytes("weights")[0] > 110


def test_a_caught_error_is_left_alone(run):
    outcome = run(batch=256, catch="exit")
    assert (outcome.status, outcome.output) == (3, "caught RuntimeError with 1 argument\n")


def test_an_error_raised_from_it_is_explained(run):
    assert "in the forward pass" in run(batch=256, catch="wrap").note


def test_worker_of_mp_spawn(run):
    failed = run(batch=256, worker=True)
    assert "ProcessRaisedException" in failed.output
    assert failed.output.count("amp_shim: ") == 1
    assert "before your command: amp-shim --save-memory The" in failed.note
    assert failed.mebibytes("weights") == (8, 0)


def test_launched_script_that_never_calls_amp(run):
    options = {"budget": 120, "batch": 256, "from_step": 2, "optimizer": "SGD", "shim": False}
    command = [sys.executable, "-m", "amp_shim", PROGRAM, json.dumps(options)]
    process = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=False)
    failed = Outcome(process.returncode, process.stderr)
    assert "in the forward pass of step 2." in failed.note
    assert failed.mebibytes("optimizer state") == (0, 0)
    assert_advice_works(run, failed, 256, optimizer="SGD")


def test_the_command_in_the_note_finishes_the_run():
    def start(*command):
        ended = subprocess.run(
            command, env=ENVIRONMENT, capture_output=True, text=True, check=False
        )
        return Outcome(ended.returncode, ended.stdout + ended.stderr)

    options = {"budget": 120, "batch": 32, "model": "tagger", "depth": 12, "steps": 1}
    failed = start(sys.executable, "-m", "amp_shim", PROGRAM, json.dumps(options))
    program, *arguments = shlex.split(failed.output.partition("amp_shim: ")[2].splitlines()[2])
    assert (program, arguments[0]) == ("amp-shim", "--save-memory")
    assert "trained 1 steps" in start(sys.executable, "-m", "amp_shim", *arguments).output


def test_still_too_large_with_save_memory(run):
    options = {"model": "tagger", "depth": 12, "save_memory": True}
    failed = run(batch=512, **options)
    assert "--save-memory" not in failed.note
    if torch.__version__ >= "2.6":  # Fake tensors cannot index by a mask before.
        assert failed.factor <= 16  # Without recomputing, 32 rows do not fit.
        assert run(batch=512 // failed.factor, steps=1, **options).status == 0
