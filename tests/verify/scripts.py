"""One training script in four forms. Tests make variants by replacing pieces of the text."""

from tests.verify import forks

SPIKE = ("WEIGHT, SPIKE = 1, None", "WEIGHT, SPIKE = 1, 4")
EARLY_OVERFLOWS = ("WEIGHT, SPIKE = 1, None", "WEIGHT, SPIKE = 30, None")
ON_CUDA = [
    ("\noptimizer = ", "\nmodel.cuda()\noptimizer = "),
    ("x, labels\n", "x.cuda(), labels.cuda()\n"),
]

HEAD = """\
import itertools
import torch
from torch import nn

model = nn.Sequential(
    nn.Linear(8, 32), nn.LayerNorm(32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 4)
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
WEIGHT, SPIKE = 1, None


def batch(index):
    x = torch.randn(16, 8)
    labels = x[:, :4].argmax(1)
    if index == SPIKE:
        x[0, 0] = 1e6
    return x, labels


"""

APEX = f"""{HEAD}from apex import amp

model, optimizer = amp.initialize(model, optimizer, opt_level="O1", loss_scale=None)
for index in itertools.count():
    x, y = batch(index)
    loss = WEIGHT * nn.functional.cross_entropy(model(x), y)
    with amp.scale_loss(loss, optimizer) as scaled:
        scaled.backward()
    if index % 2:
        norm = nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1.0)
        optimizer.step()
        optimizer.zero_grad()
"""

NATIVE = f"""{HEAD}scaler = torch.amp.GradScaler("cpu")
for index in itertools.count():
    x, y = batch(index)
    with torch.autocast("cpu", torch.float16):
        loss = WEIGHT * nn.functional.cross_entropy(model(x), y)
    scaler.scale(loss).backward()
    if index % 2:
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
"""

GENERAL = f"""{HEAD}from mixed_precision import mixed_precision

mixed_precision.setup(loss_scale=None, device_type="cpu")
for index in itertools.count():
    x, y = batch(index)
    with mixed_precision.autocast():
        loss = WEIGHT * nn.functional.cross_entropy(model(x), y)
    mixed_precision.backward(loss, optimizer)
    if index % 2:
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
"""

FP32 = f"""{HEAD}for index in itertools.count():
    x, y = batch(index)
    loss = WEIGHT * nn.functional.cross_entropy(model(x), y)
    loss.backward()
    if index % 2:
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
"""


def edited(script, *edits):
    for old, new in edits:
        assert old in script
        script = script.replace(old, new)
    return script


def line_of(script, text):
    return f"train.py:{script[: script.index(text)].count(chr(10)) + 1}"


def verify(before, after, both=(), **options):
    projects = ({"train.py": edited(script, *both).encode()} for script in (before, after))
    return forks.verify(*projects, **options)
