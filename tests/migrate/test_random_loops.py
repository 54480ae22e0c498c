"""Whatever a random training loop is made of, its migration trains as it does on the shim."""

import random
import textwrap

import pytest

from tests.migrate import harness

SEEDS = range(60)

BACKWARDS = [
    "with amp.scale_loss({loss}, {opt}) as scaled:\n    scaled.backward()",
    "if {on}:\n    with amp.scale_loss({loss}, {opt}) as s:\n        s.backward()\n"
    "else:\n    {loss}.backward()",
]
READS = [
    "",
    "",
    "clip_grad_norm_({net}.parameters(), 0.1)",
    "LOG.append(float(clip_grad_norm_(amp.master_params({opt}), 0.1)))",
    "LOG.append({net}[0].weight.grad.abs().max().item())",
    "if i > 2:\n    nn.utils.clip_grad_value_({net}.parameters(), 0.03)",
    "shrink({net})",
]
EXTRAS = [
    "",
    "",
    "",
    "if i == 5:\n    {skip}",
    "(0.1 * {net}[2].bias.pow(2).sum()).backward()",
    "with torch.no_grad():\n    LOG.append({net}(x.clamp(-1, 1)).float().mean().item())",
]
HEADER = """\
import sys
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_
from apex import amp
import toy

LOG = []
DATA = toy.batches(8, spikes={spikes})

def shrink(module):
    for p in module.parameters():
        p.grad.div_(1 + 5 * p.grad.norm())

"""
SETUP = """\
{net} = toy.mlp()
{opt} = torch.optim.SGD({net}.parameters(), lr=0.3, momentum=0.3)
{initialize}"""
LAYOUTS = {
    "script": "on = ON\n{setup}\nfor i, (x, y) in enumerate(DATA):\n{body}\n"
    "toy.report(net, log=LOG)",
    "function": "def step(i, x, y, net, opt, on):\n{body}\n\ndef main(on):\n{setup1}\n"
    "    for i, (x, y) in enumerate(DATA):\n        step(i, x, y, net, opt, on)\n"
    "    toy.report(net, log=LOG)\n\nmain(ON)",
    "class": "class Job:\n    def __init__(self, on):\n        self.on = on\n{setup2}\n\n"
    "    def step(self, i, x, y):\n{body2}\n\njob = Job(ON)\n"
    "for i, batch in enumerate(DATA):\n    job.step(i, *batch)\ntoy.report(job.net, log=LOG)",
}


def iteration(rng, backward):
    update = [rng.choice(READS), "{opt}.step()"]
    clear = rng.choice(["{opt}.zero_grad()", "{net}.zero_grad()"])
    lines = ["loss = F.mse_loss({net}(x), y)", rng.choice(EXTRAS), backward, rng.choice(EXTRAS)]
    if rng.random() < 0.5:
        return [clear, *lines, *update]
    window = textwrap.indent("\n".join([*update, clear]), "    ")
    return [*lines, rng.choice(READS), f"if i % 2:\n{window}"]


def program(seed):
    rng = random.Random(seed)
    layout, is_optional = rng.choice(list(LAYOUTS)), rng.random() < 0.6
    prefix = "self." if layout == "class" else ""
    names = {name: prefix + name for name in ("net", "opt", "on")}
    names |= {"loss": "loss", "skip": "continue" if layout == "script" else "return"}
    initialize = "{net}, {opt} = amp.initialize({net}, {opt}, opt_level='O1')".format(**names)
    initialize = f"if {names['on']}:\n    {initialize}" if is_optional else initialize
    setup = SETUP.format(initialize=initialize, **names)
    body = "\n".join(filter(None, iteration(rng, BACKWARDS[is_optional]))).format(**names)
    code = LAYOUTS[layout].format(
        setup=setup,
        setup1=textwrap.indent(setup, " " * 4),
        setup2=textwrap.indent(setup, " " * 8),
        body=textwrap.indent(body, " " * 4),
        body2=textwrap.indent(body, " " * 8),
    )
    # An overflow hides behind a logged maximum or a clipped value in ways that depend on the scale.
    spikes = [] if "LOG" in body or "value" in body else [2]
    code = code.replace("ON", "('--off' not in sys.argv)")
    return HEADER.format(spikes=spikes) + code + "\n", is_optional


@pytest.mark.parametrize("seed", SEEDS)
def test_trains_as_on_the_shim(seed, tmp_path):
    code, is_optional = program(seed)
    reference = harness.write(tmp_path / "reference", {"train.py": code})
    folder = harness.write(tmp_path / "migrated", {"train.py": code})
    harness.migrate(reference, to="shim")
    harness.migrate(folder)

    assert not harness.migrate(folder).changes
    for argv in [[], ["--off"]] if is_optional else [[]]:
        harness.assert_trains_alike(harness.run(folder, argv), harness.run(reference, argv))


def test_the_loops_exercise_both_outcomes(tmp_path):
    outcomes = []
    for seed in SEEDS:
        folder = harness.write(tmp_path / str(seed), {"train.py": program(seed)[0]})
        harness.migrate(folder)
        outcomes.append(harness.outcome(folder))
    assert outcomes.count("native") >= len(SEEDS) / 2
    assert outcomes.count("shim") >= len(SEEDS) / 10
