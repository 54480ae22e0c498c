"""Each ``check_*`` function runs on both ranks and compares with one process doing all the work."""

import copy
import gc
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import amp_shim as amp
from amp_shim.parallel import (
    DistributedDataParallel,
    SyncBatchNorm,
    convert_syncbn_model,
    create_syncbn_process_group,
)
from tests.apex_modules.two_ranks import TwoRanks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    ranks = TwoRanks(tmp_path_factory.mktemp("gloo"))
    yield ranks
    ranks.close()


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.body, self.left, self.right = nn.Linear(4, 4), nn.Linear(4, 2), nn.Linear(4, 2)
        self.register_buffer("mark", torch.tensor(float(seed)))

    def forward(self, x, head="left", recompute=False):
        x, head = self.body(x), getattr(self, head)
        return (checkpoint(head, x, use_reentrant=True) if recompute else head(x)).square().sum()


def batch(rank, step=0):
    return torch.randn(3, 4, generator=torch.Generator().manual_seed(2 * step + rank))


def gradients(model):
    return [param.grad for param in model.parameters()]


def expected(loss_on_rank, factor=0.5):
    model = Net()
    for rank in (0, 1):
        (factor * loss_on_rank(model, rank)).backward()
    return gradients(model)


def check_broadcast(rank):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = DistributedDataParallel(Net(seed=rank))
    model(batch(rank)).backward()
    assert_close(list(model.parameters()), list(Net(seed=0).parameters()))
    assert model.module.mark == rank
    assert list(model.state_dict()) == [f"module.{key}" for key in Net().state_dict()]


def test_parameters_are_broadcast_and_buffers_are_not(ranks):
    ranks.run(check_broadcast)


def check_frozen(rank):
    model = DistributedDataParallel(Net(seed=rank).requires_grad_(False))
    assert_close(model(batch(rank)), Net(seed=0)(batch(rank)))
    assert not any(param.requires_grad for param in model.parameters())


def test_a_frozen_model_can_be_wrapped(ranks):
    ranks.run(check_frozen)


def check_reduction(rank, options, factor):
    model = DistributedDataParallel(Net(), **options)
    for step in range(3):
        model.zero_grad()
        model(batch(rank, step)).backward()
    assert model.module.right.weight.grad is None
    assert_close(gradients(model), expected(lambda net, r: net(batch(r, 2)), factor))


@pytest.mark.parametrize(
    ("options", "factor"),
    [
        ({}, 0.5),
        ({"message_size": 1}, 0.5),
        ({"gradient_predivide_factor": 4.0}, 0.5),
        ({"gradient_average": False}, 1),
        ({"gradient_average": False, "gradient_predivide_factor": 4.0}, 0.25),
    ],
)
def test_reduction(ranks, options, factor):
    ranks.run(check_reduction, options, factor)


def check_half_sum(rank):
    for always_fp32, mean in [(True, 40_000), (False, float("inf"))]:
        layer = nn.Linear(1, 1, bias=False).half()
        model = DistributedDataParallel(layer, allreduce_always_fp32=always_fp32)
        model(torch.full((1,), 40_000, dtype=torch.float16)).backward()
        assert layer.weight.grad.item() == mean


def test_allreduce_always_fp32_avoids_overflow(ranks):
    ranks.run(check_half_sum)


def check_branches(rank):
    def loss(net, r):
        return net(batch(r), head=["left", "right"][r])

    model = DistributedDataParallel(Net())
    loss(model, rank).backward()
    assert_close(gradients(model), expected(loss))


def test_ranks_may_use_different_parameters(ranks):
    ranks.run(check_branches)


