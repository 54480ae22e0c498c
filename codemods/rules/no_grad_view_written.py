"""A view taken with gradients off is written in place with them on.

It stops with `RuntimeError: A view was created in no_grad mode and is being modified inplace with
grad mode enabled`, or the same of inference mode.

```python
with torch.no_grad():
    row = hidden[0]
row += 1
```

There is no automatic fix, since only you know whether autograd should track the write. If it
should, take the view outside the block. If not, move the write inside.
"""

from __future__ import annotations

from codemods.findings import Finding, Options
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.views import candidates, findings

CODE = "VIEW004"
TRIGGERS = candidates.TRIGGERS


def check(module: Module, program: Program, options: Options) -> list[Finding]:
    return findings.find(module, program, CODE)
