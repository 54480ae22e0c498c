"""`scaler.step` is not followed by `scaler.update()`.

The second step then raises `step() has already been called since the last update()`. A CUDA
scaler is switched off on the CPU, so this shows only on a GPU.

```python
scaler.step(optimizer)
```

becomes

```python
scaler.step(optimizer)
scaler.update()
```

The fix is made where the function that builds the scaler makes its only step. An `update()` that
stands outside the loop, or runs only after some steps, is reported too.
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

CODE = "AMP004"
TRIGGERS = scalers.TRIGGERS


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    for timeline in program.nearby.cached(timelines, module):
        steps = timeline.all(Kind.SCALER_STEP)
        last = {text(step.scaler): step for step in steps}
        for step in steps:
            name = text(step.scaler)
            if timeline.is_never_updated(step):
                if step is last[name]:
                    message = f"{name}.update() never follows this step, so the next one raises"
                    fix = _fix(timeline, step) if options.to == "native" else None
                    yield timeline.finding(step, CODE, message, fix)
            elif timeline.all(Kind.UPDATE) and timeline.repeated(step, Kind.SCALER_STEP):
                message = f"this step runs again before {name}.update(); update after every step"
                yield timeline.finding(step, CODE, message, None)


def _fix(timeline: Timeline, step: Event) -> Fix | None:
    module, statement = timeline.module, timeline.statement(step)
    if timeline.all(Kind.SCALER_STEP) != [step] or not (statement and step.scaler):
        return None
    scaler, program = step.scaler.node, timeline.program
    built = timeline.scalers.constructions(module)
    sources = timeline.calls.sources(scaler) if isinstance(scaler, ast.Name) else []
    if not any(s in built and program.routine(s) is program.routine(scaler) for s in sources):
        return None
    backwards = timeline.all(Kind.SCALED_BACKWARD)
    if not any(
        loop in timeline.loops(b) for loop in program.loops(statement)[:1] for b in backwards
    ):
        return None
    code = f"{ast.unparse(scaler)}.update()"
    return Fix(f"added {code}", {module.path: [Insert(statement, code, after=True)]})
