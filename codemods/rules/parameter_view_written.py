"""A view of a parameter is written in place with gradients on.

It stops with `RuntimeError: a view of a leaf Variable that requires grad is being used in an
in-place operation`. Old releases of torch let it pass, and much code sets a bias in this way.

```python
per_anchor = self.out.bias.view(anchors, -1)
per_anchor[:, 4] += prior
```

There is no automatic fix. To change the parameter, put both lines under `torch.no_grad()`. To
compute with a changed copy, write to a `.clone()`.

Nothing is reported in a file that turns `requires_grad` off, since the parameter may be frozen.
"""

from __future__ import annotations

from codemods.findings import Finding, Options
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.views import candidates, findings

CODE = "VIEW005"
TRIGGERS = candidates.TRIGGERS


def check(module: Module, program: Program, options: Options) -> list[Finding]:
    return findings.find(module, program, CODE)
