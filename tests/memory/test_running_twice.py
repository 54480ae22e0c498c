"""Blocks for which a second run is not harmless. Each is made right, left alone, or refused."""

import contextvars
import dataclasses
import gc
import io
import itertools
import os
import queue
import random
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from amp_shim.memory import RecomputationError
from tests.memory.training import Block, assert_same, batch, loss_of, saving_memory, stack

CALLS = 0
TERMS = []
SETTINGS = {"gain": 1.0}
GAIN = contextvars.ContextVar("gain", default=1.0)
LOCAL = threading.local()


def scaled_by(gain, /, **attributes):
    """Ten blocks that scale their branch by ``gain(self)``. The attributes are factories."""

    class Scaled(Block):
        def __init__(self):
            super().__init__()
            for name, make in attributes.items():
                setattr(self, name, make())

        def forward(self, x):
            return x + self.branch(x * gain(self))

    return stack(Scaled)


@pytest.mark.parametrize(
    ("draw", "source"),
    [
        (lambda _: random.uniform(0.5, 1.5), None),
        (lambda _: np.random.rand(), None),
        (lambda _: torch.rand(()), None),
        (lambda self: self.source.random(), lambda: random.Random(1)),
        (lambda self: self.source.rand(), lambda: np.random.RandomState(1)),
        (lambda self: self.source.random(), lambda: np.random.default_rng(1)),
        (lambda self: self.source(), lambda: random.random),
        (lambda self: self.source(), lambda: np.random.rand),
        (lambda self: torch.rand((), generator=self.source), torch.Generator),
    ],
)
def test_random_numbers(draw, source):
    assert_same(lambda: scaled_by(draw, source=source or int), "O1")


@dataclasses.dataclass(slots=True)
class Tally:
    count: int = 0

    def add(self):
        self.count += 1
        return self.count


def count_in_attribute(self):
    self.count += 1
    return self.count


def count_in_item(self):
    self.count[0] += 1
    return float(self.count[0])


def count_in_class(self):
    type(self).count = getattr(type(self), "count", 0) + 1
    return self.count


def count_in_global(_):
    global CALLS
    CALLS += 1
    return CALLS


@pytest.mark.parametrize(
    ("count", "attributes"),
    [
        (count_in_attribute, {"count": int}),
        (count_in_attribute, {"count": lambda: torch.zeros(())}),
        (count_in_item, {"count": lambda: [0]}),
        (count_in_item, {"count": lambda: nn.Parameter(torch.zeros(1), requires_grad=False)}),
        (count_in_item, {"count": lambda: np.zeros(1)}),
        (count_in_item, {"count": lambda: torch.zeros(1)}),
        (count_in_class, {}),
        (count_in_global, {}),
        (lambda self: self.tally.add(), {"tally": Tally}),
    ],
)
def test_counters(count, attributes):
    def program():
        global CALLS
        CALLS = 0
        return scaled_by(lambda self: 1 / count(self), **attributes)

    assert_same(program)


def test_counter_in_a_closure_that_only_the_log_shows():
    def program():
        calls = 0

        def gain(_):
            nonlocal calls
            calls += 1
            return 1

        return scaled_by(gain), lambda model: (loss_of(model), calls)

    assert_same(program)


class OldSpectralNorm(Block):
    """As GANs wrote it before torch had it."""

    def __init__(self):
        super().__init__()
        self.u = nn.Parameter(torch.randn(64), requires_grad=False)

    def forward(self, x):
        weight = self.up.weight
        v = nn.functional.normalize(weight.data.T @ self.u.data, dim=0)
        self.u.data = nn.functional.normalize(weight.data @ v, dim=0)
        return x + self.branch(x) / self.u.dot(weight.mv(v))


class Codebook(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.eye(8))

    def forward(self, x):
        y = x + self.branch(x @ self.codes.clone())
        self.codes.data.lerp_(y[:8].data.tanh(), 0.1)
        return y


class Decays(Block):
    def forward(self, x):
        with torch.no_grad():
            self.up.bias.mul_(0.9)
        return super().forward(x)


