"""The output of a custom autograd Function is a view, and is written in place.

A Function whose `forward` returns its input or any view makes the write stop with `RuntimeError:
Output 0 of ... is a view and is being modified inplace. This view was created inside a custom
Function`. So do a reentrant checkpoint and a module with a full backward hook.

```python
features = ReverseGradient.apply(encoder(x))
features.relu_()
```

becomes

```python
features = ReverseGradient.apply(encoder(x))
features = features.relu()
```

There is no fix where something else can see the write, such as the caller that passed the
Function's input.
"""

from __future__ import annotations

from codemods.findings import Finding, Options
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.views import candidates, findings

CODE = "VIEW003"
TRIGGERS = candidates.TRIGGERS


def check(module: Module, program: Program, options: Options) -> list[Finding]:
    return findings.find(module, program, CODE)
