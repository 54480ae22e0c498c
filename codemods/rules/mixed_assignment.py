"""An assignment through a mask mixes float32 with the float16 that autocast gives.

Autocast does not cast for indexing, so this raises `Index put requires the source and destination
dtypes match`, with bfloat16 too.

```python
hidden = self.embed(x)
hidden[empty] = torch.rand(count, width)
```

should be

```python
hidden[empty] = torch.rand(count, width).to(hidden.dtype)
```

The rule also covers a float16 value in a float32 buffer, and programs on apex or `amp_shim`. There
is no fix: whether to narrow the value or to widen the tensor is your choice.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.findings import Finding, Options
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.program.syntax import (
    is_store,
    items,
)
from codemods.training.dtypes import Dtypes, Kind

CODE = "AMP012"
TRIGGERS = ("torch",)


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    program = program.nearby
    dtypes = program.cached(Dtypes)
    for target in filter(is_store, module.nodes(ast.Subscript)):
        value = program.assigned(target)
        if value is None or isinstance(target.slice, ast.Constant | ast.Slice):
            continue
        # Other indices copy, and cast as they do.
        if Kind.INDEX not in map(dtypes.kind, items(target.slice)):
            continue
        sides = {dtypes.kind(side): side for side in (target.value, value)}
        if sides.keys() != {Kind.LOWERED, Kind.FLOAT} or dtypes.is_tested(target):
            continue
        if dtypes.regions(sides[Kind.LOWERED]) and dtypes.is_float(sides[Kind.FLOAT]):
            message = (
                "under mixed precision one side is float32 and the other is not, which a mask or "
                f"an index tensor refuses; add .to({ast.unparse(target.value)}.dtype) to the value"
            )
            yield module.finding(target, CODE, message)
