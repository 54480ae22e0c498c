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

The fix changes how a working script trains, so it needs `--select AMP002`. It is made where the
only step comes straight after the backward pass. A plain step in the branch that runs without the
scaler, or in place of the scaler's after `unscale_`, is not reported.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import Replace
from codemods.findings import Finding, Fix, Options
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.training.order import gradients, scalers
from codemods.training.order.events import Event, Kind
from codemods.training.order.timeline import Timeline, text, timelines

CODE = "AMP002"
TRIGGERS = scalers.TRIGGERS
CHANGES_RESULTS = True


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    for timeline in program.nearby.cached(timelines, module):
        for step in timeline.all(Kind.PLAIN_STEP):
            witness = None if timeline.all(Kind.UNKNOWN) else _witness(timeline, step)
            if witness is None or timeline.corrects_for_scale:
                continue
            right = f"{text(witness.scaler)}.step({text(step.optimizer)})"
            if witness.kind is Kind.SCALER_STEP:
                message = f"{right} has made this step already; remove the second one"
            else:
                message = f"{text(step.optimizer)}.step() runs on scaled gradients; use {right}"
            fix = _fix(timeline, witness, step) if options.to == "native" else None
            yield timeline.finding(step, CODE, message, fix)


def _witness(timeline: Timeline, step: Event) -> Event | None:
    """The scaler's own step just before this one, or the backward pass that scaled."""
    kinds = (Kind.SCALED_BACKWARD, Kind.SCALER_STEP, Kind.ZERO)
    earlier = timeline.before(step, *kinds, of=step.optimizer)
    by_scaler = timeline.all(Kind.SCALER_STEP)
    if backward := _of_a_last_window(timeline, step):
        return backward
    if any(timeline.exclude(step, other) for other in by_scaler):
        return None
    if any(timeline.may_be_same(other.optimizer, step.optimizer) for other in by_scaler):
        return _beside_the_scalers(timeline, step)
    if any(timeline.may_be_same(e.optimizer, step.optimizer) for e in timeline.all(Kind.UNSCALE)):
        return None
    # One of several optimizers may have gradients of its own, which never meet the scaler.
    steps = timeline.all(Kind.SCALER_STEP, Kind.PLAIN_STEP)
    backward = timeline.witness(step, earlier, Kind.SCALED_BACKWARD)
    if backward and len({other.optimizer and other.optimizer.key for other in steps}) > 1:
        plain = timeline.all(Kind.PLAIN_BACKWARD)
        has_own_loss = any(not timeline.exclude(other, backward, step) for other in plain)
        if has_own_loss or gradients.are_set_by_hand(timeline.program, timeline.module):
            return None
    return backward


def _of_a_last_window(timeline: Timeline, step: Event) -> Event | None:
    """Where the scaler steps only in some iterations, and this step takes what is left over."""
    ends = (Kind.SCALED_BACKWARD, Kind.SCALER_STEP, Kind.ZERO)
    backward = timeline.witness(step, timeline.before(step, *ends), Kind.SCALED_BACKWARD)
    others = timeline.all(Kind.SCALER_STEP)
    if not (backward and others) or any(
        not timeline.exclude(step, unscale) for unscale in timeline.all(Kind.UNSCALE)
    ):
        return None
    for other in others:
        own = timeline.guards(other)
        tests = [own[fact][0] for fact in own.keys() - timeline.guards(backward).keys()]
        is_same = timeline.may_be_same(other.optimizer, step.optimizer)
        if not (is_same and tests and all(map(timeline.varies, tests))):
            return None
    return backward


def _beside_the_scalers(timeline: Timeline, step: Event) -> Event | None:
    """For an optimizer that the scaler steps too, so that the two may be alternatives."""
    ends = (Kind.SCALER_STEP, Kind.UNSCALE, Kind.ZERO, Kind.PLAIN_BACKWARD)
    earlier = timeline.before(step, *ends, of=step.optimizer)
    first = timeline.witness(step, earlier, Kind.SCALER_STEP)
    if first and timeline.implies(first, step):
        return first
    latest = timeline.before(step, Kind.SCALED_BACKWARD, *ends, of=step.optimizer)
    if any(event.kind is not Kind.SCALED_BACKWARD for event in latest):
        return None
    for unscaled in (event.optimizer for event in timeline.all(Kind.UNSCALE)):
        is_other_name = text(unscaled) != text(step.optimizer)
        if is_other_name and timeline.may_be_same(unscaled, step.optimizer):
            return None
    return next((backward for backward in latest if timeline.implies(backward, step)), None)


def _fix(timeline: Timeline, backward: Event, step: Event) -> Fix | None:
    module, statement = timeline.module, timeline.statement(step)
    if not (statement and backward.scaler and step.optimizer):
        return None
    if timeline.all(Kind.PLAIN_STEP, Kind.SCALER_STEP, Kind.OTHER_STEP) != [step]:
        return None
    if timeline.all(Kind.SCALED_BACKWARD, Kind.PLAIN_BACKWARD) != [backward]:
        return None
    block, scaler = module.block(statement), backward.scaler.node
    index = block.index(statement)
    if index == 0 or not module.contains(block[index - 1], scaler):
        return None
    if block[index - 1] is not timeline.statement(backward):
        return None
    code = f"{ast.unparse(scaler)}.step({ast.unparse(step.optimizer.node)})"
    updates = list(map(timeline.statement, timeline.all(Kind.UPDATE)))
    if not updates and timeline.is_never_updated(backward):
        code += f"\n{ast.unparse(scaler)}.update()"
    elif len(updates) != 1 or updates[0] not in block[index:]:
        return None
    summary = "the step now goes through the scaler, which changes training"
    return Fix(summary, {module.path: [Replace(statement, code)]})
