"""What the shim costs, against a native autocast and GradScaler loop.

    python benchmarks/shim_cost.py [--device cuda] [--rounds 40]

Method. Each case trains two copies of one model on the same batch with AdamW and gradient
clipping: one through the shim, one in the loop that PyTorch's documentation gives. Both run in one
process, on one thread, after a warm-up, with a scale low enough that no step is skipped.

- Time. The loops take turns, swapping who goes first each round. A round gives one ratio; the
  median and quartiles over all rounds are printed. The clock is the process's CPU time on the CPU,
  which other load disturbs little, and wall time between synchronizations on CUDA.
- Memory. The peak of live tensor bytes over one step, with the weights and optimizer state. CUDA's
  allocator reports it; on the CPU it is summed from the profiler's allocation events.
- Syncs. Calls during one step that bring a tensor's value to Python. They are counted on the CPU
  too, where they cost nothing, since each would stall a GPU.

The native loop is O1's equivalent in every case, so the O2 rows compare two recipes and not only
their overhead. The shim's work is in Python, so it shows where a step waits for Python: in the thin
and tiny models, and on a fast GPU in the transformer too. The large model runs only on CUDA.

The exit status is 1 if the transformer at O1 misses 1.05x time, 1.02x memory or one sync a step.
"""

import argparse
import contextlib
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.profiler import ProfilerActivity, profile

import amp_shim as amp

SCALE = 1024.0
ROUND_SECONDS = 0.05
MAX_TIME, MAX_MEMORY, MAX_SYNCS = 1.05, 1.02, 1

Problem = tuple[nn.Module, Tensor, Tensor]


def transformer(device: str) -> Problem:
    """Some tens of milliseconds a step. A fast GPU spends most of them waiting for Python."""
    return _encoder(512, 6, 32, 128) if device == "cuda" else _encoder(64, 2, 8, 32)


def thin(device: str) -> Problem:
    """Many small parameters and little arithmetic, so a step is nearly all Python."""
    return _encoder(8, 6, 2, 8)


def large(device: str) -> Problem:
    """Enough work to keep a GPU busy."""
    return _encoder(1024, 12, 32, 512)


def _encoder(width: int, depth: int, rows: int, length: int) -> Problem:
    vocabulary = 4 * width
    blocks = [
        nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        for _ in range(depth)
    ]
    model = nn.Sequential(nn.Embedding(vocabulary, width), *blocks, nn.Linear(width, vocabulary))
    inputs, targets = torch.randint(vocabulary, (2, rows, length))
    return model, inputs, targets


def tiny(device: str) -> Problem:
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16))
    return model, torch.randn(8, 16), torch.randint(16, (8,))


class Loop:
    """A model and its optimizer. Subclasses say how one training step goes."""

    def __init__(self, build: Callable[[str], Problem], device: str, passes: int) -> None:
        torch.manual_seed(0)
        self.model, self.inputs, self.targets = (part.to(device) for part in build(device))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        self.device, self.passes = device, passes

    def loss(self) -> Tensor:
        logits = self.model(self.inputs).flatten(0, -2)
        return nn.functional.cross_entropy(logits, self.targets.flatten()) / self.passes

    def resident_bytes(self) -> int:
        state = [value for entry in self.optimizer.state.values() for value in entry.values()]
        tensors = {*self.model.parameters(), *amp.master_params(self.optimizer), *state}
        return sum(tensor.nbytes for tensor in tensors)

    def running(self) -> contextlib.AbstractContextManager[None]:
        raise NotImplementedError

    def step(self) -> None:
        raise NotImplementedError


