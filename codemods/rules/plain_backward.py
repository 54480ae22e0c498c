"""A loss skips the scaler, and its gradients are unscaled all the same.

`scaler.step` divides every gradient by the loss scale. A loss that was not multiplied by it first
keeps 1/65536 of its weight. apex allowed such a second, plain `backward()`; torch.amp does not,
and says nothing.

```python
scaler.scale(loss).backward()
penalty.backward()
scaler.step(optimizer)
```

becomes

```python
scaler.scale(loss).backward()
scaler.scale(penalty).backward()
scaler.step(optimizer)
```

The fix changes how a working script trains, so it needs `--select AMP003`. It is made where the
function has one scaler and reads no gradient itself. A plain backward pass in the branch that runs
without the scaler, for another optimizer, or whose gradients are zeroed before the step is not
reported.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import Code, Replace
from codemods.findings import Finding, Fix, Options
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.program.syntax import (
    last_name,
    receiver,
)
from codemods.training.order import scalers
from codemods.training.order.events import Event, Kind
from codemods.training.order.timeline import Timeline, text, timelines

CODE = "AMP003"
TRIGGERS = scalers.TRIGGERS
CHANGES_RESULTS = True


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    for timeline in program.nearby.cached(timelines, module):
        for backward in timeline.all(Kind.PLAIN_BACKWARD):
            later = timeline.after(backward, Kind.SCALER_STEP, Kind.ZERO, Kind.UNKNOWN)
            step = timeline.witness(backward, later, Kind.SCALER_STEP)
            if step is None or any(other.kind is not Kind.SCALER_STEP for other in later):
                continue
            if _is_excused(timeline, backward, step) or _hands_on_scaled_loss(timeline):
                continue
            message = (
                f"this loss is not scaled, yet {text(step.scaler)}.step divides its gradients by "
                f"the scale; use {text(step.scaler)}.scale(...).backward()"
            )
            fix = _fix(timeline, backward, step) if options.to == "native" else None
            yield timeline.finding(backward, CODE, message, fix)


def _is_excused(timeline: Timeline, backward: Event, step: Event) -> bool:
    earlier = timeline.before(backward, Kind.UNSCALE, Kind.UNKNOWN, Kind.SCALER_STEP)
    if timeline.corrects_for_scale or any(e.kind is not Kind.SCALER_STEP for e in earlier):
        return True  # It may add to gradients that are unscaled already.
    plain = timeline.all(Kind.PLAIN_STEP, Kind.OTHER_STEP)
    if any(not timeline.exclude(backward, other, step) for other in plain):
        return True
    # The two arms of a test are the two modes, unless one only postpones DDP's all-reduce.
    around = timeline.program.ancestors(backward.path[-1])
    managers = (i.context_expr for block in around for i in getattr(block, "items", []))
    scaled = timeline.all(Kind.SCALED_BACKWARD)
    return "no_sync" not in map(last_name, managers) and any(
        timeline.exclude(backward, other) for other in scaled
    )


def _hands_on_scaled_loss(timeline: Timeline) -> bool:
    """Whether a scaled loss goes somewhere from where it may come back under any name."""
    program, spellings = timeline.program, timeline.scalers.spellings(timeline.module)
    seen = {event.scaler.node for event in timeline.all(Kind.SCALED_BACKWARD) if event.scaler}
    modules = {program.module(node) for event in timeline.events for node in event.path}
    calls = filter(None, (m.call_of(node) for m in modules for node in m.named("scale")))
    return any(
        last_name(receiver(call)) in spellings
        and receiver(call) not in seen
        and last_name(program.parent(call)) != "backward"
        for call in calls
    )


def _fix(timeline: Timeline, backward: Event, step: Event) -> Fix | None:
    module, call = timeline.module, backward.path[-1]
    statement, last = timeline.statement(backward), timeline.statement(step)
    loss = receiver(call) if isinstance(call, ast.Call) and not call.args else None
    if not (loss and statement and last and step.scaler) or backward.path[:-1] != step.path[:-1]:
        return None
    if len({event.scaler.key for event in timeline.events if event.scaler}) > 1:
        return None
    # Only next to another use is the scaler known to exist.
    uses = map(timeline.statement, (step, *timeline.all(Kind.SCALED_BACKWARD)))
    if not any(use in module.block(statement) for use in uses):
        return None
    if module.named("grad") or timeline.all(Kind.READ, Kind.UNKNOWN):
        return None
    later = timeline.after(backward, Kind.CLIP, Kind.UNSCALE, Kind.SCALER_STEP)
    scaler = step.scaler.node
    if any(e.kind is Kind.CLIP for e in later) or not timeline.is_stable(scaler, statement, last):
        return None
    edit = Replace(loss, Code(f"{ast.unparse(scaler)}.scale({{0}})", (loss,)))
    return Fix("scaled this loss too, which restores its weight", {module.path: [edit]})
