"""A new GradScaler is built for every epoch or batch.

A scaler finds the right loss scale by skipping the steps that overflow. A new one starts again at
65536, so every epoch loses its first updates, and one that is built for every batch may never
update at all.

```python
for epoch in range(epochs):
    scaler = torch.amp.GradScaler("cuda")
    train(model, optimizer, scaler)
```

should be

```python
scaler = torch.amp.GradScaler("cuda")
for epoch in range(epochs):
    train(model, optimizer, scaler)
```

A function that builds a scaler and is called once an epoch is reported too. A loop that builds a
new optimizer as well, as over folds, and a scaler whose state is loaded are not. There is no fix.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from itertools import chain

from codemods.findings import Finding, Options
from codemods.program import constants
from codemods.program.calls import Calls
from codemods.program.conditions import Conditions, guards
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.program.scopes import Function
from codemods.program.syntax import (
    Loop,
    argument,
    last_name,
    parts,
)
from codemods.program.values import Flow
from codemods.training.order.scalers import Scalers

CODE = "AMP005"
TRIGGERS = ("GradScaler",)


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    program = program.nearby
    for call in program.cached(Scalers).constructions(module):
        loop = _loop(program, call)
        if loop and _forgets_scale(program, call, loop):
            message = (
                "the loop at ",
                program.module(loop).place(loop),
                " builds a new GradScaler on every pass, which forgets the loss scale; build it "
                "once, beside the optimizer",
            )
            yield module.finding(call, CODE, message)


def _loop(program: Program, node: ast.AST, depth: int = 2) -> Loop | None:
    """The innermost loop in each pass of which a node runs, or a call of its function."""
    conditions = program.cached(Conditions)
    stores = (store for test, _ in guards(program, node) for store in conditions.stores(test))
    is_own = any(
        program.loops(s) or program.statement(s) is program.statement(node) for s in stores
    )
    tests = (part for test, _ in guards(program, node) for part in parts(test))
    if is_own or any(
        last_name(part) in ("hasattr", "getattr") or "epoch" in last_name(part) for part in tests
    ):
        return None  # It may be built only the first time.
    routine = program.routine(node)
    callers = program.cached(Calls).callers(routine) if isinstance(routine, Function) else []
    above = (_loop(program, call, depth - 1) for call in callers if depth)
    return next(filter(None, [*program.loops(node)] or above), None)


def _forgets_scale(program: Program, scaler: ast.Call, loop: Loop) -> bool:
    """Whether it steps an optimizer that outlives the loop, and takes over no earlier scale."""
    start = argument(scaler, "init_scale")
    if start is not None and constants.number(program, start) is None:
        return False
    calls = program.cached(Calls)
    flow = Flow(calls)
    flow.add(scaler)
    methods = list(filter(None, (program.call_of(program.parent(n) or n) for n in flow.holders)))
    if any(last_name(call) == "load_state_dict" for call in methods):
        return False
    optimizers = [call.args[0] for call in methods if last_name(call) == "step" and call.args]
    origins = [getattr(o, "node", o) for node in optimizers for o in calls.origins.of(node)]
    made = [node for node in origins if isinstance(node, ast.Call | ast.arg)]
    if len(made) < len(origins):
        return False
    sites = (
        call for r in calls.above(made) if isinstance(r, Function) for call in calls.callers(r)
    )
    return bool(made) and not any(program.contains(loop, node) for node in chain(made, sites))
