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
import re
from collections.abc import Iterator

from codemods.findings import Finding, Options
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.training import flow
from codemods.training.conditions import tests
from codemods.training.flow import Loop, last_name
from codemods.training.scalers import Scalers, is_optimizer

CODE = "AMP005"
TRIGGERS = ("GradScaler",)


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    for call in Scalers(module).constructions:
        names = {last_name(target) for target in flow.targets(module, call)}
        if not names or _keeps_its_scale(module, call, names):
            continue
        if found := _repeating_loop(module, call):
            other, loop = found
            message = (
                "the loop at ",
                other.place(loop),
                " builds a new GradScaler on every pass, which forgets the loss scale; build it "
                "once, beside the optimizer",
            )
            yield module.finding(call, CODE, message)


def _keeps_its_scale(module: Module, call: ast.Call, names: set[str]) -> bool:
    """Whether it is built only the first time, or takes over the scale of the one before."""
    start = flow.keyword(call, "init_scale")
    if start is not None and not isinstance(start, ast.Constant | ast.BinOp):
        return True
    for test, _ in tests(module, call):
        if re.search("|".join(["epoch", "step", "hasattr", *names]), module.text(test)):
            return True
    scope = module.function(call) or module.tree
    return any(
        isinstance(node, ast.Attribute) and last_name(node.value) in names
        for node in flow.mentions(module, ("load_state_dict",))
        if module.contains(scope, node)
    )


def _repeating_loop(module: Module, call: ast.Call) -> tuple[Module, Loop] | None:
    if loop := _training_loop(module, call):
        return module, loop
    function = module.function(call)
    if function is None or function.name == "__init__" or _builds_optimizer(module, function):
        return None
    for other, caller in flow.callers(module, function):
        is_same = other is not module or flow.callee(module, caller, other_files=False)
        if is_same and (loop := _training_loop(other, caller)):
            return other, loop
    return None


def _training_loop(module: Module, node: ast.AST) -> Loop | None:
    """A loop over epochs or batches around ``node``, through which the optimizer lives."""
    for loop in flow.loops(module, node):
        if _builds_optimizer(module, loop):
            return None
        header = [loop.test] if isinstance(loop, ast.While) else [loop.target, loop.iter]
        if re.search("epoch|loader|batch(?!_size)", " ".join(map(module.text, header)), re.I):
            return loop
    return None


def _builds_optimizer(module: Module, scope: ast.AST) -> bool:
    return any(
        isinstance(node, ast.Name | ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and _is_fresh(module, node)
        and is_optimizer(module, node)
        for node in ast.walk(scope)
    )


def _is_fresh(module: Module, target: ast.expr) -> bool:
    """``optimizer = self.optimizer`` only gives the old one another name."""
    return not isinstance(flow.assigned(module, target), ast.Name | ast.Attribute)
