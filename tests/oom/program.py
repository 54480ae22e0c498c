"""A training program that runs under a real address-space limit.

With ``--serve`` it forks a run for each line of options on stdin, to import torch only once.
"""

import gc
import json
import os
import re
import resource
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import nn

MIB = 2**20


class Tagger(nn.Module):
    """Like a transformers model: keyword inputs, a mask that picks rows, and its own loss."""

    def __init__(self, width, depth):
        super().__init__()
        self.embed = nn.Embedding(100, width)
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 2, width, batch_first=True) for _ in range(depth))
        )
        self.head = nn.Linear(width, 100)

    def forward(self, tokens):
        logits = self.head(self.blocks(self.embed(tokens)))
        print("the program's own output")
        return nn.functional.cross_entropy(logits[tokens > 0], tokens[tokens > 0]), logits


class Widen(nn.Module):
    """Activations that cost memory and next to no time."""

    def __init__(self, copies, depth, branch_on_data=False):
        super().__init__()
        self.copies, self.depth, self.branch_on_data = copies, depth, branch_on_data

    def forward(self, x):
        if self.branch_on_data and x.isnan().any():
            raise ValueError
        x = x.unsqueeze(1).repeat(1, self.copies, 1)
        for _ in range(self.depth):
            x = x.sigmoid()
        return x.mean(1)


class Ballast(nn.Module):
    """Weights that cost memory and next to no time."""

    def __init__(self, mebibytes):
        super().__init__()
        self.tables = nn.ParameterList(torch.zeros(MIB // 4) for _ in range(mebibytes))

    def forward(self, x):
        return x + sum(table[0] for table in self.tables)


def build(model="widen", weights=8, copies=1024, depth=8, branch_on_data=False, **_):
    if model == "tagger":
        return Tagger(32, depth)
    return nn.Sequential(
        nn.Linear(64, 64), Widen(copies, depth, branch_on_data), Ballast(weights), nn.Linear(64, 64)
    )


def limit(mebibytes):
    used = 1024 * int(re.search(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    resource.setrlimit(resource.RLIMIT_AS, (used + mebibytes * MIB,) * 2)


def loss_of(model, rows, options):
    if isinstance(model, Tagger):
        return model(tokens=torch.randint(100, (rows, 128)))[0]
    x = torch.randn(rows, 64)
    with torch.autocast("cpu", torch.float16) if options.get("autocast") else nullcontext():
        output = model[2:](model[:2](x)) if options.get("in_parts") else model(x)
    if copies := options.get("wide_loss"):
        return output.repeat(1, copies).log_softmax(1)[:, 0].mean()
    return output.float().square().mean()


def train(budget, batch, accumulate=1, steps=3, **options):
    loss_of(build(**{**options, "weights": 1, "depth": 1}), 1, options).backward()  # Warm up.
    amp = None
    if options.get("shim", True):
        import amp_shim as amp
        from amp_shim import oom

        oom.watch()
    if options.get("save_memory"):
        from amp_shim import memory

        memory.install()
    limit(budget)

    model = build(**options)
    make = getattr(torch.optim, options.get("optimizer", "Adam"))
    optimizer = make(model.parameters(), lr=1e-3, foreach=options.get("foreach"))
    if opt_level := options.get("opt_level"):
        amp.initialize(model, optimizer, opt_level=opt_level, max_loss_scale=8, verbosity=0)
    kept = [torch.zeros(options.get("data_set", 0) * MIB // 4)]
    for step in range(1, steps + 1):
        rows = batch if step >= options.get("from_step", 1) else 1
        if step == options.get("evaluate_at"):
            with torch.set_grad_enabled(options.get("forget_no_grad", False)):
                kept.append(loss_of(model.eval(), rows, options))
            continue
        for _ in range(accumulate):
            loss = loss_of(model, rows, options) / accumulate
            if opt_level:
                with amp.scale_loss(loss, optimizer) as scaled:
                    scaled.backward()
            else:
                loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=not options.get("zero_fill"))
    print(f"trained {steps} steps")


def run(catch=None, worker=False, **options):
    if worker:
        return torch.multiprocessing.start_processes(
            lambda _: train(**options), start_method="fork"
        )
    if catch is None:
        return train(**options)
    try:
        return train(**options)
    except RuntimeError as error:
        print(f"caught {type(error).__name__} with {len(error.args)} argument")
        if catch == "wrap":
            raise ValueError("training failed") from error
        sys.exit(3)


def serve():
    """Returns only in a child, which then lives and dies as a program of its own."""
    import amp_shim  # noqa: F401

    loss_of(build(), 1, {}).backward()  # More lazy imports.
    gc.collect()
    gc.freeze()  # Saves each child a second of going through torch's objects.
    for line in sys.stdin:
        options = json.loads(line)
        if pid := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
            continue
        log = os.open(options.pop("log"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(log, 1)
        os.dup2(log, 2)
        return options
    sys.exit()


if __name__ == "__main__":
    torch.optim.SGD([torch.zeros(1)])  # Does the slow, lazy imports before there is a limit.
    run(**(serve() if sys.argv[1] == "--serve" else json.loads(sys.argv[1])))