class Native(Loop):
    def __init__(self, build: Callable[[str], Problem], device: str, passes: int) -> None:
        super().__init__(build, device, passes)
        self.scaler = torch.amp.GradScaler(device, init_scale=SCALE, growth_interval=10**9)

    def running(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def step(self) -> None:
        for _ in range(self.passes):
            with torch.autocast(self.device, torch.float16):
                loss = self.loss()
            self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()


class Shim(Loop):
    def __init__(
        self, build: Callable[[str], Problem], device: str, passes: int, level: str
    ) -> None:
        super().__init__(build, device, passes)
        self.level = level
        self.model, self.optimizer = self.initialize(self.model, self.optimizer)
        amp.reset()

    def initialize(self, *objects: Any) -> Any:
        return amp.initialize(*objects, opt_level=self.level, max_loss_scale=SCALE, verbosity=0)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """amp is process-wide, so it is on only during this loop's turns."""
        self.initialize(nn.Linear(1, 1, device=self.device))
        try:
            yield
        finally:
            amp.reset()

    def step(self) -> None:
        for _ in range(self.passes):
            with amp.scale_loss(self.loss(), self.optimizer) as scaled_loss:
                scaled_loss.backward()
        nn.utils.clip_grad_norm_(amp.master_params(self.optimizer), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()


@contextlib.contextmanager
def warmed_up(loop: Loop) -> Iterator[None]:
    with loop.running():
        loop.step()
        yield


def seconds_per_step(loop: Loop, steps: int) -> float:
    def clock() -> float:
        if loop.device == "cpu":
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    with warmed_up(loop):
        start = clock()
        for _ in range(steps):
            loop.step()
        return (clock() - start) / steps


def time_ratios(native: Loop, shim: Loop, rounds: int) -> list[float]:
    steps = max(1, round(ROUND_SECONDS / seconds_per_step(native, 2)))
    ratios = []
    for index in range(rounds):
        order = (native, shim) if index % 2 else (shim, native)
        seconds = {loop: seconds_per_step(loop, steps) for loop in order}
        ratios.append(seconds[shim] / seconds[native])
    return ratios


def peak_bytes(loop: Loop) -> int:
    with warmed_up(loop):
        if loop.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            loop.step()
            return loop.resident_bytes() + torch.cuda.max_memory_allocated() - before
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            loop.step()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return loop.resident_bytes() + max(itertools.accumulate(changes))


class SyncCounter(TorchFunctionMode):
    READS = frozenset({"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__"})

    def __init__(self, ignored: list[Tensor]) -> None:
        super().__init__()
        self.ignored = set(map(id, ignored))
        self.count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += func.__name__ in self.READS and id(args[0]) not in self.ignored
        return func(*args, **(kwargs or {}))


def syncs(loop: Loop) -> int:
    with warmed_up(loop):
        # AdamW keeps its step counts on the host, whatever the device.
        with SyncCounter([state["step"] for state in loop.optimizer.state.values()]) as counter:
            loop.step()
        return counter.count


class Cost(NamedTuple):
    """The shim's step over the native one, and the syncs of each."""

    time_quartiles: list[float]
    memory: float
    syncs: int
    native_syncs: int

    @property
    def time(self) -> float:
        return self.time_quartiles[1]

    @property
    def meets_targets(self) -> bool:
        return self.time <= MAX_TIME and self.memory <= MAX_MEMORY and self.syncs <= MAX_SYNCS


def measure(
    build: Callable[[str], Problem], device: str, level: str, passes: int, rounds: int
) -> Cost:
    native, shim = Native(build, device, passes), Shim(build, device, passes, level)
    times = statistics.quantiles(time_ratios(native, shim, rounds))
    return Cost(times, peak_bytes(shim) / peak_bytes(native), syncs(shim), syncs(native))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch sees none")
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    torch.set_num_threads(1)

    print(f"torch {torch.__version__}, {options.device}, {options.rounds} rounds; shim / native\n")
    print("| Model | Level | Passes a step | Time (quartiles) | Peak memory | Syncs |")
    print("|---|---|---|---|---|---|")
    holds = True
    models = (large, transformer, thin, tiny)[options.device == "cpu" :]
    for build, level, passes in itertools.product(models, ("O1", "O2"), (1, 4)):
        cost = measure(build, options.device, level, passes, options.rounds)
        low, median, high = cost.time_quartiles
        print(
            f"| {build.__name__} | {level} | {passes} | {median:.3f} ({low:.3f} to {high:.3f}) "
            f"| {cost.memory:.3f} | {cost.syncs} / {cost.native_syncs} |",
            flush=True,
        )
        if build is transformer and level == "O1":
            holds &= cost.meets_targets
    print(f"\nThe targets {'hold' if holds else 'do not hold'}.")
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
