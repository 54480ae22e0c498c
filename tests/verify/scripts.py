"""One training script in three forms. Tests make variants by replacing pieces of the text."""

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

model, optimizer = amp.initialize(model, optimizer, opt_level="O1")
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
