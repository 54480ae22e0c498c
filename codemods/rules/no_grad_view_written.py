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

from collections.abc import Iterator

from codemods.analysis import views
from codemods.analysis.module import Module
from codemods.model import Finding, Options

CODE = "VIEW004"
TRIGGERS = (views.has_leads,)
SCREEN = views.may_have_faults


def check(module: Module, options: Options) -> Iterator[Finding]:
    return views.findings(module, views.Fault.NO_GRAD, CODE)
