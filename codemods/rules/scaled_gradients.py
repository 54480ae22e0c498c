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

The fix is made for one of torch's own clips that runs once before the only step. It changes how
the model trains: settings that were tuned with the fault may need tuning again.

`unscale_` may run only once a step. To clip after every micro-batch, multiply the threshold by
`scaler.get_scale()`; code that corrects for the scale in this way is not reported.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import Insert
from codemods.findings import Finding, Fix, Options
from codemods.program.module import Module
from codemods.program.names import qualified
from codemods.program.program import Program
from codemods.training.timeline import Event, Kind, Timeline, exclude, is_stable, scaler_of

CODE = "AMP001"
TRIGGERS = ("scale", "Scale")


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    from codemods.training.events import timelines

    for timeline in timelines(module):
        for event in timeline.all(Kind.CLIP, Kind.READ):
            witness = _scaling(timeline, event)
            if witness is None:
                continue
            step = timeline.following(Kind.SCALER_STEP, event)
            verb = "clipped" if event.kind is Kind.CLIP else "read"
            call = f"{witness.scaler}.unscale_({step.optimizer if step else 'optimizer'})"
            message = f"gradients are {verb} while still scaled; call {call} first, once a step"
            fix = _fix(timeline, event) if options.to == "native" else None
            yield module.finding(event.node, CODE, message, fix)


def _scaling(timeline: Timeline, event: Event) -> Event | None:
    """The backward before ``event``, or the step after it, that shows scaled gradients."""
    if timeline.all(Kind.CORRECTION):
        return None
    backward = timeline.latest(Kind.SCALED_BACKWARD, event)
    step = timeline.following(Kind.SCALER_STEP, event)
    if timeline.between(backward, event, Kind.UNSCALE, Kind.UNKNOWN, Kind.SCALER_STEP):
        return None
    if any(exclude(event, other) for other in timeline.between(event, step, Kind.UNSCALE)):
        return None  # The scaler's own branch is the other one.
    if backward or timeline.all(Kind.SCALED_BACKWARD) or step is None:
        return backward
    # The backward is out of sight, and an `unscale_` may be with it.
    return None if any(timeline.module.project.search(r"unscale_\(")) else step


def _fix(timeline: Timeline, clip: Event) -> Fix | None:
    module, steps = timeline.module, timeline.all(Kind.SCALER_STEP)
    backward = timeline.latest(Kind.SCALED_BACKWARD, clip)
    if backward is None or len(steps) != 1 or "unscale_" in module.source.text:
        return None
    [step] = steps
    scaler = scaler_of(step)
    if not (isinstance(clip.node, ast.Call) and _is_torch_clip(module, clip.node)):
        return None
    if not (scaler and isinstance(step.node, ast.Call) and step.node.args):
        return None
    if timeline.between(backward, step, *Kind) != [clip] or timeline.all(Kind.UNKNOWN):
        return None
    first, last = module.statement(clip.node), module.statement(step.node)
    if not _runs_once_before(module, first, last):
        return None
    names = scaler, step.node.args[0]
    if not all(is_stable(module, name, first, last) for name in names):
        return None
    code = f"{module.text(scaler)}.unscale_({module.text(step.node.args[0])})"
    summary = f"added {code}: the clip now sees the true gradients, which changes training"
    return Fix(summary, {module.path: [Insert(first, code)]})


def _is_torch_clip(module: Module, call: ast.Call) -> bool:
    return (qualified(module, call.func) or "").startswith("torch.nn.utils.clip_grad")


def _runs_once_before(module: Module, clip: ast.stmt, step: ast.stmt) -> bool:
    """Whether the step follows each time that the clip runs, with nothing to skip it."""
    if not isinstance(clip, ast.Expr | ast.Assign) or not isinstance(step, ast.Expr):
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
