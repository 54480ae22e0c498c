"""The optimizer steps on scaled gradients, without the scaler.

`scaler.step(optimizer)` divides the gradients by the loss scale and skips the update if they
overflowed. A plain `optimizer.step()` does neither: SGD moves 65536 times too far, and under Adam,
which hides the scale, the first overflow turns the weights to NaN. On the CPU a CUDA scaler is
switched off, so tests pass there.

```python
scaler.scale(loss).backward()
optimizer.step()
```

becomes

```python
scaler.scale(loss).backward()
scaler.step(optimizer)
scaler.update()
```

The fix is made where the only step comes straight after the backward pass. A plain step in the
branch that runs without the scaler, or after `unscale_`, is not reported.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from codemods.edits import Replace
from codemods.findings import Finding, Fix, Options
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.training.timeline import Event, Kind, Timeline, exclude, own_statement, scaler_of

CODE = "AMP002"
TRIGGERS = ("scale", "Scale")


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    from codemods.training.events import timelines

    for timeline in timelines(module):
        for step in timeline.all(Kind.PLAIN_STEP):
            backward = timeline.latest(Kind.SCALED_BACKWARD, step)
            if backward is None or _is_excused(timeline, backward, step):
                continue
            right = f"{backward.scaler}.step({step.optimizer})"
            earlier = timeline.between(backward, step, Kind.SCALER_STEP)
            if any(other.optimizer == step.optimizer for other in earlier):
                message = f"{right} has made this step already; remove the second one"
            else:
                message = f"{step.optimizer}.step() runs on scaled gradients; use {right}"
            fix = _fix(timeline, backward, step) if options.to == "native" else None
            yield module.finding(step.node, CODE, message, fix)


def _is_excused(timeline: Timeline, backward: Event, step: Event) -> bool:
    if timeline.all(Kind.UNKNOWN, Kind.CORRECTION):
        return True
    if any(exclude(step, other) for other in timeline.all(Kind.SCALER_STEP)):
        return True
    unscaled = {other.optimizer for other in timeline.between(backward, step, Kind.UNSCALE)}
    stepped = {other.optimizer for other in timeline.all(Kind.SCALER_STEP)}
    if unscaled & {"", step.optimizer} - stepped:
        return True
    zeroed = timeline.between(backward, step, Kind.ZERO)
    if any(other.optimizer == step.optimizer for other in zeroed):
        return True  # Its gradients come from somewhere else.
    # One of several optimizers may have gradients of its own, which never meet the scaler.
    optimizers = stepped | {other.optimizer for other in timeline.all(Kind.PLAIN_STEP)}
    if step.optimizer in stepped or len(optimizers) == 1:
        return False
    plain = timeline.between(None, step, Kind.PLAIN_BACKWARD)
    has_own_loss = any(not exclude(other, backward, step) for other in plain)
    return has_own_loss or bool(re.search(r"\.grad = (?!None)", timeline.module.source.text))


def _fix(timeline: Timeline, backward: Event, step: Event) -> Fix | None:
    module, scaler = timeline.module, scaler_of(backward)
    statement = own_statement(module, step)
    if timeline.all(Kind.PLAIN_STEP, Kind.SCALER_STEP) != [step] or not (scaler and statement):
        return None
    if timeline.all(Kind.SCALED_BACKWARD, Kind.PLAIN_BACKWARD) != [backward]:
        return None
    block = module.block(statement)
    index = block.index(statement)
    if index == 0 or block[index - 1] is not own_statement(module, backward):
        return None
    assert isinstance(step.node, ast.Call)
    assert isinstance(step.node.func, ast.Attribute)
    name = module.text(scaler)
    code = f"{name}.step({module.text(step.node.func.value)})"
    updates = [own_statement(module, event) for event in timeline.all(Kind.UPDATE)]
    if not updates and f"{name}.update" not in module.source.text:
        code += f"\n{name}.update()"
    elif len(updates) != 1 or updates[0] not in block[index:]:
        return None
    summary = "the step now goes through the scaler, which changes training"
    return Fix(summary, {module.path: [Replace(statement, code)]})
