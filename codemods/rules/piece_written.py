"""A piece of `split`, `chunk`, `unbind` or a loop over a tensor is written in place.

If the tensor or the value written needs a gradient, it stops with `RuntimeError: Output 0 of Split
is a view and is being modified inplace. This view is the output of a function that returns
multiple views.` Older releases say `SplitBackward0`, and the name may be that of a later view.

Where nothing else can see the write, it is made out of place:

```python
first, second = torch.split(model(x), n)
first *= mask
```

becomes

```python
first, second = torch.split(model(x), n)
first = (first * mask).to(first.dtype)
```

Where the write has to reach the tensor that was cut, it stays, and the pieces become ordinary
views: `for row in scores:` becomes `for row in [scores[i] for i in range(len(scores))]:`.

There is no fix for a piece of a parameter, or where `backward` needs the old values of a tensor
that the write has to reach. The message says what to do.
"""

from __future__ import annotations

from codemods.findings import Finding, Options
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.views import candidates, findings

CODE = "VIEW001"
TRIGGERS = candidates.TRIGGERS


def check(module: Module, program: Program, options: Options) -> list[Finding]:
    return findings.find(module, program, CODE)
