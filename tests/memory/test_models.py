"""Which blocks are found, and how much that saves."""

import copy
import io
import pickle
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.devices import CUDA
from tests.memory.training import Block, assert_same, batch, loss_of, saving_memory, stack


@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])
def test_transformer_with_dropout(level, device):
    def program():
        model = stack(lambda: nn.TransformerEncoderLayer(16, 2, 64, 0.1, batch_first=True), 12)
        return model, lambda model: model(torch.randn(4, 64, 16))[..., 0].float().square().mean()

    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):  # The others add in any order.
        said = assert_same(program, level, share=0.25)
    assert said.splitlines()[-1] == (
        "amp_shim: --save-memory recomputes 12 blocks of TransformerEncoderLayer, "
        "from Sequential.0 to Sequential.11."
    )
    assert said.count("recomputes") == 1


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [nn.Conv2d(4, 16, 1), nn.BatchNorm2d(16), nn.ReLU(True), nn.Conv2d(16, 4, 1)]
        self.body = nn.Sequential(*layers, nn.BatchNorm2d(4))

    def forward(self, x):
        out = self.body(x)
        out += x
        return out.relu_()


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_resnet_by_its_blocks_and_not_its_stages(level):
    def program():
        model = nn.Sequential(nn.Conv2d(3, 4, 1), *(stack(Residual, 3) for _ in range(4)))
        return model, lambda model: model(torch.randn(4, 3, 16, 16)).square().mean() / 8

    assert "12 blocks of Residual" in assert_same(program, level, share=0.4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_native_autocast(dtype, device):
    def forward(model):
        with torch.autocast(device, dtype):
            return model(torch.randn(512, 8)).float().square().mean()

    assert_same(lambda: (stack(), forward), share=0.4)


class AsAttributes(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d, self.e, self.f = stack(count=6)

    def forward(self, x):
        return self.f(self.e(self.d(self.c(self.b(self.a(x))))))


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        for _ in range(10):
            x = self.block(x) / 2
        return x


class OwnWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 64) / 8)

    def forward(self, x):
        return x + (x @ self.weight).tanh().sin().cos() @ self.weight.T / 8


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = stack(count=5)

    def forward(self, x):
        return self.blocks(x)


def plain_runs():
    def run():
        return nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8))

    return stack(run)


def looped_by_the_script():
    def forward(blocks):
        x = batch()
        for block in blocks:
            x = block(x)
        return x.square().mean()

    return nn.ModuleList(stack()), forward


def forward_called_directly():
    return stack(), lambda model: model.forward(batch()).square().mean()


@pytest.mark.parametrize("level", ["O0", "O1"])
@pytest.mark.parametrize(
    "program",
    [
        AsAttributes,
        Shared,
        plain_runs,
        looped_by_the_script,
        forward_called_directly,
        pytest.param(lambda: stack(OwnWeights), id="own weights"),
        pytest.param(lambda: stack(Stage, 2), id="stages"),
    ],
)
def test_finds_the_blocks(program, level):
    assert_same(program, level)


class Draws(Block):
    def forward(self, x):
        return x + self.branch(x) * random.random()


@pytest.mark.parametrize("device", [CUDA])
def test_inputs_are_freed_as_the_backward_pass_goes(device):
    model, held = stack().to(device), []
    with saving_memory():
        for _ in range(2):
            x = torch.randn(2**16, 8, device=device, requires_grad=True)
            before = torch.cuda.memory_allocated()
            x.register_hook(lambda _: held.append(torch.cuda.memory_allocated()))
            model(x).sum().backward()
    assert held[-1] - before < 4 * x.nbytes


def test_data_parallel_replicas():
    def replicate(module):
        """What DataParallel does for each GPU."""
        replica = module._replicate_for_data_parallel()
        replica._modules = {key: replicate(child) for key, child in module._modules.items()}
        for name, weight in module.named_parameters(recurse=False):
            setattr(replica, name, weight.clone())
        return replica

    def forward(model):
        return loss_of(replicate(model)) + loss_of(replicate(model))

    assert_same(lambda: (stack(), forward))
    with_random = stack(Draws)
    with saving_memory() as said:
        forward(with_random).backward()
    assert "alone: DataParallel's threads draw" in said.getvalue()


def test_a_head_is_no_block_though_gradients_accumulate():
    body, head = nn.Linear(8, 8), Block()
    with saving_memory() as said:
        for _ in range(3):
            head(body(batch())).sum().backward()
    assert not said.getvalue()


def test_single_layers_are_no_blocks():
    assert not assert_same(lambda: stack(lambda: nn.Linear(8, 8)), share=1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_model_that_checkpoints_its_blocks(reentrant):
    class Model(nn.Sequential):
        def forward(self, x):
            x = x.requires_grad_()
            for block in self:
                x = checkpoint(block, x, use_reentrant=reentrant)
            return x

    assert "recomputes" not in assert_same(lambda: Model(*stack()), share=1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_blocks_that_checkpoint_a_part(reentrant):
    class Partly(Block):
        def __init__(self):
            super().__init__()
            self.inner = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())

        def forward(self, x):
            return x + checkpoint(self.inner, self.branch(x), use_reentrant=reentrant)

    assert_same(lambda: stack(Partly), "O1")


def test_pickles_and_copies_do_not_change():
    model = stack(count=2)
    before = pickle.dumps(model), [set(vars(module)) for module in model.modules()]
    with saving_memory():
        loss = loss_of(model)
        torch.save(model, io.BytesIO())
        twin = copy.deepcopy(model)
        loss.backward()
        assert all(weight.grad is None for weight in twin.parameters())
        loss_of(twin).backward()
        assert all(weight.grad is not None for weight in twin.parameters())
    assert (pickle.dumps(model), [set(vars(module)) for module in model.modules()]) == before


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tracers_and_transforms_see_the_model_as_it_is():
    model, x = stack(count=2), batch()
    slope = torch.func.grad(lambda x: model(x).sum())
    expected = model(x), slope(x)
    with saving_memory() as said:
        traced = [torch.jit.trace(model, x, check_trace=False), torch.fx.symbolic_trace(model)]
        assert not said.getvalue()
        for each in (*traced, torch.jit.script(model)):
            assert torch.equal(each(x), expected[0])
        assert torch.equal(slope(x), expected[1])


class Breaks(Block):
    def forward(self, x):
        y = self.branch(x)
        torch._dynamo.graph_break()
        return x + y


@pytest.mark.parametrize("kind", [Block, Breaks])
def test_compiled_code_is_compiled_as_before(kind):
    def graphs():
        torch.compiler.reset()
        found = []

        def backend(graph, inputs):
            found.append(len(graph.graph.nodes))
            return graph

        model = stack(kind, 3)
        loss_of(torch.compile(model, backend=backend)).backward()
        torch.compile(loss_of, backend=backend)(model).backward()
        return found

    plain = graphs()
    with saving_memory() as said:
        assert graphs() == plain
    assert not said.getvalue()
