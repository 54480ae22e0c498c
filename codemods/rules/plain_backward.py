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

A custom `autograd.Function` whose `backward` never uses the gradient that it is given drops the
scale in the same way. It is reported in a program that scales its loss. Multiply its result by that
gradient.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import Code, Replace
from codemods.findings import Finding, Fix, Options
from codemods.migration.imports.uses import member_of_amp
from codemods.program.calls import Calls
from codemods.program.module import Module
from codemods.program.program import Program, methods
from codemods.program.scopes import Function
from codemods.program.syntax import flatten, is_constant, items, last_name, receiver
from codemods.torch_api import names
from codemods.training.order import scalers
from codemods.training.order.events import Event, Kind
from codemods.training.order.gradients import corrects_for_scale
from codemods.training.order.timeline import Timeline, text, timelines

CODE = "AMP003"
TRIGGERS = (*scalers.TRIGGERS, "autograd")
CHANGES_RESULTS = True
_SHAPE_ONLY = names("device dim dtype is_cuda ndim new_ones numel ones_like shape size")


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    for method in _ignoring_their_gradient(module, program.nearby):
        message = (
            "this backward ignores the gradient that it is given, and with it the loss scale that "
            "the step divides by; multiply its result by that gradient"
        )
        yield module.finding(method, CODE, message)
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


def _ignoring_their_gradient(module: Module, program: Program) -> Iterator[Function]:
    for method in methods(module.nodes(ast.ClassDef), "backward"):
        cls, given = module.parent(method), [*method.args.args[1:], method.args.vararg]
        assert isinstance(cls, ast.ClassDef)
        bases = program.library_bases(cls)
        if not any(b.startswith("torch.autograd.") and b.endswith("Function") for b in bases):
            continue
        reads = (read for parameter in given if parameter for read in program.references(parameter))
        if not all(last_name(module.parent(read)) in _SHAPE_ONLY for read in reads):
            continue
        results = (s.value for s in flatten(method.body) if isinstance(s, ast.Return))
        gives = any(_may_be_nonzero(program, item) for r in results for item in items(r))
        is_used = any(last_name(program.parent(n)) == "apply" for n in program.references(cls))
        if gives and is_used and _leaves_scale_in(program, module):
            yield method


def _may_be_nonzero(program: Program, node: ast.expr) -> bool:
    """False for ``None``, for ``(None,) * count`` and for zeros."""
    sources = program.cached(Calls).sources(node)
    return not any(
        "zero" in last_name(part) or is_constant(part, None)
        for source in sources
        for part in ast.walk(source)
    )


def _leaves_scale_in(program: Program, module: Module) -> bool:
    """Whether the program scales its loss, and never takes the scale into its own hands."""
    whole, known = program.whole, program.cached(scalers.Scalers)
    homes = [home for home in whole.mentioning("GradScaler") if known.constructions(home)]
    by_apex = (node for node in whole.named("scale_loss") if member_of_amp(whole.qualified(node)))
    homes += map(whole.module, by_apex)
    return bool(homes) and not any(corrects_for_scale(program, home) for home in {module, *homes})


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
