"""Build an apex training program from parts, with a seed.

The parts are written for one function, with plain variables. A layout then spreads them over
helpers, a class or two files. Names such as `log_metrics` and `evaluate` mislead on purpose.
"""

import random
import re
import textwrap
from typing import NamedTuple

HEADER = """\
import functools
import importlib
import math
import operator
import sys
import typing

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from apex import amp
from torch import nn
from torch.nn.utils import clip_grad_norm_

import toolbox
import toy

LOG = []
ON = "--off" not in sys.argv
"""
#: Each is added to a program that mentions its name.
HELPERS = {
    "log_metrics": """
def log_metrics(module):
    for p in module.parameters():
        p.grad.div_(1 + 5 * p.grad.norm())
""",
    "Meter": """
class Meter:
    def __init__(self, module):
        self.tensors = list(module.parameters())

    @property
    def value(self):
        return sum(t.grad.abs().sum().item() for t in self.tensors)

    def update(self):
        for t in self.tensors:
            t.grad.clamp_(-0.05, 0.05)
""",
    "evaluate": """
def evaluate(module, x, y):
    return F.mse_loss(module(x), y)
""",
    "validate": """
def validate(module):
    seen = []
    hook = module[0].register_forward_hook(lambda layer, x, y: seen.append(str(y.dtype)))
    with torch.no_grad():
        scores = module(toy.batches(1, start=30)[0][0]).cpu().numpy()
    hook.remove()
    LOG.extend([seen[0], str(scores.dtype), float(scores.mean())])
""",
    "Scorer": """
class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.MSELoss()

    def forward(self, scores, y):
        return self.inner(300 * scores, 300 * y) / 90000
""",
    "perturb": """
def perturb(module, sign):
    weight = module[0].weight
    weight.data.add_(sign * 0.0625 * weight.grad.nan_to_num().sign())
""",
    "spread": """
def spread(out, y, factor=8000):
    return ((out - y).abs() + 1).mul(factor).sum() / (32 * factor)
""",
    "spread_of": """
def spread_of(factor):
    return lambda out, y: spread(out, y, factor)
""",
    "Spread": """
class Spread:
    def __call__(self, out, y):
        return spread(out, y)

    def __getitem__(self, pair):
        return spread(*pair)
""",
    "Lazy": """
class Lazy:
    def __init__(self, module, x):
        self.module, self.x = module, x

    @property
    def out(self):
        return self.module(self.x)
""",
    "run_backward": """
def run_backward(is_scaled, loss, optimizer):
    if is_scaled:
        with amp.scale_loss(loss, optimizer) as scaled_loss:
            scaled_loss.backward()
    else:
        loss.backward()
""",
}
LOSSES = [
    "loss = F.mse_loss(net(x), y)",
    "loss = F.mse_loss(net(x), y)",
    "loss = evaluate(net, x, y)",
    "out = net(x)\nLOG.append(i)\nloss = scorer(out, y)",
    "out = net(x)\nloss = F.mse_loss(out, y) + (out.t() @ out).mean() / 50",
    "out = net(x)\nloss = F.mse_loss(out, y) + F.mse_loss(teacher(out), y) / 4",
    "with torch.no_grad():\n    base = net(x).float()\nloss = F.mse_loss(net(x), y + base / 4)",
    "out = net(x)\nloss = F.mse_loss(out, y) + (300 * out).var() / 90000",
    "loss = F.binary_cross_entropy(net(x).float().nan_to_num().sigmoid(), (y > 0).float())",
    "wide = 300 * y\nloss = F.mse_loss(net(x), y) * torch.einsum('bi,bi->', wide, wide) / 4e5",
    "kept = net(x)\nloss = F.mse_loss(kept, y)",
]
#: The ways to a model's output, and to a loss whose sum overflows outside autocast.
MODEL_ROUTES = [
    "out = net(x)",
    "out = net.forward(x)",
    "out = getattr(net, 'forward')(x)",
    "run = net\nout = run(x)",
    "out = {'a': net}['a'](x)",
    "out = functools.partial(net, x)()",
    "out = (lambda module: module(x))(net)",
    "[out] = map(net, [x])",
    "out = torch.cat([net(half) for half in x.chunk(2)])",
    "out = functools.reduce(lambda value, layer: layer(value), net, x)",
    "out = x\nfor layer in net:\n    out = layer(out)",
    "out = operator.methodcaller('forward', x)(net)",
    "out = torch.func.functional_call(net, {}, x)",
    "out = torch.utils.checkpoint.checkpoint(net, x, use_reentrant=False)",
    "out = Lazy(net, x).out",
    "out = toolbox.apply(net, x)",
]
LOSS_ROUTES = [
    "loss = spread(out, y)",
    "score = spread\nloss = score(out, y)",
    "loss = functools.partial(spread, factor=9000)(out, y)",
    "loss = {'a': spread}['a'](out, y)",
    "loss = spread_of(9000)(out, y)",
    "loss = Spread()(out, y)",
    "loss = Spread()[out, y]",
    "loss = spread(*[out, y])",
    "loss = spread(**dict(out=out, y=y))",
    "loss = sum(map(spread, [out], [y]))",
    "loss = sum(f(out, y) for f in [spread])",
    "loss = toolbox.apply(spread, out, y)",
    "loss = eval('spread')(out, y)",
    "loss = importlib.import_module('los' + 'ses').gram(out, y)",
]
#: Only a computed import leads here. apex left this product in float32.
LOSSES_FILE = """\
import torch


def gram(out, y):
    wide = 300 * (out - y)
    return torch.einsum("bi,bi->", wide, wide) / 1.5e6
"""
READS = [
    *[""] * 4,
    "clip_grad_norm_(amp.master_params(opt), 0.1)",
    "LOG.append(float(clip_grad_norm_(amp.master_params(opt), 0.1)))",
    "clip_grad_norm_(net.parameters(), 0.1)",
    "LOG.append(net[0].weight.grad.abs().max().item())",
    "if i > 2:\n    nn.utils.clip_grad_value_(amp.master_params(opt), 0.03)",
    "log_metrics(net)",
    "LOG.append(meter.value)",
    "meter.update()",
    "callback()",
    "conditioner.step()",
    "if not math.isfinite(clip_grad_norm_(amp.master_params(opt), 0.2)):\n    SKIP",
]
EXTRAS = [
    *[""] * 12,
    "if i == 5:\n    SKIP",
    "if not torch.isfinite(loss):\n    SKIP",
    "(0.1 * net[2].bias.float().pow(2).sum()).backward()",
    "with torch.no_grad():\n    LOG.append(net(x.clamp(-1, 1)).float().mean().item())",
    "if i % 3 == 0:\n    validate(net)",
]
SECOND_PASSES = [
    *[""] * 6,
    "loss = F.mse_loss(net(x / 2), y) / 2\nBACKWARD",
    "perturb(net, 1)\nloss = F.mse_loss(net(x), y) / 2\nperturb(net, -1)\nBACKWARD",
    "moved = x.clone().requires_grad_()\nloss = F.mse_loss(net(moved), y) / 4\nBACKWARD\n"
    "loss = F.mse_loss(net(x + (moved.grad != 0) / 8), y) / 4\nBACKWARD",
    "if i % 3 == 1:\n    opt.zero_grad()\n    loss = F.mse_loss(net(x), -y)\n    BACKWARD",
]
CLEARS = [
    *["opt.zero_grad()"] * 4,
    *["net.zero_grad()"] * 2,
    "opt.zero_grad(set_to_none=False)",
    "for p in net.parameters():\n    p.grad = None",
    "if i % 4 == 1:\n    opt.zero_grad()",
]
AFTER_STEP = [
    *[""] * 6,
    "schedule.step()",
    "for p in net.parameters():\n    p.data.clamp_(-0.3125, 0.3125)",
    "torch.save(amp.state_dict(), 'amp.pt')\namp.load_state_dict(torch.load('amp.pt'))",
]
#: How each object is made, if the loop mentions it.
OBJECTS = {
    "teacher": "toy.mlp(2, 2, phase=3).requires_grad_(False)",
    "scorer": "Scorer()",
    "meter": "Meter(net)",
    "callback": "Meter(net).update",
    "conditioner": "toolbox.Preconditioner(net)",
    "schedule": "torch.optim.lr_scheduler.StepLR(opt, 2, 0.7)",
    "backward": "functools.partial(run_backward, on)",
    "count": "0",
}
OPTIONS = [
    *[""] * 12,
    ", loss_scale='dynamic'",
    ", loss_scale=256",
    ", loss_scale=256 if on else None",
    ", min_loss_scale=2.0**16",
]
STATE = ["net", "opt", "on", "head", "head_opt", "api", *OBJECTS]