def with_layer(wrap):
    def make():
        block = Block()
        block.up = wrap(block.up)
        return block

    return make


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize(
    "kind",
    [
        with_layer(lambda up: nn.Sequential(up, nn.BatchNorm1d(64))),
        with_layer(lambda up: nn.Sequential(up, nn.BatchNorm1d(64, momentum=None))),
        with_layer(nn.utils.spectral_norm),
        with_layer(nn.utils.parametrizations.spectral_norm),
        with_layer(nn.utils.weight_norm),
        with_layer(lambda _: nn.LazyLinear(64)),
        Codebook,
        Decays,
    ],
)
def test_tensors_that_move(kind, passes, device):
    def program():
        model = stack(kind)
        model(batch())
        return model, lambda model: sum(loss_of(model) for _ in range(passes)) / 20

    assert_same(program)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.eval(),
        lambda model: model.requires_grad_(False),
        lambda model: [vars(block).update(gain=0.5) for block in model],
        lambda model: [vars(block.config).update(gain=0.5) for block in model],
        lambda model: [block.tensor.mul_(0.5) for block in model],
        lambda model: SETTINGS.update(gain=0.5),
        lambda model: GAIN.set(0.5),
        lambda model: vars(LOCAL).update(gain=0.5),
    ],
)
def test_a_setting_that_changes_before_backward(change, device):
    def gain(self):
        own = self.gain * self.config.gain * self.drop(self.tensor.clone())
        return own * SETTINGS["gain"] * GAIN.get() * LOCAL.gain

    def forward(model):
        model.train().requires_grad_()
        SETTINGS["gain"] = LOCAL.gain = 1.0
        GAIN.set(1.0)
        loss = loss_of(model)
        change(model)
        model[0].up.requires_grad_()
        return loss

    def program():
        model = scaled_by(
            gain,
            gain=lambda: 1.0,
            config=lambda: types.SimpleNamespace(gain=1.0),
            tensor=lambda: torch.ones(8),
            drop=nn.Dropout,
        )
        return model, forward

    assert_same(program)


def test_an_attention_kernel_chosen_for_the_forward_pass_alone():
    def forward(model):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return model(torch.randn(4, 64, 8))[..., 0].square().mean()

    assert_same(lambda: (stack(lambda: nn.TransformerEncoderLayer(8, 2, 64, 0.0)), forward))


@pytest.mark.parametrize("removed", [False, True])
def test_hooks_that_collect_and_change_features(removed):
    def program():
        model, features = stack(), []

        def collect(layer, inputs, output):
            features.append(output)
            return output * 0.5

        def forward(model):
            hook = model[3].up.register_forward_hook(collect)
            loss = loss_of(model) + sum(feature.square().mean() for feature in features)
            count = len(features)
            features.clear()
            if removed:
                hook.remove()
            return loss, count

        return model, forward

    assert_same(program, share=0.7)


@pytest.mark.parametrize("start", [float, lambda: torch.zeros(())])
def test_auxiliary_losses(start):
    class Auxiliary(Block):
        def forward(self, x):
            y = self.branch(x)
            TERMS.append(y.abs().mean())
            self.term = y.square().mean()
            self.shared.total += y.sin().mean()
            return x + y

    def program():
        model, shared = stack(Auxiliary), types.SimpleNamespace()
        for block in model:
            block.shared = shared

        def forward(model):
            shared.total = start()
            loss = loss_of(model) + sum(TERMS) + sum(block.term for block in model) + shared.total
            TERMS.clear()
            return loss

        return model, forward

    assert_same(program)


class WritesItsInput(Block):
    def forward(self, x):
        return self.branch(nn.functional.leaky_relu_(x, 0.5))


class CallerWrites(nn.Sequential):
    def forward(self, x):
        for block in self:
            x += block(x) / 8
        return x


class Dense(nn.Sequential):
    def forward(self, x):
        features = [x]
        for block in self:
            features.append(block(features))
        return features[-1]


class TakesList(Block):
    def forward(self, features):
        return self.branch(sum(features))


class Cache:
    def __init__(self):
        self.keys = []


class Caches(Block):
    def forward(self, x, *, cache, mask):
        cache.keys.append(self.branch(x) * mask)
        return x + cache.keys[-1] / len(cache.keys)


class WithCache(nn.Sequential):
    def forward(self, x):
        cache, mask = Cache(), torch.rand(1, 16)[:, ::2].expand_as(x)
        for block in self:
            x = block(x, cache=cache, mask=mask)
        return x


@dataclasses.dataclass
class State:
    x: torch.Tensor


class UpdatesState(Block):
    def forward(self, state):
        state.x += self.branch(state.x) / 8


class WithState(nn.Sequential):
    def forward(self, x):
        state = State(x)
        for block in self:
            block(state)
        return state.x


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        (nn.Sequential, WritesItsInput),
        (CallerWrites, Block),
        (Dense, TakesList),
        (WithCache, Caches),
        (WithState, UpdatesState),
    ],
)
def test_arguments_that_change(model, kind):
    assert_same(lambda: model(*stack(kind)), "O1", share=0.6)


def test_gradient_penalty(device):
    def forward(model):
        x = batch().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean() / 8

    assert_same(lambda: (stack(), forward), "O1", share=1.1)


def test_retained_graph():
    def forward(model):
        output = model(batch())
        output.abs().mean().backward(retain_graph=True)
        return output.square().mean()

    kind = with_layer(lambda up: nn.Sequential(up, nn.BatchNorm1d(64), nn.Dropout()))
    assert_same(lambda: (stack(kind), forward))


