"""What it costs to reduce gradients after backward, where torch's DDP overlaps the two.

    torchrun --standalone --nproc-per-node 2 benchmarks/ddp_overlap.py [--device cuda]

Two copies of one float32 model take turns at a forward and a backward pass, one in each wrapper.
A round gives one ratio of wall times. The CPU uses gloo, and GPUs use NCCL.
"""

import argparse
import os
import statistics
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn

from amp_shim.parallel import DistributedDataParallel


def seconds(model: nn.Module, inputs: Tensor) -> float:
    model.zero_grad()
    dist.barrier()
    start = time.perf_counter()
    model(inputs).square().mean().backward()
    if inputs.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    width, rows = (4096, 4096) if on_gpu else (512, 256)

    def build() -> nn.Module:
        return nn.Sequential(*(nn.Linear(width, width) for _ in range(16))).to(options.device)

    ours = DistributedDataParallel(build())
    # Buckets of one layer, so that there is something to overlap.
    torchs = nn.parallel.DistributedDataParallel(build(), bucket_cap_mb=4 * width**2 / 2**20)
    inputs = torch.randn(rows, width, device=options.device)
    ratios = []
    for index in range(2 + options.rounds):
        order = (ours, torchs) if index % 2 else (torchs, ours)
        taken = {model: seconds(model, inputs) for model in order}
        ratios.append(taken[ours] / taken[torchs])
    low, median, high = statistics.quantiles(ratios[2:])  # The first two warm up.
    if dist.get_rank() == 0:
        print(f"amp_shim / torch: {median:.2f} (quartiles {low:.2f} to {high:.2f})")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
