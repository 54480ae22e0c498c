"""A parameter is split once, and a piece is used after the optimizer has updated the parameter.

The first step works. The second stops with `RuntimeError: Output 0 of Split is a view and its base
or another view of its base has been modified inplace.`

```python
def __init__(self, width):
    ...
    self.query, self.key = self.weight.chunk(2)


def forward(self, x):
    return F.linear(x, self.query), F.linear(x, self.key)
```

There is no automatic fix. Take the pieces where they are used, here in `forward`. That costs
nothing, and they then also follow the parameter to another device.

Nothing is reported in a file that turns `requires_grad` off, since the parameter may be frozen.
"""

from __future__ import annotations

from codemods.findings import Finding, Options
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.views import candidates, findings

CODE = "VIEW006"
TRIGGERS = candidates.TRIGGERS


def check(module: Module, program: Program, options: Options) -> list[Finding]:
    return findings.find(module, program, CODE)
