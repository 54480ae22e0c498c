"""Native loops are spoiled one line at a time, and verify must reject each that trains differently.

What trains differently is decided without verify, by running both with an overflow of their own.
`python -m tests.verify.test_spoiled` tries every slip, and not only a sample.
"""

import random
import warnings

import pytest
import torch

from tests.verify import forks

HEAD = """\
import copy
import torch
from torch import nn
torch.manual_seed(0)
def batch(i):
    x = torch.randn(16, 8)
    return x, x[:, :4].argmax(1), 1e9 if i == globals().get("SPIKE") else 1
"""

CLASSIFIER = """\
net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4))
average = copy.deepcopy(net)
optimizer = torch.optim.AdamW(net.parameters(), 0.01, weight_decay=0.1)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
scaler = torch.amp.GradScaler("cpu", 1024.0)
for i in range(20):
    x, y, weight = batch(i)
    with torch.autocast("cpu", torch.float16):
        logits = net(x)
        loss = nn.functional.cross_entropy(logits, y)
    loss = weight * loss / 2
    scaler.scale(loss).backward()
    if i % 2:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        optimizer.zero_grad()
        for mean, now in zip(average.parameters(), net.parameters()):
            mean.data.lerp_(now.data, 0.1)
    net.eval()
    with torch.no_grad():
        net(x + 1)
    net.train()
"""

GAN = """\
maker = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))
judge = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
make = torch.optim.SGD(maker.parameters(), 0.1, momentum=0.5)
tell = torch.optim.RMSprop(judge.parameters(), 0.01)
scaler = torch.amp.GradScaler("cpu", 1024.0)
for i in range(6):
    x, y, weight = batch(i)
    tell.zero_grad()
    with torch.autocast("cpu", torch.float16):
        fake = maker(x + 1)
        gap = judge(fake.detach()) - judge(x)
    scaler.scale(weight * gap.float().mean()).backward()
    scaler.step(tell)
    for each in judge.parameters():
        each.data.clamp_(-0.25, 0.25)
    make.zero_grad()
    with torch.autocast("cpu", torch.float16):
        score = judge(fake)
    scaler.scale(weight * -score.float().mean()).backward()
    scaler.step(make)
    scaler.update()
"""

LOOPS = {"classifier": CLASSIFIER, "gan": GAN}
SLIPS = [
    ("scaler.scale(", "("),
    ("scaler.step(optimizer)", "optimizer.step()"),
    ("scaler.step(tell)", "scaler.unscale_(tell); tell.step()"),
    ("scaler.step(make)", "scaler.unscale_(make); make.step()"),
    ("scaler.update()", "scaler.update(1024.0)"),
    ("scaler.update()", 'scaler = torch.amp.GradScaler("cpu", 1024.0)'),
    ("1024.0)", "enabled=False)"),
    ("torch.float16", "torch.bfloat16"),
    ("torch.float16", "enabled=False"),
    (".float()", ""),
    (".detach()", ""),
    ("_(", "("),
    (" / 2", " / 2.04"),
    ("0.5", "0.49"),
    ("0.1", "0.11"),
    ("-score", "score"),
    ("AdamW", "Adam"),
    ("grad_norm_", "grad_value_"),
]


def spoiled(loop):
    """Each is a name and a text."""
    lines = loop.splitlines()
    start = next(index for index, line in enumerate(lines) if line.startswith("for "))
    for index, line in enumerate(lines):
        forms = {f"{old} -> {new}": [line.replace(old, new)] for old, new in SLIPS if old in line}
        if index > start:
            forms |= {"dropped": [], "twice": [line, line], "dedented": [line[4:]]}
            forms["indented"] = ["    " + line]
        texts = {name: [*lines[:index], *new, *lines[index + 1 :]] for name, new in forms.items()}
        if index > start + 1:
            texts["moved up"] = [*lines[: index - 1], line, lines[index - 1], *lines[index + 1 :]]
        for name, text in texts.items():
            try:
                compile("\n".join(text), "", "exec")
            except SyntaxError:
                continue
            yield f"line {index + 1}: {name}", "\n".join(text) + "\n"


def outcome(loop):
    """All that the loop has changed by its end, or None if it fails."""
    names = {"SPIKE": 4}
    with warnings.catch_warnings(), torch.random.fork_rng():
        warnings.simplefilter("ignore")
        try:
            exec(HEAD + loop, names)
        except (AssertionError, AttributeError, NameError, RuntimeError, ValueError):
            return None
    models = [each for each in names.values() if isinstance(each, torch.nn.Module)]
    tensors = [tensor.double() for model in models for tensor in model.state_dict().values()]
    return [*tensors, torch.tensor(names["scaler"].get_scale())]


def trains_differently(loop, text):
    right, wrong = outcome(loop), outcome(text)
    return wrong is None or not all(
        (old - new).norm() <= 1e-3 * old.norm() for old, new in zip(right, wrong, strict=True)
    )


def verdict(loop, text):
    projects = ({"train.py": (HEAD + each).encode()} for each in (loop, text))
    return forks.verify(*projects, steps=10).verdict


ALL = [(kind, *each) for kind, loop in LOOPS.items() for each in spoiled(loop)]


@pytest.mark.parametrize("seed", range(12))
def test_a_slip_that_changes_training_is_rejected(seed):
    shuffled = random.Random(0).sample(ALL, len(ALL))[seed::12]
    kind, name, text = next(
        each
        for each in shuffled
        if outcome(each[2]) and trains_differently(LOOPS[each[0]], each[2])
    )

    assert verdict(LOOPS[kind], text) == "different", f"{kind}, {name}"


@pytest.mark.parametrize("kind", LOOPS)
def test_a_harmless_edit_is_accepted(kind):
    assert verdict(LOOPS[kind], LOOPS[kind].replace("1024.0", "512.0")) == "same"


if __name__ == "__main__":
    for kind, name, text in ALL:
        truth = "differs" if trains_differently(LOOPS[kind], text) else "is harmless"
        print(f"{kind}, {name}: {truth}; verify says {verdict(LOOPS[kind], text)}", flush=True)