class Program(NamedTuple):
    files: dict
    #: The arguments of each run.
    runs: list


def program(seed):
    rng = random.Random(seed)
    level = rng.choice(["'O1'"] * 3 + ["sys.argv[1]"])
    switch = rng.choice(["", "if", "if", "enabled"])
    # Half of the loops keep near GradScaler's usual order, where a wrong plain form would show.
    is_usual = rng.random() < 0.5
    second = rng.choice([""] * (15 if is_usual else 4) + ["joint", "own", "own id"])
    options = rng.choice(OPTIONS[:-2] if is_usual else OPTIONS)
    body = _iteration(rng, switch, second, is_usual)
    setup = _setup(rng, f"opt_level={level}{options}", switch, second, body)
    # apex let an overflow reach the weights: under a static scale, in a plain backward pass, and
    # in gradients that are not cleared.
    is_fragile = "=256" in options or ").backward()" in body or "i % 4" in body
    # The shim does not keep adding up the gradients of a step that it is going to skip.
    logs_gradients = re.search(r"LOG.*(grad|meter)", body)
    is_fragile |= bool(logs_gradients) and len(re.findall("zero_grad|grad = None", body)) > 1
    layout = rng.choice(LAYOUTS)
    spikes = [] if is_fragile else rng.choice([[], [2], [3, 4]])
    data = f"toy.batches(9, spikes={spikes})"
    ending = rng.choice(["", "validate(net)\n"])
    ending += f"toy.report({'net, head' if second else 'net'}, log=LOG)"
    files = layout(setup, body, ending, data)
    levels = [["O0"], ["O1"]] if "argv" in level else [[]]
    runs = [*levels, *([[*levels[-1], "--off"]] if switch else [])]
    runs += [[*levels[-1], "--test"]] if "--test" in files["train.py"] else []
    files = {name: _with_header(name, text, files) for name, text in files.items()}
    return Program(files | ({"losses.py": LOSSES_FILE} if "gram" in body else {}), runs)


