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

from collections.abc import Iterator

from codemods.findings import Finding, Options
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.program.syntax import (
    receiver,
)
from codemods.training.order.scalers import Scalers
from codemods.training.precision.autocast import Autocast

CODE = "AMP006"
TRIGGERS = ("autocast",)


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    program = program.nearby
    known = program.cached(Scalers)
    for call in filter(None, map(module.call_of, module.named("step"))):
        region, owner = program.cached(Autocast).region(call), receiver(call)
        if not (region and region.is_on and region.caches and owner):
            continue
        if known.is_optimizer(owner) or known.is_scaler(owner):
            repeats = any(module.contains(region.node, loop) for loop in program.loops(call))
            passes = "later passes of this loop run" if repeats else "a forward after it would run"
            message = (
                "the optimizer steps inside the autocast of ",
                module.place(region.node),
                f", so {passes} on cached, old weights; keep only the forward pass and the loss "
                "in it",
            )
            yield module.finding(call, CODE, message)
