"""What research code says to a GPU. The list is from a census of the benchmark's projects."""

import copy
import io
import os
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

from tests.cpu.forks import under_cpu
from tests.launcher.conftest import Project

ONES = [
    "torch.ones(2).cuda()",
    "torch.ones(2).cuda(1, non_blocking=True)",
    "torch.ones(2).to('cuda:0', torch.float32)",
    "torch.ones(2).to(0)",
    "torch.ones(2).to(device=torch.device('cuda'))",
    "torch.ones(2).to(torch.device(0))",
    "torch.ones(2, pin_memory=True).pin_memory().cuda()",
    "torch.ones(2, device=torch.cuda.current_device())",
    "torch.tensor([1.0, 1.0], device='cuda')",
    "torch.ones_like(torch.zeros(2), device='cuda')",
    "torch.zeros(1).cuda().new_ones(2, device=torch.zeros(1).device)",
    "torch.cuda.FloatTensor(2, device=0).fill_(1)",
    "torch.ones(2).long().type('torch.cuda.FloatTensor')",
    "torch.ones(2).long().type(torch.cuda.FloatTensor)",
    "nn.LayerNorm(2).type(torch.cuda.FloatTensor).weight",
    "torch.zeros(1).new(2, device='cuda').fill_(1)",
    "nn.utils.rnn.pack_sequence([torch.ones(2)]).cuda().data",
    "torch.set_default_tensor_type(torch.cuda.FloatTensor) or torch.ones(2)",
    "torch.rand(2, device='cuda', generator=torch.Generator(device='cuda')).ceil()",
    "nn.LayerNorm(2).cuda().weight",
    "nn.LayerNorm(2).to(0).weight",
    "nn.LayerNorm(2, device='cuda').weight",
    "nn.DataParallel(nn.Identity(), device_ids=[0, 1]).cuda()(torch.ones(2).cuda())",
    "nn.parallel.data_parallel(nn.Identity(), torch.ones(2).cuda(), [0])",
    "copy.deepcopy(pickle.loads(pickle.dumps(torch.ones(2).cuda())))",
    "torch.set_default_device('cuda') or torch.ones(2)",
    "torch.set_default_tensor_type('torch.cuda.FloatTensor') or torch.ones(2)",
]


@pytest.mark.parametrize("code", ONES)
@under_cpu
def test_a_tensor_for_the_gpu(code):
    tensor = eval(code, {"torch": torch, "nn": nn, "copy": copy, "pickle": pickle})
    assert tensor.tolist() == [1.0, 1.0]
    assert (tensor.is_cuda, tensor.device, tensor.get_device()) == (True, torch.device("cuda:0"), 0)
    assert tensor.type() == "torch.cuda.FloatTensor"
    assert isinstance(tensor, torch.cuda.FloatTensor)


@under_cpu
def test_a_move_to_the_host_makes_a_copy():
    weight = torch.ones(2).cuda()
    best = [weight.cpu(), weight.to("cpu")]
    weight += 1
    assert [each.numpy().tolist() for each in best] == [[1, 1]] * 2
    assert weight.cuda() is weight


@under_cpu
def test_devices():
    assert torch.cuda.is_available()
    os.environ["CUDA_VISIBLE_DEVICES"] = "2,5,7"
    assert torch.cuda.device_count() == 3
    torch.cuda.set_device("cuda:2")
    with torch.cuda.device(1):
        assert torch.ones(1).cuda().device.index == 1
    assert torch.cuda.current_device() == 2
    assert torch.cuda.get_device_capability() >= (7, 0)
    assert "CPU" in torch.cuda.get_device_name(0)
    assert int(torch.version.cuda.split(".")[0]) >= 11
    assert torch.backends.cudnn.version() > 7000
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == 0
    assert isinstance(torch.default_generator, torch.Generator)


@under_cpu
def test_random_state_brings_back_a_dropout_mask():
    torch.cuda.manual_seed_all(0)
    state = torch.cuda.get_rng_state()
    mask = nn.functional.dropout(torch.ones(64).cuda())
    torch.cuda.set_rng_state(state)
    with torch.random.fork_rng(devices=[0]):
        torch.rand(1)
    assert torch.equal(nn.functional.dropout(torch.ones(64).cuda()), mask)


@under_cpu
def test_a_prefetcher():
    from torch.cuda import Stream

    stream, start, end = Stream(), torch.cuda.Event(enable_timing=True), torch.cuda.Event()
    start.record()
    batches = []
    for batch in torch.utils.data.DataLoader(torch.arange(4), 2, pin_memory=True, num_workers=1):
        with torch.cuda.stream(stream):
            batch = batch.cuda(non_blocking=True)
        torch.cuda.current_stream().wait_stream(stream)
        batch.record_stream(torch.cuda.current_stream())
        batches.append(batch.tolist())
    end.record()
    torch.cuda.synchronize()
    assert batches == [[0, 1], [2, 3]]
    assert start.elapsed_time(end) > 0


def to_first_gpu(storage, location):
    return storage.cuda(0)


@pytest.mark.parametrize(
    "map_location",
    [None, "cuda:1", torch.device("cuda"), {"cuda:0": "cuda:1"}, to_first_gpu],
    ids=["none", "name", "device", "dict", "function"],
)
@under_cpu
def test_a_checkpoint_that_a_gpu_saved(map_location):
    file = io.BytesIO()
    with mock.patch("torch.serialization.location_tag", return_value="cuda:0"):
        torch.save(torch.ones(2), file)
    file.seek(0)
    assert torch.load(file, map_location, weights_only=True).tolist() == [1, 1]


@under_cpu
def test_what_needs_a_gpu_says_so():
    with pytest.raises(RuntimeError, match="needs a real GPU"):
        torch.cuda.cudart()


RANKS = """
    import os, sys, torch, torch.distributed as dist
    from torch import nn
    from apex import amp, parallel

    def work(rank):
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", f"file://{os.getcwd()}/store", world_size=2, rank=rank)
        dist.barrier(device_ids=[rank])
        for convert, wrap in [
            (nn.SyncBatchNorm.convert_sync_batchnorm, nn.parallel.DistributedDataParallel),
            (parallel.convert_syncbn_model, lambda net, _: parallel.DistributedDataParallel(net)),
        ]:
            model = convert(nn.Sequential(nn.BatchNorm1d(1, momentum=1), nn.Linear(1, 1))).cuda()
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            model, optimizer = amp.initialize(model, optimizer, loss_scale=8.0, verbosity=0)
            wrapped = wrap(model, [rank])
            output = wrapped(torch.full((2, 1), 4.0 * rank, device="cuda"))
            with amp.scale_loss(output.sum() * (rank + 1), optimizer) as scaled:
                scaled.backward()
            found = output.dtype, model[0].running_mean.item(), model[1].bias.grad.item()
            assert found == (torch.float16, 2.0, 3.0), found
        dist.barrier()
        dist.destroy_process_group()

    if __name__ == "__main__":
        torch.multiprocessing.spawn(work, nprocs=torch.cuda.device_count())
        print("trained")
"""


def test_two_ranks_through_the_command(tmp_path):
    project = Project(tmp_path)
    project.write({"train.py": RANKS})
    result = project.python("-m", "amp_shim", "--cpu", "train.py", CUDA_VISIBLE_DEVICES="0,1")
    assert result.stdout.endswith("trained\n"), result.stderr
    assert result.stderr.count("short checks") == 1


def test_it_is_off_unless_asked_for(tmp_path):
    Project(tmp_path).check("import sys, torch; assert 'amp_shim.cpu' not in sys.modules")