def _backward(rng, switch, optimizers, loss_id="", is_inline=False):
    scaled = f"with amp.scale_loss(loss, {optimizers}{loss_id}) as scaled:\n    scaled.backward()"
    if switch != "if":
        return scaled
    forms = [f"if on:\n{_indent(scaled)}\nelse:\n    loss.backward()"] * 3
    if optimizers == "opt" and not is_inline:
        forms += [forms[0].replace(", opt", ", typing.cast(torch.optim.SGD, opt)")]
        forms += ["run_backward(on, loss, opt)", "backward(loss, opt)"]
        forms += [forms[0].replace("if on", "if api is not None").replace("amp.", "api.")]
    return rng.choice(forms)


def _iteration(rng, switch, second, is_usual):
    loss, read = rng.choice(LOSSES), rng.choice(READS[:-1] if is_usual else READS)
    if rng.random() < 0.5:
        loss = f"{rng.choice(MODEL_ROUTES)}\n{rng.choice(LOSS_ROUTES)}"
    clear = rng.choice(CLEARS[:-2] if is_usual else CLEARS)
    optimizers = "[opt, head_opt]" if second == "joint" else "opt"
    backward = _backward(rng, switch, optimizers, is_inline=is_usual)
    update = [read, "opt.step()"]
    if second == "joint":
        loss += "\nloss = loss + F.mse_loss(head(y), -y)"
        clear += "\nhead_opt.zero_grad()"
        update.append("head_opt.step()")
    update.append(rng.choice(AFTER_STEP))
    passes = [loss, rng.choice(EXTRAS), "BACKWARD", rng.choice(SECOND_PASSES), rng.choice(EXTRAS)]
    if is_usual:
        passes = [loss, rng.choice(EXTRAS), "BACKWARD", rng.choice(SECOND_PASSES[:7])]
    elif rng.random() < 0.2:
        passes = [f"try:\n{_indent(*passes)}\nexcept RuntimeError:\n{_indent(clear, 'SKIP')}"]
    window = _indent(*update, clear)
    lines = rng.choice(
        [
            [clear, *passes, *update],
            [*passes, *update, clear],
            [*passes, f"if i % 2:\n{window}"],
            [*passes, rng.choice(READS), f"if i % 2:\n{window}"],
            [*passes, "count += 1", f"if count == 2:\n{window}\n    count = 0"],
        ]
    )
    if second.startswith("own"):
        own = _backward(rng, switch, "head_opt", ", loss_id=1" * (second == "own id"))
        fed = rng.choice(["y", "net(x).detach()", "net(x)"])
        turn = ["head_opt.zero_grad()", f"loss = F.mse_loss(head({fed}), -y)", own]
        lines += [*turn, "head_opt.step()", "opt.zero_grad()" * (fed == "net(x)")]
    if "kept" in loss:
        lines.append("LOG.append(teacher(kept.detach()).float().mean().item())")
    body = "\n".join(filter(None, lines))
    return re.sub(r"(?m)^( *)BACKWARD$", lambda m: textwrap.indent(backward, m[1]), body)


