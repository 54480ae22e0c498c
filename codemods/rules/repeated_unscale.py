"""`scaler.unscale_` runs twice for one optimizer, with no `update()` in between.

It raises `unscale_() has already been called on this optimizer since the last update()`. apex
unscaled after every backward pass, so loops that accumulate gradients often clip there.

```python
scaler.scale(loss).backward()
scaler.unscale_(optimizer)
clip_grad_norm_(model.parameters(), 1.0)
if (i + 1) % every == 0:
    scaler.step(optimizer)
    scaler.update()
```

Move the `unscale_` and the clip under the `if`. A step that is skipped after `unscale_` still needs
its `update()`. There is no fix, since clipping once a step changes training.
"""

from __future__ import annotations

from collections.abc import Iterator

from codemods.findings import Finding, Options
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.training.order.events import Kind
from codemods.training.order.timeline import text, timelines

CODE = "AMP010"
TRIGGERS = ("unscale_",)


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    for timeline in program.nearby.cached(timelines, module):
        for event in timeline.all(Kind.UNSCALE):
            earlier = timeline.repeated(event, Kind.UNSCALE, Kind.SCALER_STEP)
            if earlier is None or not (
                timeline.all(Kind.UPDATE) or timeline.is_never_updated(event)
            ):
                continue
            when = "after the step" if earlier.kind is Kind.SCALER_STEP else "a second time"
            message = (
                f"unscale_ runs {when} before {text(event.scaler)}.update(), which raises; unscale "
                "once, after the last backward pass of a step, and update after every step"
            )
            yield timeline.finding(event, CODE, message, None)
