"""The optimizer steps inside an autocast block.

Autocast keeps its float16 copies of the weights until the outermost block ends. A forward pass
that follows the step in the same block runs on the old weights, so with the block around the
whole loop the model never sees its updates. An optimizer that multiplies matrices also does so in
float16.

```python
with torch.autocast("cuda"):
    loss = criterion(model(x), y)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
```

should be

```python
with torch.autocast("cuda"):
    loss = criterion(model(x), y)
scaler.scale(loss).backward()
scaler.step(optimizer)
```

A block with `cache_enabled=False` is not reported. There is no fix.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.findings import Finding, Options
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.training import flow
from codemods.training.scalers import Scalers, is_optimizer

CODE = "AMP006"
TRIGGERS = ("autocast",)


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    from codemods.training.autocast import region

    scalers = Scalers(module)
    for call in flow.calls_named(module, "step"):
        found = region(module, call)
        if not (found and found.is_on and found.caches and isinstance(call.func, ast.Attribute)):
            continue
        if is_optimizer(module, call.func.value) or call.func.value in scalers:
            repeats = any(module.contains(found.node, loop) for loop in flow.loops(module, call))
            passes = "later passes of this loop run" if repeats else "a forward after it would run"
            message = (
                "the optimizer steps inside the autocast of ",
                module.place(found.node),
                f", so {passes} on cached, old weights; keep only the forward pass and the loss "
                "in it",
            )
            yield module.finding(call, CODE, message)
