"""A GradScaler steps an optimizer whose weights are float16.

The first step raises `Attempting to unscale FP16 gradients`. apex's O2 halved the model and kept
float32 copies for the optimizer. torch.amp has no such copies: the weights stay float32, and
autocast makes the float16 ones.

```python
model = Net().half()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler("cuda")
```

Drop the `.half()`, or the `dtype=torch.float16` that the model or one of its layers is built with.
Nothing is reported where weights are frozen or cast back. There is no fix, since inputs may be
halved to match.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from codemods.findings import Finding, Options
from codemods.program.calls import Calls
from codemods.program.module import Module
from codemods.program.origins import Instance
from codemods.program.program import Program, closure
from codemods.program.scopes import Function
from codemods.program.syntax import (
    argument,
    arguments,
    is_store,
    last_name,
    parts,
    position,
    receiver,
)
from codemods.torch_api import precision
from codemods.training.order import scalers
from codemods.training.order.events import Event, Kind
from codemods.training.order.timeline import Timeline, timelines
from codemods.training.precision.autocast import Autocast

CODE = "AMP011"
TRIGGERS = scalers.TRIGGERS
_WITH_WEIGHTS = re.compile(
    r"torch\.nn\.(?:Bilinear|Conv\w+|Embedding\w*|GRU\w*|Linear|LSTM\w*|MultiheadAttention|PReLU"
    r"|RNN\w*|Transformer\w*|(?:Batch|Group|Layer|RMS)Norm\w*)"
)


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    for timeline in program.nearby.cached(timelines, module):
        for step in timeline.all(Kind.SCALER_STEP):
            casts = (_cast(timeline, step, model) for model in _models(timeline, step))
            if cast := next(filter(None, casts), None):
                message = (
                    "the weights are made float16 on ",
                    program.module(cast).place(cast),
                    ", and GradScaler refuses float16 gradients; keep them float32 under autocast",
                )
                yield timeline.finding(step, CODE, message, None)


def _models(timeline: Timeline, step: Event) -> Iterator[ast.expr]:
    """The ``model`` of the ``model.parameters()`` that torch's optimizer was built on."""
    calls = timeline.calls
    for made in calls.sources(step.optimizer.node) if step.optimizer else ():
        if isinstance(made, ast.Call) and calls.library(made).startswith("torch.optim."):
            given = calls.sources(argument(made, "params", 0) or made)
            groups = (g for s in given if isinstance(s, ast.List) for g in s.elts)
            values = (value for g in groups if isinstance(g, ast.Dict) for value in g.values)
            for source in (*given, *values):
                if isinstance(source, ast.Call) and last_name(source) == "parameters":
                    yield from filter(None, [receiver(source)])


def _cast(timeline: Timeline, step: Event, model: ast.expr) -> ast.Call | None:
    """The call that leaves a model in float16 for the whole of training."""
    program, origins = timeline.program, timeline.calls.origins.of(model)
    made = (
        origins[0].node
        if len(origins) == 1 and isinstance(origins[0], Instance)
        else origins[0]
        if len(origins) == 1
        else None
    )
    if not isinstance(made, ast.Call):
        return None
    holders = program.cached(Autocast).holders(made)
    methods = [made, *filter(None, (program.call_of(program.parent(h) or h) for h in holders))]
    casts = [call for call in methods if last_name(call) == "half" or _names_half(program, call)]
    is_whole = len(casts) == 1 and _precedes(timeline, made, casts[0], step)
    cast = casts[0] if is_whole else None if casts else _half_layer(timeline.calls, made)
    if model not in holders or cast is None:
        return None
    # Some weights may be cast back, or be frozen so that only new ones are trained.
    for module in set(map(program.module, [*holders, cast])):
        if any(map(module.named, ("requires_grad", "requires_grad_"))):
            return None
        if any(map(is_store, module.named("data"))) or any(
            isinstance(module.parent(module.call_of(node) or node), ast.Expr)
            for node in module.named("float")
        ):
            return None
    return None if "float" in map(last_name, methods) else cast


def _half_layer(calls: Calls, model: ast.Call) -> ast.Call | None:
    """A layer or a parameter that the making of a model always leaves in float16."""
    program = calls.program

    def nested(call: ast.Call) -> Iterator[ast.Call]:
        """The calls that make the members of a module."""
        given = parts(call) if calls.library(call).startswith("torch.nn.") else []
        bodies = (f.body for f in calls.targets(call) if f.name == "__init__")
        for statement in (s for body in bodies for s in body if isinstance(s, ast.Assign)):
            if program.instance_of(getattr(statement.targets[0], "value", None)):
                given.append(statement.value)
        is_chosen = any(isinstance(node, ast.IfExp) for node in given)
        return (node for node in given if isinstance(node, ast.Call) and not is_chosen)

    def is_half(node: ast.expr) -> bool:
        if not isinstance(node, ast.Call):
            return False
        return last_name(node) == "half" or _names_half(program, node)

    for call in closure([model], nested):
        layer = receiver(call) if last_name(call) in ("half", "to") else call
        name = program.qualified(layer.func) if isinstance(layer, ast.Call) else ""
        data, *flags = arguments(call) or [call]
        if name == "torch.nn.Parameter" and is_half(data) and not flags:
            return call
        if _WITH_WEIGHTS.fullmatch(name) and is_half(call):
            return call
    return None


def _names_half(program: Program, call: ast.Call) -> bool:
    given = call.args if last_name(call) == "to" else []
    values = [*given, *(k.value for k in call.keywords if k.arg in ("dtype", "torch_dtype"))]
    is_ours = bool(program.cached(Calls).targets(call))
    return not is_ours and any(program.qualified(v) in precision.HALF_DTYPES for v in values)


def _precedes(timeline: Timeline, made: ast.Call, cast: ast.Call, step: Event) -> bool:
    program, calls = timeline.program, timeline.calls
    routine, home = program.routine(cast), program.routine(made)
    if isinstance(home, Function) and len(calls.callers(home)) > 1 and home is not routine:
        return False  # A factory, which may also make a copy for evaluation.
    if not timeline.implies(step, Event(Kind.UNKNOWN, (cast,))) or program.loops(cast):
        return False
    stepping = calls.above([step.path[-1]])
    training = [
        node
        for node in calls.body(routine)
        if node is step.path[-1]
        or (isinstance(node, ast.Call) and any(f in stepping for f in calls.targets(node)))
    ]
    return all(position(cast) < position(node) for node in training) and (
        bool(training) or routine is home
    )
