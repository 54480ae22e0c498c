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
stands outside the loop over batches is reported too.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import Insert
from codemods.findings import Finding, Fix, Options
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.training.flow import last_name, loops, mentions, values
from codemods.training.timeline import Event, Kind, Timeline, own_statement, scaler_of

CODE = "AMP004"
TRIGGERS = ("scale", "Scale")


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    from codemods.training.events import timelines

    for timeline in timelines(module):
        steps = {step.scaler: step for step in timeline.all(Kind.SCALER_STEP)}
        if timeline.all(Kind.UNKNOWN):
            continue
        for name, step in steps.items():
            # An update of a scaler that never steps is this scaler's, under another name.
            updates = [u for u in timeline.all(Kind.UPDATE) if steps.get(u.scaler, step) is step]
            if updates and _is_outside_loop(timeline, step, updates):
                message = f"{name}.update() is outside the loop; call it after every step"
                yield module.finding(step.node, CODE, message)
            elif not updates and not _may_be_updated_elsewhere(timeline, step):
                message = f"{name}.update() never follows this step, so the next one raises"
                fix = _fix(timeline, step) if options.to == "native" else None
                yield module.finding(step.node, CODE, message, fix)


def _is_outside_loop(timeline: Timeline, step: Event, updates: list[Event]) -> bool:
    """The loop that counts holds the backward too: an inner one may run over optimizers."""
    module = timeline.module

    def around(event: Event) -> list[ast.AST]:
        return [loop for node in reversed(event.path) for loop in loops(module, node)]

    backwards = {loop for event in timeline.all(Kind.SCALED_BACKWARD) for loop in around(event)}
    loop = next((loop for loop in around(step) if loop in backwards), None)
    if loop is None or any(loop in around(update) for update in updates):
        return False
    bound = ast.walk(getattr(loop, "target", ast.Pass()))
    varying = {node.id for node in bound if isinstance(node, ast.Name)}
    spelled = ast.walk(ast.parse(f"({step.optimizer or None})"))
    return not any(isinstance(node, ast.Name) and node.id in varying for node in spelled)


def _is_local(timeline: Timeline, step: Event) -> bool:
    """Whether the step's own function, or the top level, builds the scaler."""
    module, scaler = timeline.module, scaler_of(step)
    if not isinstance(scaler, ast.Name):
        return False
    built = [value for value in values(module, scaler) if value in timeline.scalers.constructions]
    return any(module.function(value) is module.function(scaler) for value in built)


def _may_be_updated_elsewhere(timeline: Timeline, step: Event) -> bool:
    module, seen = timeline.module, {event.node for event in timeline.all(Kind.UPDATE)}
    for node in mentions(module, ("update",)):
        if isinstance(node, ast.Attribute) and module.parent(node) not in seen:
            name = last_name(node.value)
            if "caler" in name or name == step.scaler.rpartition(".")[2]:
                return True
    if _is_local(timeline, step):
        return False
    return any(path != module.path for path in module.project.search(r"caler\w*\.update\("))


def _fix(timeline: Timeline, step: Event) -> Fix | None:
    module = timeline.module
    statement, scaler = own_statement(module, step), scaler_of(step)
    if timeline.all(Kind.SCALER_STEP) != [step] or not (statement and scaler):
        return None
    if not _is_local(timeline, step):
        return None
    around = loops(module, statement)[:1]
    backwards = timeline.all(Kind.SCALED_BACKWARD)
    if not any(module.contains(loop, b.node) for loop in around for b in backwards):
        return None
    code = f"{module.text(scaler)}.update()"
    return Fix(f"added {code}", {module.path: [Insert(statement, code, after=True)]})
