"""One rank of test_distributed.py: ``python -m tests.shim.two_ranks RANK FOLDER DEVICE``."""

import contextlib
import dataclasses
import datetime
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import amp_shim as amp
from tests.shim.training import BIG, OK, backward, mlp, sgd, snapshot

STEPS, PASSES, BAD_STEP = 4, 3, 1


@dataclasses.dataclass(frozen=True)
class Case:
    no_sync: bool = False
    bucket_view: bool = False
    overflow_in: int | None = None  # The pass of BAD_STEP that overflows, on rank 1 only.
    delay: bool = False
    clip_each_pass: bool = False
    losses: int = 1
    abandon: bool = False  # Whether BAD_STEP is given up after the pass that overflows.

    @property
    def skips(self):
        return self.overflow_in is not None and not self.abandon


CASES = {
    "plain": Case(),
    "bucket_view": Case(bucket_view=True),
    "no_sync": Case(no_sync=True),
    "no_sync_bucket_view": Case(no_sync=True, bucket_view=True),
    "overflow": Case(overflow_in=0, bucket_view=True),
    "no_sync_overflow_first": Case(no_sync=True, overflow_in=0, bucket_view=True),
    "no_sync_overflow_last": Case(no_sync=True, overflow_in=2),
    "no_sync_overflow_delayed": Case(no_sync=True, overflow_in=1, delay=True),
    "no_sync_overflow_clipped": Case(no_sync=True, overflow_in=0, clip_each_pass=True),
    "no_sync_overflow_two_losses": Case(no_sync=True, overflow_in=1, losses=2),
    "no_sync_overflow_abandoned": Case(no_sync=True, overflow_in=0, abandon=True),
}
LEVELS = {
    "O1": {"opt_level": "O1"},
    "O2": {"opt_level": "O2"},
    "O2_no_masters": {"opt_level": "O2", "master_weights": False},
}


def data(rank, step, index):
    generator = torch.Generator().manual_seed(100 * rank + 10 * step + index)
    return torch.randn(4, 3, generator=generator), torch.randn(4, 2, generator=generator)


def seeded_model(seed, device):
    torch.manual_seed(seed)
    model = mlp().to(device)
    return model, sgd(model, lr=0.05, momentum=0.5)


def train(rank, case, options, device):
    model, optimizer = seeded_model(rank, device)
    amp.initialize(model, optimizer, num_losses=case.losses, max_loss_scale=1024, **options)
    wrapper = DistributedDataParallel(model, gradient_as_bucket_view=case.bucket_view)
    for step in range(STEPS):
        wrapper.zero_grad()
        for index in range(PASSES):
            early = index < PASSES - 1
            overflow = (rank, step, index) == (1, BAD_STEP, case.overflow_in)
            inputs, targets = (tensor.to(device) for tensor in data(rank, step, index))
            with wrapper.no_sync() if case.no_sync and early else contextlib.nullcontext():
                loss = nn.functional.mse_loss(wrapper(inputs), targets) * (BIG if overflow else OK)
                delay = case.delay and early
                backward(loss, optimizer, loss_id=index % case.losses, delay_unscale=delay)
            if case.clip_each_pass:
                for param in amp.master_params(optimizer):
                    param.grad.nan_to_num_().clamp_(-100, 100)
            if case.abandon and step == BAD_STEP:
                break
        else:
            optimizer.step()
    result = {
        "weights": snapshot(model.parameters()),
        "masters": snapshot(amp.master_params(optimizer)),
        "scalers": dict(amp.state_dict()),
    }
    amp.reset()
    return result


def main(rank, folder, device):
    dist.init_process_group(
        "gloo",
        init_method=(folder / "rendezvous").as_uri(),
        rank=rank,
        world_size=2,
        timeout=datetime.timedelta(seconds=120),
    )
    results = {
        (name, level): train(rank, case, options, device)
        for name, case in CASES.items()
        for level, options in LEVELS.items()
    }
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
