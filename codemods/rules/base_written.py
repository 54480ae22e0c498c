"""A tensor is written in place while a piece of it is still in use.

The next use of the piece stops with `RuntimeError: Output 0 of Split is a view and its base or
another view of its base has been modified inplace.` Writing one of the pieces under
`torch.no_grad()`, through `detach()` or with `nn.init` has the same effect on all of them.

```python
first, second = hidden.chunk(2)
hidden += bias
return first * second
```

becomes

```python
first, second = hidden.tensor_split(2)
hidden += bias
return first * second
```

The pieces see the write, as the code says they should. There is no fix for a parameter, for a view
from a custom Function or from `no_grad`, or where `backward` needs the values from before the
write.
"""

from __future__ import annotations

from codemods.findings import Finding, Options
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.views import candidates, findings

CODE = "VIEW002"
TRIGGERS = candidates.TRIGGERS


def check(module: Module, program: Program, options: Options) -> list[Finding]:
    return findings.find(module, program, CODE)