def test_a_block_that_takes_a_gradient_itself():
    class Force(Codebook):
        def forward(self, x):
            energy = super().forward(x.requires_grad_()).sum()
            return x + torch.autograd.grad(energy, x, create_graph=True)[0] * random.random() / 8

    assert_same(lambda: stack(Force))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_function_that_changes_after_its_first_calls():
    def program():
        source = "def gelu(x):\n    return x * (1 + torch.tanh(x + 0.04 * torch.pow(x, 3)))\n"
        gelu = torch.jit.CompilationUnit(source).gelu

        class Scripted(Block):
            def forward(self, x):
                return x + self.down(gelu(self.up(x)))

        return stack(Scripted)

    assert_same(program, "O1")


def prints(layer, inputs, output):
    print(output.shape)


def with_printing_hook():
    model = stack()
    model[3].up.register_forward_hook(prints)
    return model


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (lambda: scaled_by(lambda self: next(self.ticks) % 2, ticks=itertools.count), "type count"),
        (lambda: scaled_by(lambda self: self.log.write("x"), log=io.StringIO), "type StringIO"),
        (lambda: scaled_by(lambda self: self.out.put(0) or 1, out=queue.SimpleQueue), "Queue"),
        (lambda: scaled_by(lambda _: 1, table=lambda: [0] * 10**5), "a great many objects"),
        (lambda: scaled_by(lambda _: torch.func.grad(torch.sin)(torch.ones(()))), "torch.func"),
        (lambda: stack(with_layer(torch.jit.script)), "TorchScript"),
        (lambda: (stack(OldSpectralNorm), lambda m: loss_of(m) + loss_of(m)), "assigns to .data"),
        (lambda: scaled_by(lambda self: self.up.bias.mean().backward() or 1), "calls backward"),
        (lambda: scaled_by(lambda self: self.up.bias.register_hook(torch.neg) and 1), "hooks"),
        (with_printing_hook, "leaves Sequential.3 (Block) alone: its hook prints would write"),
    ],
)
def test_left_alone(program, reason):
    assert assert_same(program, share=1).count(reason) == 1


@pytest.mark.parametrize(
    ("gain", "reason"),
    [
        (lambda _: 1 + random.SystemRandom().random(), "another result"),
        (lambda _: float(os.environ["GAIN"]), "another result"),
        (
            lambda self: self.up.bias.exp()[0] ** 0 if os.environ["GAIN"] == "1" else 1,
            "another path",
        ),
        (
            lambda self: self.up.bias.exp()[0] ** 0 if os.environ["GAIN"] == "2" else 1,
            "another path",
        ),
    ],
)
def test_the_last_guard(gain, reason, monkeypatch, device):
    model = scaled_by(gain)
    with saving_memory():
        monkeypatch.setenv("GAIN", "1")
        loss = loss_of(model)
        monkeypatch.setenv("GAIN", "2")
        expected = rf"--save-memory cannot recompute Sequential.\d \(Scaled\).*{reason}"
        with pytest.raises(RecomputationError, match=expected):
            loss.backward()


@pytest.mark.parametrize("part", [lambda weight: weight, lambda weight: weight.data])
def test_weights_that_are_updated_before_backward(part):
    model = stack()
    with saving_memory():
        loss = loss_of(model)
        with torch.no_grad():
            part(model[4].up.weight).add_(1e-3)
        with pytest.raises(RecomputationError, match=r"Sequential\.4"):
            loss.backward()


def test_an_overflow_is_not_mistaken_for_a_difference():
    model = stack()
    with saving_memory():
        model(batch() * torch.inf).sum().backward()
    assert model[0].up.weight.grad.isnan().all()


def test_a_step_leaves_no_tensors_to_the_garbage_collector():
    model = WithCache(*stack(Caches, 3))
    with saving_memory():
        loss_of(model).backward()
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            loss_of(model).backward()
            gc.collect()
        finally:
            gc.set_debug(0)
    garbage, gc.garbage[:] = gc.garbage[:], []
    assert [each for each in garbage if type(each) is torch.Tensor] == []


def test_passes_without_backward_keep_nothing_alive():
    class Stashes(Caches):
        def forward(self, x, **options):
            self.attention = self.up(x).softmax(-1)
            return super().forward(x, **options)

    def alive():
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    model = WithCache(*stack(Stashes, 3))
    with saving_memory():
        model(batch()), model(batch())
        before = alive()
        model(batch()), model(batch())
        assert alive() == before
        for block in model:
            del block.attention
        references = [weakref.ref(module) for module in (model, block)]
        del model, block
        gc.collect()
        assert [reference() for reference in references] == [None, None]
