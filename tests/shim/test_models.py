"""What can be done with a model after ``initialize``."""

import copy
import inspect
import io
import pickle
import types
import weakref
from collections import UserDict, defaultdict

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import amp_shim as amp
from tests.shim.training import (
    OK,
    Run,
    assert_equal,
    backward,
    batch,
    grid,
    linear,
    mlp,
    score,
    snapshot,
)

pytestmark = pytest.mark.usefixtures("device")
o1_and_o2 = pytest.mark.parametrize("level", ["O1", "O2"])


def test_direct_call_of_forward_is_cast():
    model = Run("O2").model
    assert_equal([model.forward(batch(0))], [linear()(batch(0))])


def test_forward_keeps_its_signature():
    assert inspect.signature(Run("O2").model.forward) == inspect.signature(linear().forward)


def test_forward_that_the_script_replaced_is_kept():
    model = linear()
    model.forward = types.MethodType(lambda self, x: x @ self.weight.t(), model)
    twin = copy.deepcopy(Run("O2", model).model)
    nn.init.zeros_(model.weight)
    assert_equal([twin(batch(0))], [batch(0) @ linear().weight.t()])


class Spy(nn.Module):
    def forward(self, value):
        self.seen = value
        return value


@pytest.mark.parametrize("kind", [dict, UserDict, lambda items: defaultdict(list, items)])
def test_mappings_keep_their_type_and_the_callers_is_untouched(kind):
    model, given = amp.initialize(Spy(), opt_level="O2"), kind({"x": grid(2)})
    result = model(given)
    assert type(result) is type(model.seen) is type(given)
    assert [m["x"].dtype for m in (given, model.seen)] == [torch.float32, torch.float16]


def test_packed_sequences_and_containers_without_floats():
    model, cache = amp.initialize(Spy(), opt_level="O2"), [torch.arange(2), range(3), b"bytes"]
    assert model(cache) is cache
    assert model(pack_padded_sequence(grid(2, 3), [2, 2, 1])).data.dtype == torch.float32
    assert model.seen.data.dtype == torch.float16


@o1_and_o2
def test_saving_the_whole_model(level):
    run, file = Run(level), io.BytesIO()
    run.train(OK)
    torch.save(run.model, file)
    file.seek(0)
    assert_equal([torch.load(file, weights_only=False)(batch(0))], [run.model(batch(0))])


def test_o1_leaves_no_trace_in_a_pickle():
    assert b"amp_shim" not in pickle.dumps(Run("O1").model)


def test_names_that_saved_models_rely_on():
    from amp_shim._model import CastForward, widen_state_dict

    model = Run("O2").model
    assert type(model.forward) is CastForward
    assert set(vars(model.forward)) == {"model", "inputs", "outputs", "shadowed"}
    assert widen_state_dict.__name__.encode() in pickle.dumps(model)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_o1_model_can_be_scripted():
    model = Run("O1").model
    assert_equal([torch.jit.script(model)(batch(0))], [model(batch(0))])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@o1_and_o2
def test_scripted_model_can_be_initialized(level):
    weights = Run(level, torch.jit.script(linear())).train(OK)[0]["weights"]
    assert weights == Run(level).train(OK)[0]["weights"]


@o1_and_o2
def test_data_parallel(level):
    run = Run(level)
    backward(score(nn.DataParallel(run.model)(batch(0))), run.optimizer)
    assert run.step()["weights"] == Run(level).train(OK)[0]["weights"]


def test_replica_runs_its_own_weights():
    """What DataParallel does for each GPU, which it cannot be made to do with fewer than two."""
    model, other = Run("O2").model, linear(salt=3)
    replica = model._replicate_for_data_parallel()
    replica.weight, replica.bias = other.weight.detach().half(), other.bias.detach().half()
    assert_equal([replica(batch(0))], [other(batch(0))])
    assert_equal([model(batch(0))], [linear()(batch(0))])


def test_replica_is_freed_without_the_garbage_collector():
    replica = Run("O2").model._replicate_for_data_parallel()
    reference = weakref.ref(replica)
    del replica
    assert reference() is None


@pytest.fixture
def _fresh_compiler():
    yield
    torch.compiler.reset()


@pytest.mark.usefixtures("_fresh_compiler")
@pytest.mark.filterwarnings("ignore:.*global hooks on modules")
class TestCompile:
    @o1_and_o2
    def test_whole_graph_is_exact(self, level):
        run = Run(level, mlp(), loss_scale=128.0)
        eager = run.model(batch(0))
        backward(score(eager), run.optimizer)
        expected = snapshot(run.grads())
        run.optimizer.zero_grad()
        compiled = torch.compile(run.model, backend="aot_eager", fullgraph=True)(batch(0))
        backward(score(compiled), run.optimizer)
        assert_equal([compiled, *run.grads()], [eager, *expected])

    @o1_and_o2
    def test_compiling_before_initialize(self, level):
        steps = Run(level, torch.compile(linear(), backend="aot_eager")).train(OK, OK)
        assert steps == Run(level).train(OK, OK)

    def test_float32_block_and_decorator(self):
        class Careful(nn.Linear):
            @amp.float_function
            def forward(self, inputs):
                with amp.disable_casts():
                    return super().forward(inputs)

        run = Run("O1", Careful(3, 2), loss_scale=2.0**24)
        output = torch.compile(run.model, backend="aot_eager")(batch(0).half())
        backward(score(output), run.optimizer)
        assert output.dtype == torch.float32
        assert all(grad.isfinite().all() for grad in run.grads())
        assert (batch(0) @ grid(3, 2)).dtype == torch.float16
