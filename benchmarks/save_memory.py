"""Peak memory and step time with --save-memory, beside native autocast and hand-placed checkpoints.

    python benchmarks/save_memory.py [--device cuda] [--batch-factor N] [MODEL...]

Memory is the most that a forward and backward pass allocate beyond the weights and gradients. The
three variants take turns in one process, and the time is the median: of the process on a CPU, and
of the clock on a GPU. Autocast is float16 on a GPU. On a CPU it is bfloat16, and only for the
transformer: a half-precision convolution there can unfold its input, which outweighs all else.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from amp_shim import memory
from amp_shim.memory._private import CALL


class Blocks(nn.Sequential):
    """Where a person would put the checkpoints."""

    by_hand: ClassVar[bool] = False

    def forward(self, x: Tensor) -> Tensor:
        for block in self:
            x = checkpoint(block, x, use_reentrant=False) if self.by_hand else block(x)
        return x


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return [layer, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *convolution(inputs, width, 1),
            *convolution(width, width, 3, stride),
            *convolution(width, 4 * width, 1)[:2],
        )
        projection = convolution(inputs, 4 * width, 1, stride)[:2] if inputs != 4 * width else []
        self.shortcut = nn.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.body(x)
        return out.add_(self.shortcut(x)).relu_()


class Recurrent(nn.Module):
    """No block repeats, so only a GPU saves anything."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.LSTM(width, width, batch_first=True) for _ in range(6))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)[0]
        return x


def transformer(gpu: bool) -> tuple[nn.Module, tuple[int, ...]]:
    """BERT-base on a GPU."""
    width, rows, length = (768, 64, 512) if gpu else (64, 8, 128)
    layers = (
        nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.1, "gelu", batch_first=True)
        for _ in range(12)
    )
    return Blocks(*layers), (rows, length, width)


def resnet(gpu: bool) -> tuple[nn.Module, tuple[int, ...]]:
    """ResNet-50 on a GPU, and a quarter as wide on a CPU."""
    base, rows, size = (64, 128, 224) if gpu else (16, 8, 224)
    blocks, inputs = [], base
    for stage, depth in enumerate([3, 4, 6, 3]):
        for index in range(depth):
            blocks.append(Bottleneck(inputs, base << stage, 2 if stage and not index else 1))
            inputs = 4 * base << stage
    stem = [*convolution(3, base, 7, 2), nn.MaxPool2d(3, 2, 1)]
    return nn.Sequential(*stem, Blocks(*blocks), nn.AdaptiveAvgPool2d(1)), (rows, 3, size, size)


def lstm(gpu: bool) -> tuple[nn.Module, tuple[int, ...]]:
    width, rows, length = (1024, 128, 256) if gpu else (64, 8, 64)
    return Recurrent(width), (rows, length, width)


MODELS = {each.__name__: each for each in (transformer, resnet, lstm)}


def peak_bytes(step: Callable[[], None], gpu: bool) -> int:
    if gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    profile: Any = torch.profiler.profile(profile_memory=True)
    with profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(max(itertools.accumulate(event.nbytes() for event in events)))


def seconds(step: Callable[[], None], gpu: bool) -> float:
    clock = time.perf_counter if gpu else time.process_time
    start = clock()
    step()
    return clock() - start


def compare(name: str, options: argparse.Namespace, calls: dict[str, object]) -> None:
    gpu = options.device == "cuda"
    model, (rows, *shape) = MODELS[name](gpu)
    model.to(options.device)
    batch = torch.randn(round(rows * options.batch_factor), *shape, device=options.device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def step() -> None:
        with torch.autocast(options.device, enabled=gpu or name == "transformer"):
            loss = model(batch)[:, 0].float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        loss.item()  # Waits for a GPU.

    times: dict[str, list[float]] = {variant: [] for variant in calls}
    peaks = {}
    for turn in range(options.steps + 2):
        for variant, call in calls.items():
            Blocks.by_hand = variant == "by hand"
            setattr(nn.Module, CALL, call)
            if turn == 0:
                step()
            elif turn == 1:
                peaks[variant] = peak_bytes(step, gpu)
            else:
                times[variant].append(seconds(step, gpu))
    medians = {variant: statistics.median(each) for variant, each in times.items()}
    for variant, taken in medians.items():
        print(
            f"{name:12} {variant:14} {peaks[variant] / 2**20:8.1f} MiB "
            f"({peaks[variant] / peaks['native']:.2f}) {1000 * taken:8.1f} ms "
            f"({taken / medians['native']:.2f})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch-factor", type=float, default=1, metavar="N")
    parser.add_argument("--steps", type=int, default=9, metavar="N")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"no model is called {min(unknown)}")

    plain = getattr(nn.Module, CALL)
    memory.install()
    calls = {"--save-memory": getattr(nn.Module, CALL), "by hand": plain, "native": plain}
    for name in options.models or MODELS:
        compare(name, options, calls)


if __name__ == "__main__":
    main()
