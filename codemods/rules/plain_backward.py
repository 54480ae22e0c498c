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

The fix is made where the function has one scaler and reads no gradient itself. A plain backward
pass in the branch that runs without the scaler, for another optimizer, or whose gradients are
zeroed before the step is not reported.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from codemods.edits import Code, Replace
from codemods.findings import Finding, Fix, Options
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.training.flow import last_name, mentions, surroundings, targets
from codemods.training.timeline import Event, Kind, Timeline, exclude, is_stable, scaler_of

CODE = "AMP003"
TRIGGERS = ("scale", "Scale")


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    from codemods.training.events import timelines

    for timeline in timelines(module):
        for backward in timeline.all(Kind.PLAIN_BACKWARD):
            step = timeline.following(Kind.SCALER_STEP, backward)
            if step is None or _is_excused(timeline, backward, step):
                continue
            message = (
                f"this loss is not scaled, yet {step.scaler}.step divides its gradients by the "
                f"scale; use {step.scaler}.scale(...).backward()"
            )
            fix = _fix(timeline, backward, step) if options.to == "native" else None
            yield module.finding(backward.node, CODE, message, fix)


def _is_excused(timeline: Timeline, backward: Event, step: Event) -> bool:
    if timeline.all(Kind.CORRECTION) or _hands_on_scaled_loss(timeline):
        return True
    if timeline.between(backward, step, Kind.ZERO) or timeline.latest(Kind.UNKNOWN, backward):
        return True
    unscale = timeline.latest(Kind.UNSCALE, backward)
    if unscale and not timeline.between(unscale, backward, Kind.SCALER_STEP):
        return True  # Added to gradients that are unscaled already.
    if any(
        not exclude(backward, s, step) for s in timeline.between(backward, None, Kind.PLAIN_STEP)
    ):
        return True
    # The two arms of a test are the two modes, unless one only postpones DDP's all-reduce.
    blocks = (n for n in surroundings(timeline.module, backward.node) if isinstance(n, ast.With))
    postpones = any("no_sync" in ast.dump(item) for block in blocks for item in block.items)
    return not postpones and any(exclude(backward, b) for b in timeline.all(Kind.SCALED_BACKWARD))


def _hands_on_scaled_loss(timeline: Timeline) -> bool:
    """Whether a scaled loss goes somewhere from where it may come back under any name."""
    module = timeline.module
    for node in mentions(module, ("scale",)):
        call = module.call_of(node)
        if call and isinstance(node, ast.Attribute) and node.value in timeline.scalers:
            names = {last_name(target) for target in targets(module, call)}
            uses = [*mentions(module, names)] if names else [call]
            if not any(last_name(module.parent(use) or use) == "backward" for use in uses):
                return True
    return False


def _fix(timeline: Timeline, backward: Event, step: Event) -> Fix | None:
    module, scaler, call = timeline.module, scaler_of(step), backward.node
    function = module.function(call)
    if scaler is None or not backward.is_literal or function is not module.function(step.node):
        return None
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)) or call.args:
        return None
    if len({event.scaler for event in timeline.events if event.scaler}) > 1:
        return None
    # Only next to another use is the scaler known to exist.
    statement = module.statement(call)
    later = [s for s in module.block(statement) if s.lineno > statement.lineno]
    others = timeline.all(Kind.SCALED_BACKWARD)
    beside = any(module.statement(b.node) in module.block(statement) for b in others)
    if module.statement(step.node) not in later and not beside:
        return None
    if timeline.all(Kind.READ) or re.search(r"\.grad\b", module.source.text):
        return None
    if not _is_left_alone(timeline, backward, step) or not is_stable(module, scaler, call, scaler):
        return None
    loss = call.func.value
    edit = Replace(loss, Code(f"{module.text(scaler)}.scale({{0}})", (loss,)))
    return Fix("scaled this loss too, which restores its weight", {module.path: [edit]})


def _is_left_alone(timeline: Timeline, backward: Event, step: Event) -> bool:
    """Whether nothing clips before the gradients are unscaled."""
    unscale = timeline.between(backward, step, Kind.UNSCALE)
    return not timeline.between(backward, unscale[0] if unscale else step, Kind.CLIP, Kind.UNKNOWN)
