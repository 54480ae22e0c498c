"""A value or a function that is set out of plain sight still decides how the migration trains."""

import pytest

from tests.migration import training

MODEL = """\
import toy
from torch.nn.utils import clip_grad_norm_

net = toy.mlp()

def clip(*ignored):
    clip_grad_norm_(net.parameters(), 0.1)
"""
SCRIPT = """\
import collections, dataclasses, functools, typing
import torch.nn.functional as F
from torch.nn.utils import clip_grad_norm_
from torch.optim import SGD
import toolbox, toy
from apex import amp
from model import clip, net

{before}
    opt = SGD(net.parameters(), lr=0.4)
    _, opt = amp.initialize(net, opt, opt_level={level})
    for x, y in toy.batches(6, spikes=[2]):
        opt.zero_grad()
        loss = F.mse_loss(net(x), y)
        with amp.scale_loss(loss, opt) as scaled:
            scaled.backward()
        {between}
        opt.step()

{after}
toy.report(net)
"""

FIT = "\ndef fit():"
METHOD = """
class Trainer:
  def __init__(self, **options):
    self.value = OLD
    {}
  def fit(self):"""
# Each has a default, OLD, that is replaced by NEW. The fields are the code above the loop, the
# expression that reads the value, and the code that starts the loop.
WRITES = {
    "module": ("import config\nconfig.value = NEW" + FIT, "config.value", "fit()"),
    "module read inside": ("import config\nconfig.value = NEW" + FIT, "config.get()", "fit()"),
    "module passed on": (
        "import config\ndef merge(into):\n  into.value = NEW\nmerge(config)" + FIT,
        "config.value",
        "fit()",
    ),
    "setattr on a module": (
        "import config\nfor k, v in dict(value=NEW).items():\n  setattr(config, k, v)" + FIT,
        "config.value",
        "fit()",
    ),
    "star import": ("value = OLD\nfrom local import *" + FIT, "value", "fit()"),
    "globals": ("value = OLD\nglobals().update(value=NEW)" + FIT, "value", "fit()"),
    "exec": ("value = OLD\nnew = NEW\nexec('value = new')" + FIT, "value", "fit()"),
    "class": ("class Config:\n  value = OLD\nConfig.value = NEW" + FIT, "Config.value", "fit()"),
    "instance": (METHOD.format(""), "self.value", "t = Trainer()\nt.value = NEW\nt.fit()"),
    "setattr on self": (
        METHOD.format("for k, v in options.items(): setattr(self, k, v)"),
        "self.value",
        "Trainer(value=NEW).fit()",
    ),
    "__dict__": (
        METHOD.format("self.__dict__.update(options)"),
        "self.value",
        "Trainer(value=NEW).fit()",
    ),
    "class default": (
        "class Trainer:\n  value = NEW\n  def reset(self): self.value = OLD\n  def fit(self):",
        "self.value",
        "Trainer().fit()",
    ),
    "dataclass": (
        "@dataclasses.dataclass\nclass Trainer:\n  value: object = OLD\n"
        "  def reset(self): self.value = OLD\n  def fit(self):",
        "self.value",
        "Trainer(NEW).fit()",
    ),
    "unseen caller": (
        "def fit(value=OLD):",
        "value",
        "if not net: fit()\nlist(map(fit, [NEW]))",
    ),
}
# What the value is for: its default, what replaces it, the level, and the code before the step.
USES = {
    "level": ('"O1"', '"O0"', "{}", "pass"),
    "flag": ("False", "True", '"O1"', "if {}: [p.grad.sign_() for p in net.parameters()]"),
    "hook": ("None", "clip", '"O1"', "if {0} is not None: {0}()"),
}

EVENTS = "events = toolbox.Events()\n"
CALLBACKS = {
    "function": (EVENTS + "events.on(clip)", "events.fire()"),
    "lambda": (
        EVENTS + "events.on(lambda: clip_grad_norm_(net.parameters(), 0.1))",
        "events.fire()",
    ),
    "decorator": (EVENTS + "@events.on\ndef handle(): clip()", "events.fire()"),
    "method": (EVENTS + "class A:\n  def run(self): clip()\nevents.on(A().run)", "events.fire()"),
    "object": (EVENTS + "class A:\n  def __call__(self): clip()\nevents.on(A())", "events.fire()"),
    "partial": (
        EVENTS + "events.on(functools.partial(clip_grad_norm_, list(net.parameters()), 0.1))",
        "events.fire()",
    ),
    "field": ("class A(typing.NamedTuple):\n  run: object = None\na = A(clip)", "a.run()"),
    "patched method": ("class A:\n  def run(self): pass\nA.run = clip", "A().run()"),
    "table of lists": (
        "table = collections.defaultdict(list)\ntable[0].append(lambda: clip())",
        "for hook in table[0]: hook()",
    ),
    "list filled by a helper": (
        "class A:\n  def run(self): pass\nclass B:\n  def run(self): clip()\n"
        "hooks = [A()]\ndef add(to): to.append(B())\nadd(hooks)",
        "for hook in hooks: hook.run()",
    ),
    "method with a name of torch's": (
        "class A:\n  def forward(self): pass\nclass B:\n  def forward(self): clip()\n"
        "hooks = [A()]\ndef add(to): to.append(B())\nadd(hooks)",
        "for hook in hooks: hook.forward()",
    ),
    "decorated and also called": (
        EVENTS + "def on(f):\n  events.on(f)\n  return f\n@on\ndef handle(): clip()\nhandle()",
        "events.fire()",
    ),
    "overridden method": (
        "class A(toolbox.Events):\n  def on_fire(self): clip()\na = A()",
        "a.fire()",
    ),
    "looked up": ("def run(): clip()", "globals()['run']()"),
    "eval": ("", "eval('clip()')"),
}


def assert_migrates_alike(root, files):
    files = {**files, "model.py": MODEL}
    reference = {name: text.replace("from apex", "from amp_shim") for name, text in files.items()}
    fixed = training.migrate(root, files).files
    training.assert_trains_alike(training.run(root, fixed), training.run(root, reference))
    return training.outcome(fixed)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("write", WRITES)
def test_default_that_is_replaced(write, use, tmp_path):
    before, read, after = WRITES[write]
    old, new, level, between = USES[use]
    script = SCRIPT.format(
        before=before, level=level.format(read), between=between.format(read), after=after
    )
    files = {
        "train.py": script,
        "config.py": "value = OLD\ndef get(): return value\n",
        "local.py": "from model import clip\nvalue = NEW\n",
    }
    files = {name: text.replace("OLD", old).replace("NEW", new) for name, text in files.items()}
    assert_migrates_alike(tmp_path, files)


@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize("callback", CALLBACKS)
def test_clip_in_a_callback(callback, accumulates, tmp_path):
    before, between = CALLBACKS[callback]
    script = SCRIPT.format(before=before + FIT, level='"O1"', between=between, after="fit()")
    if accumulates:
        script = script.replace("        opt.zero_grad()\n", "")
        script = script.replace("opt.step()", "if y[0, 0] > 0: opt.step(); opt.zero_grad()")
    assert assert_migrates_alike(tmp_path, {"train.py": script}) == "native"