def check_accumulation(rank, spelling):
    model = DistributedDataParallel(Net())
    if spelling == "no_sync":
        with model.no_sync():
            model(batch(rank, 0), head="right").backward()
    else:
        if spelling == "before forward":
            model.disable_allreduce()
        loss = model(batch(rank, 0), head="right")
        model.disable_allreduce()
        loss.backward()
    alone = Net()
    alone(batch(rank, 0), head="right").backward()
    assert_close(model.module.body.weight.grad, alone.body.weight.grad)

    if spelling == "before forward":
        model.enable_allreduce()
    loss = model(batch(rank, 1))
    model.enable_allreduce()
    loss.backward()
    total = expected(lambda net, r: net(batch(r, 0), head="right") + net(batch(r, 1)))
    assert_close(gradients(model), total)


@pytest.mark.parametrize("spelling", ["before forward", "before backward", "no_sync"])
def test_accumulation_without_allreduce(ranks, spelling):
    ranks.run(check_accumulation, spelling)


def check_free_form_graph(rank):
    def loss(net, r):
        outside = getattr(net, "module", net).right.weight.sum() * r
        return outside + net(batch(r, 1)) + net(batch(r), recompute=True)

    model = DistributedDataParallel(Net(), gradient_average=False)
    (loss(model, rank) / 2).backward()
    assert_close(model.module.body.weight.grad, expected(loss)[0])
    model = DistributedDataParallel(Net())
    loss(model, rank).backward()
    assert_close(gradients(model), expected(loss))


def test_checkpointing_and_parameters_used_outside_forward(ranks):
    ranks.run(check_free_form_graph)


def check_two_backward_passes(rank):
    model = DistributedDataParallel(Net())
    loss = model(batch(rank))
    loss.backward(retain_graph=True)
    loss.backward()
    assert_close(gradients(model), expected(lambda net, r: net(batch(r)), factor=1))


def test_two_backward_passes_after_one_forward_pass(ranks):
    ranks.run(check_two_backward_passes)


def check_two_heads(rank):
    def loss(net, r):
        return net(batch(r), head="left") + net(batch(r, 1), head="right")

    model = DistributedDataParallel(Net())
    for _ in range(2):
        model.zero_grad()
        loss(model, rank).backward()
    assert_close(gradients(model), expected(loss))


def test_two_heads_in_one_backward_pass(ranks):
    ranks.run(check_two_heads)


def check_accumulated_sum(rank, opt_level):
    net = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(net.parameters())
    amp.initialize(net, optimizer, opt_level=opt_level, loss_scale=8.0, verbosity=0)
    model = DistributedDataParallel(net, gradient_average=False)
    for _ in range(4):
        with amp.scale_loss(model(torch.ones(1)).sum(), optimizer) as scaled:
            scaled.backward()
    amp.reset()
    assert next(amp.master_params(optimizer)).grad == 4 * 2


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_a_sum_over_ranks_counts_each_pass_once(ranks, opt_level):
    ranks.run(check_accumulated_sum, opt_level)


def check_masters(rank, wrapper):
    net = nn.Linear(1, 1, bias=False)
    nn.init.constant_(net.weight, 1.0004 + rank)
    optimizer = torch.optim.SGD(net.parameters())
    amp.initialize(net, optimizer, opt_level="O2", verbosity=0)
    model = wrapper(net)
    for _ in range(8):  # Scaled, their sum is beyond float16.
        loss = model(torch.ones(1)).sum() / 4
        with torch.no_grad():
            model(torch.ones(1))
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
    [master] = amp.master_params(optimizer)
    amp.reset()
    assert (master.item(), master.grad.item()) == (torch.tensor(1.0004).item(), 2)


@pytest.mark.parametrize("wrapper", [DistributedDataParallel, nn.parallel.DistributedDataParallel])
def test_masters_are_rank_0s_unrounded_and_accumulate_in_float32(ranks, wrapper):
    ranks.run(check_masters, wrapper)


def check_sparse(rank):
    table = nn.Embedding(3, 2, sparse=True)
    model = DistributedDataParallel(table)
    model(torch.tensor([rank])).sum().backward()
    assert table.weight.grad.is_sparse
    assert table.weight.grad.to_dense()[:, 0].tolist() == [0.5, 0.5, 0]
    with pytest.raises(NotImplementedError, match="has no join"):
        model.join()


