"""Saved tensors in host memory. On the CPU the same hooks run, and copy to where they were."""

import contextlib

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from amp_shim.memory import _host, _offload
from tests.devices import needs_gpu
from tests.memory.training import Block, assert_same, loss_of, saving_memory, stack

ROWS = 2**12


@pytest.fixture
def parked(monkeypatch):
    """The sizes of the storages that go to the host."""
    sizes, park = [], _offload._Parked

    def counting(tensor, block):
        sizes.append(tensor.untyped_storage().nbytes())
        return park(tensor, block)

    monkeypatch.setattr(_offload, "_Parked", counting)
    monkeypatch.setattr(_offload, "free_on_host", lambda: 2**40)
    return sizes


def test_gives_the_same_gradients_and_moves_each_activation_once(device, parked):
    layer, x = nn.Linear(256, 512), torch.randn(ROWS, 256, requires_grad=True)

    def gradients(context):
        with context:
            a, b = layer(x).chunk(2, dim=1)
            loss = ((a * b).T.sin() * a[:1].T.expand(256, ROWS)).sum()
        del a, b
        first = torch.autograd.grad(loss, [x, layer.weight], create_graph=True)
        return [*first, *torch.autograd.grad(loss + first[0].square().sum(), layer.weight)]

    moved = gradients(_offload.Offloading(device))
    torch.testing.assert_close(moved, gradients(contextlib.nullcontext()), rtol=0, atol=0)
    assert parked == [2 * x.nbytes, x.nbytes, x.nbytes]


def test_frees_the_original_and_then_the_copy(device, parked):
    with _offload.Offloading(device):
        hidden = torch.ones(ROWS, 64, requires_grad=True).exp()
        loss = hidden.sum()
    original = StorageWeakRef(hidden.untyped_storage())
    del hidden
    assert original.expired()
    assert _offload._blocks_in_use.total() == 1
    loss.backward()
    assert _offload._blocks_in_use.total() == 0


def test_leaves_weights_small_tensors_and_a_batch_of_the_data_set(device, parked):
    layer, data = nn.Linear(512, 512), torch.randn(ROWS, 512)
    with _offload.Offloading(device):
        layer(data[:128])
        layer(layer(torch.ones(1, 512)))
    assert parked == []


@pytest.mark.parametrize("rows", [1, ROWS])
def test_a_write_in_place_is_still_an_error(rows, device, parked):
    with _offload.Offloading(device):
        loss = torch.ones(rows, 64, requires_grad=True).exp().add_(1).sum()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_stays_within_the_hosts_free_memory(device, parked, monkeypatch):
    x = torch.ones(ROWS, 64, requires_grad=True)
    room = _offload._SPARE_BYTES + 2 * x.nbytes
    monkeypatch.setattr(_offload, "free_on_host", lambda: room - sum(parked[:2]))
    _offload._blocks_made.clear()
    with saving_memory() as said:
        for _ in range(2):  # The second pass fits in the blocks of the first.
            with _offload.Offloading(device):
                x.tanh().tanh().tanh().tanh().sum().backward()
    assert len(parked) == 4
    assert said.getvalue().count("leaves some activations on the GPU") == 1


@pytest.mark.parametrize(
    ("line", "folder", "files"),
    [
        ("0::/job/step", "job", ["memory.max", "memory.current", "inactive_file"]),
        (
            "4:memory:/job/step",
            "memory/job",
            ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"],
        ),
    ],
)
def test_a_jobs_limit_counts(line, folder, files, tmp_path):
    (tmp_path / "cgroup").write_text(f"9:cpu:/other\n{line}\n")
    (tmp_path / folder / "step").mkdir(parents=True)
    (tmp_path / folder / "step" / files[0]).write_text("max\n")
    (tmp_path / folder / files[0]).write_text("1000\n")
    (tmp_path / folder / files[1]).write_text("700\n")
    (tmp_path / folder / "memory.stat").write_text(f"anon 650\n{files[2]} 50\n")
    assert _host._free_in_groups(tmp_path / "cgroup", tmp_path) == [350]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(64, 64, 2)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return self.lstm(x)[0]


@needs_gpu
@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
def test_recurrent_layers_on_cuda(level):
    def forward(model):
        return model(torch.randn(256, 256, 64)).float().square().mean()

    with torch.device("cuda"):
        said = assert_same(lambda: (stack(Recurrent), forward), level)
    assert "alone: cuDNN" in said
    assert "in host memory" in said
    assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


@needs_gpu
def test_data_parallel_on_cuda():
    def forward(model):
        return nn.parallel.data_parallel(model, torch.randn(2**16, 8), [0, 0]).square().mean()

    with torch.device("cuda"):
        assert "recomputes 10 blocks" in assert_same(lambda: (stack(), forward))


@needs_gpu
def test_the_programs_own_hooks_and_transforms_on_cuda():
    class Transforms(Block):
        def forward(self, x):
            return self.branch(x) * torch.func.grad(torch.sin)(x.mean())

    seen = []
    with torch.device("cuda"), saving_memory():
        loss_of(Transforms()).backward()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: seen.append(t) or t, lambda t: t):
            Block()(torch.randn(ROWS, 8))
    assert len(seen) >= 4