def _setup(rng, options, switch, second, body):
    lines = ["on = ON", "net = toy.mlp()"]
    lines.append("opt = torch.optim.SGD(net.parameters(), lr=0.3, momentum=0.3)")
    if "try:" in body:
        lines.append("toolbox.run_out_of_memory(net, at_call=4)")
    given = "net, opt"
    if second:
        lines += [
            "head = toy.mlp(2, 2, phase=7)",
            "head_opt = torch.optim.SGD(head.parameters(), 0.2)",
        ]
        given, options = "[net, head], [opt, head_opt]", options + ", num_losses=2"
    options += ", enabled=on" * (switch == "enabled")
    initialize = f"{given} = amp.initialize({given}, {options}, verbosity=0)"
    if "loss_scale" not in options and switch != "enabled" and rng.random() < 0.1:
        initialize += "\namp._amp_state.loss_scalers[0]._loss_scale = 2**12"
    if "api" in body:
        lines.append("api = None")
        initialize += "\napi = amp"
    lines.append(f"if on:\n{_indent(initialize)}" if switch == "if" else initialize)
    lines += [f"{name} = {code}" for name, code in OBJECTS.items() if _mentions(body, name)]
    return "\n".join(lines)


def _script(setup, body, ending, data):
    loop = f"for i, (x, y) in enumerate({data}):\n{_indent(body.replace('SKIP', 'continue'))}"
    return {"train.py": f"{setup}\n{loop}\n{ending}\n"}


def _function(*parts):
    return {"train.py": f"def main():\n{_indent(_script(*parts)['train.py'])}\n\n\nmain()\n"}


def _step_function(setup, body, ending, data):
    if "count" in body:
        return _class(setup, body, ending, data)
    names = ", ".join(["i, x, y", *(name for name in STATE if _mentions(body, name))])
    step = f"def step({names}):\n{_indent(body.replace('SKIP', 'return'))}"
    main = _function(setup, f"step({names})", ending, data)["train.py"]
    return {"train.py": f"{step}\n\n\n{main}"}


def _builder(setup, body, ending, data):
    names = ", ".join(name for name in STATE if _mentions(setup, name))
    build = f"def build():\n{_indent(setup, f'return {names}')}"
    main = _function(f"{names} = build()", body, ending, data)["train.py"]
    return {"train.py": f"{build}\n\n\n{main}"}


def _class(setup, body, ending, data):
    def on_self(code):
        return re.sub(rf"(?<![.\w])({'|'.join(STATE)})\b", r"self.\1", code)

    methods = [
        f"def __init__(self):\n{_indent(on_self(setup))}",
        f"def step(self, i, x, y):\n{_indent(on_self(body).replace('SKIP', 'return'))}",
        f"def finish(self):\n{_indent(on_self(ending))}",
    ]
    loop = f"for i, batch in enumerate({data}):\n    job.step(i, *batch)"
    cls = "\n\n".join(map(_indent, methods))
    return {"train.py": f"class Job:\n{cls}\n\n\njob = Job()\n{loop}\njob.finish()\n"}


def _two_files(*parts):
    library, _, script = _step_function(*parts)["train.py"].partition("\n\n\n")
    return {"engine.py": library + "\n", "train.py": script}


def _warm_up(setup, body, ending, data):
    """The first epoch runs before `initialize`."""
    early, found, rest = setup.partition("if on:\n")
    block = re.match(r"(?: .*\n?)*", rest)[0]
    if not found or "backward = " in rest:
        return _script(setup, body, ending, data)
    epoch = _script(f"on = ON and epoch == 1\n{found}{block.rstrip()}", body, "", data)["train.py"]
    objects = rest[len(block) :]
    return {"train.py": f"{early}{objects}\nfor epoch in range(2):\n{_indent(epoch)}{ending}\n"}


def _or_only_test(setup, body, ending, data):
    """A second `initialize`, with no optimizer, serves a run that only evaluates."""
    fit = _script(setup, body, ending, data)["train.py"]
    test = "net = toy.mlp()\nif ON:\n    net = amp.initialize(net, opt_level='O1', verbosity=0)"
    test += "\nvalidate(net)\ntoy.report(net, log=LOG)"
    main = "if '--test' in sys.argv:\n    test()\nelse:\n    fit()\n"
    return {"train.py": f"def fit():\n{_indent(fit)}\n\ndef test():\n{_indent(test)}\n\n\n{main}"}


LAYOUTS = [
    _warm_up,
    _or_only_test,
    _script,
    _function,
    _step_function,
    _builder,
    _class,
    _two_files,
]


def _with_header(name, text, files):
    if name == "train.py" and "engine.py" in files:
        return f"from engine import *\n\n{text}"
    whole = "".join(files.values())
    whole += " spread" * bool(re.search("[Ss]pread", whole))
    helpers = [code for helper, code in HELPERS.items() if _mentions(whole, helper)]
    return "\n".join([HEADER, *helpers, "", text])


def _mentions(code, name):
    return re.search(rf"(?<![.\w]){name}\b", code.replace("self.", ""))


def _indent(*blocks):
    return textwrap.indent("\n".join(filter(None, blocks)), "    ")