def test_sparse_gradients(ranks):
    ranks.run(check_sparse)


def check_copy(rank):
    original = DistributedDataParallel(Net(), gradient_average=False)
    model = copy.deepcopy(original)
    model(batch(rank)).backward()
    assert_close(gradients(model), expected(lambda net, r: net(batch(r)), factor=1))
    assert all(grad is None for grad in gradients(original))


def test_a_copy_reduces_its_own_gradients(ranks):
    ranks.run(check_copy)


def check_unwrapping(rank):
    model, alone = DistributedDataParallel(Net()).module, Net()
    gc.collect()
    model(batch(rank)).backward()
    alone(batch(rank)).backward()
    assert_close(gradients(model), gradients(alone))


def test_a_dropped_wrapper_stops_reducing(ranks):
    ranks.run(check_unwrapping)


def check_with_amp(rank, opt_level):
    def train(wrap, loss_of):
        net = Net()
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
        amp.initialize(net, optimizer, opt_level=opt_level, max_loss_scale=8, verbosity=0)
        model = wrap(net)
        for step in range(6):
            accumulate = getattr(model, "no_sync", nullcontext) if step % 2 else nullcontext
            with accumulate(), amp.scale_loss(loss_of(model, step), optimizer) as scaled:
                scaled.backward()
            if step % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
        amp.reset()
        return nn.utils.parameters_to_vector(amp.master_params(optimizer)).detach()

    weights = train(
        lambda net: DistributedDataParallel(net),
        lambda model, step: model(batch(rank, step)),
    )
    alone = train(lambda net: net, lambda net, s: (net(batch(0, s)) + net(batch(1, s))) / 2)
    assert_close(weights, alone, rtol=0, atol=1e-3)
    from_rank_0 = weights.clone()
    dist.broadcast(from_rank_0, 0)
    assert torch.equal(weights, from_rank_0)


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_ranks_stay_equal_under_amp_with_accumulation(ranks, opt_level):
    ranks.run(check_with_amp, opt_level)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"message_size": [0]}, TypeError, "device_ids"),
        ({"shared_param": True}, ValueError, "shared_param"),
        ({"retain_allreduce_buffers": True}, NotImplementedError, "retain_allreduce_buffers"),
        ({"allreduce_communicators": ([1], [1])}, NotImplementedError, "process_group"),
    ],
)
def test_refused_options(options, error, message):
    with pytest.raises(error, match=message):
        DistributedDataParallel(Net(), **options)


def check_sync_batchnorm(rank, options):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3, **options))
    model = DistributedDataParallel(convert_syncbn_model(copy.deepcopy(plain)))
    mine = [slice(0, 2), slice(2, 7)][rank]  # Uneven, so that a mean of means would be wrong.
    for _ in range(2):
        x, target = 5 + torch.randn(7, 2, 4), torch.randn(7, 3, 4)
        output, whole = model(x[mine]), plain(x)
        (output * target[mine]).sum().backward()
        (whole * target / 2).sum().backward()
        assert_close(output, whole[mine])
    assert_close(gradients(model), gradients(plain), rtol=1e-4, atol=1e-4)
    assert_close(model.module.state_dict(), plain.state_dict())
    assert_close(model.eval()(x), plain.eval()(x))


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]
)
def test_sync_batchnorm_equals_batchnorm_on_the_whole_batch(ranks, options):
    ranks.run(check_sync_batchnorm, options)


def check_groups(rank):
    assert create_syncbn_process_group(0) is None
    assert dist.get_process_group_ranks(create_syncbn_process_group(2)) == [0, 1]
    layer = SyncBatchNorm(4, process_group=create_syncbn_process_group(1))
    assert_close(layer(batch(rank)), nn.BatchNorm1d(4)(batch(rank)))
    with pytest.raises(ValueError, match="more than 1 value"):
        layer(batch(rank)[:1])
    with pytest.raises(ValueError, match="does not divide the 2 ranks"):
        create_syncbn_process_group(3)


def test_process_groups(ranks):
    ranks.run(check_groups)
