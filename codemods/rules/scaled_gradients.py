"""Gradients are clipped or measured while they are still scaled.

After `scaler.scale(loss).backward()` the gradients are too large by the loss scale, 65536 at
first. A clip then cuts nearly all of them down to its threshold, and `scaler.step` divides what
is left by the scale again, so the update all but vanishes. A logged norm is too large by the same
factor. Nothing raises.

```python
scaler.scale(loss).backward()
clip_grad_norm_(model.parameters(), 1.0)
scaler.step(optimizer)
```

becomes

```python
scaler.scale(loss).backward()
scaler.unscale_(optimizer)
clip_grad_norm_(model.parameters(), 1.0)
scaler.step(optimizer)
```

The fix changes how a working script trains, so it needs `--select AMP001`: settings that were tuned
with the fault may need tuning again. It is made for one of torch's own clips that runs once before
the only step.

`unscale_` may run only once a step. To clip after every micro-batch, multiply the threshold by
`scaler.get_scale()`; code that corrects for the scale in this way is not reported.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import Insert
from codemods.findings import Finding, Fix, Options
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.training.order import scalers
from codemods.training.order.events import Event, Kind
from codemods.training.order.timeline import Timeline, text, timelines

CODE = "AMP001"
TRIGGERS = scalers.TRIGGERS
CHANGES_RESULTS = True
_UNSCALING = (Kind.UNSCALE, Kind.SCALER_STEP, Kind.UNKNOWN)


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    for timeline in program.nearby.cached(timelines, module):
        for event in timeline.all(Kind.CLIP, Kind.READ):
            witness = _scaling(timeline, event)
            if witness is None or timeline.corrects_for_scale:
                continue
            step = next(iter(timeline.after(event, Kind.SCALER_STEP)), witness)
            verb = "clipped" if event.kind is Kind.CLIP else "read"
            call = f"{text(witness.scaler)}.unscale_({text(step.optimizer, 'optimizer')})"
            message = f"gradients are {verb} while still scaled; call {call} first, once a step"
            fix = _fix(timeline, witness, event) if options.to == "native" else None
            yield timeline.finding(event, CODE, message, fix)


def _scaling(timeline: Timeline, event: Event) -> Event | None:
    """The backward before ``event``, or the step after it, that shows scaled gradients."""
    backwards = (Kind.SCALED_BACKWARD, Kind.PLAIN_BACKWARD)
    earlier = timeline.before(event, *backwards, *_UNSCALING, Kind.ZERO)
    if any(other.kind in _UNSCALING for other in earlier):
        return None
    if any(timeline.exclude(event, other) for other in timeline.all(Kind.UNSCALE)):
        return None  # The scaler's own branch is the other one.
    later = timeline.after(event, Kind.SCALER_STEP, Kind.PLAIN_STEP)
    step = timeline.witness(event, later, Kind.SCALER_STEP)
    if step is None and timeline.all(Kind.SCALER_STEP):
        return None
    if timeline.all(*backwards):
        return timeline.witness(event, earlier, Kind.SCALED_BACKWARD)
    # The backward is out of sight, and an `unscale_` may be with it.
    return None if timeline.program.whole.attributes("unscale_") else step


def _fix(timeline: Timeline, backward: Event, clip: Event) -> Fix | None:
    module, program, call = timeline.module, timeline.program, clip.path[-1]
    match timeline.all(Kind.SCALER_STEP):
        case [Event(scaler=scaler, optimizer=optimizer) as step] if scaler and optimizer:
            last = timeline.statement(step)
        case _:
            return None
    is_torch = program.qualified(getattr(call, "func", call)).startswith("torch.nn.utils.clip_grad")
    if not (is_torch and last and clip.path[:-1] == step.path[:-1]) or backward is step:
        return None
    is_alone = timeline.all(Kind.CLIP, Kind.UNKNOWN) == [clip] and not module.named("unscale_")
    if not is_alone or timeline.before(step, *Kind).count(clip) != 1:
        return None
    if not set(timeline.before(clip, *Kind)) <= set(timeline.all(Kind.SCALED_BACKWARD)):
        return None
    first = module.statement(call)
    names = scaler.node, optimizer.node
    if not _runs_once_before(module, first, last):
        return None
    if not all(timeline.is_stable(name, first, last) for name in names):
        return None
    code = f"{ast.unparse(scaler.node)}.unscale_({ast.unparse(optimizer.node)})"
    summary = f"added {code}: the clip now sees the true gradients, which changes training"
    return Fix(summary, {module.path: [Insert(first, code)]})


def _runs_once_before(module: Module, clip: ast.stmt, step: ast.stmt) -> bool:
    """Whether the step follows each time that the clip runs, with nothing to skip it."""
    if not isinstance(clip, ast.Expr | ast.Assign):
        return False
    block = module.block(step)
    outer: ast.stmt = clip
    while outer not in block:
        parent = module.parent(outer)
        if not isinstance(parent, ast.If):
            return False
        outer = parent
    between = block[block.index(outer) : block.index(step)]
    exits = ast.Continue | ast.Break | ast.Return | ast.Yield
    return not any(isinstance(node, exits) for s in between for node in ast.walk(s))
