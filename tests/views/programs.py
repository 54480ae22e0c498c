"""Random small programs that cut a 6 by 6 tensor and write to the pieces."""

import random
import textwrap

HELPERS = """\
def bump(t):
    t += 1.0
    return t


def front(t):
    return t[:2]


def halves(t):
    return t.chunk(2)


"""
BASES = ["x", "x * 2", "x - 1", "x.clone()", "x.sigmoid()", "x.sin()", "x.t()", "(x + 1).t()"]
#: Each binds `a` and `b`, of 3 by 6, from `y`.
CUTS = [
    "a, b = y.chunk(2)",
    "a, b = torch.split(y, 3)",
    "a, b = y.split([3, 3], dim=0)",
    "a, b = y.reshape(2, 3, 6).unbind(0)",
    "a, b = y.contiguous().view(2, 3, 6)",
    "parts = y.chunk(2)\na = parts[0]\nb = parts[1]",
    "a, b = [t.t() for t in y.chunk(2, dim=1)]",
    "a, b = y.tensor_split(2)",
    "a, b = halves(y)",
]
ALIASES = [
    "c = {v}",
    "c = {v}.contiguous()",
    "c = {v}.float()",
    "c = {v}.reshape(6, 3).view(3, 6)",
    "c = {v}.clone()",
    "c = {v}[:]",
    "c = y[:3]",
    "{v} = {v}.contiguous()",
    "{v} = {v} * 1.5",
    "{v} = {v}.t().t()",
    "kept.append({v})",
    "kept.append(front({v}))",
    "kept.append({v}.detach())",
]
WRITES = [
    "{v} *= 2",
    "{v} += {o}",
    "{v} -= {o} - 0.5",
    "{v} *= {o}",
    "{v} /= 4",
    "{v}.mul_({o})",
    "{v}.add_(1).div_(2)",
    "{v}.clamp_(-1, 1)",
    "{v}.sigmoid_()",
    "{v}.zero_()",
    "{v}.masked_fill_({w} > 0, 0.5)",
    "{v}[0] = 0.5",
    "{v}[:, 1] += 2",
    "{v}[1] = {v}[0].sin()",
    "{v}[0].neg_()",
    "F.relu({v}, inplace=True)",
    "total = total + {v}.tanh_().sum()",
    "total = total + {v}.fill_(2.0).sum()",
    "total = total + bump({v}).sum()",
    "for i in range(2):\n    {v}[i] *= 3",
    "with torch.no_grad():\n    {v}.mul_(0.5)",
    "y += 1",
    "y[0] = 0.0",
    "for row in {v}:\n    row.add_(1)",
]
OPERANDS = ["{w}.detach().clone()", "{w}.sin()", "x[:3] * 0.5", "torch.ones(6).double()"]
READS = ["{v}.sum()", "{v}.square().sum()", "y.sum()", "({v} * {w}).sum()", "{v}.size(0)"]


def program(seed):
    """The source of `f(x)`, with the helpers that it may call."""
    rng = random.Random(seed)
    cut = f"y = {rng.choice(BASES)}\n{rng.choice(CUTS)}\nc = x[:3] * 0"
    lines = [cut, *(_statement(rng) for _ in range(rng.randint(1, 5)))]
    body = "\n".join(lines)
    if rng.random() < 0.15:
        body = f"y = x\na = b = c = x[:3] * 0\nfor _ in range(2):\n{_indented(body)}"
    results = rng.sample(["a", "b", "c", "a", "b", "y"], rng.randint(0, 3))
    result = ", ".join(["total", "torch.stack([t.sum() for t in kept])", *results])
    body = f"total = x.sum() * 0\nkept = [x[0] * 0]\n{body}\nreturn {result}"
    return f"{HELPERS}def f(x: torch.Tensor):\n{_indented(body)}\n"


def _statement(rng):
    kind = rng.choices([WRITES, ALIASES, READS], [5, 2, 2])[0]
    template = rng.choice(kind)
    if kind is READS:
        template = f"total = total + {template}"
    names = {"v": rng.choice("aabbc"), "w": rng.choice("abc")}
    code = template.format(o=rng.choice(OPERANDS).format(**names), **names)
    if rng.random() < 0.15:
        code = f"if x.size(0) > {rng.choice([1, 9])}:\n{_indented(code)}"
    return code


def _indented(code):
    return textwrap.indent(code, "    ")
