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

from collections.abc import Iterator

from codemods.analysis import views
from codemods.analysis.module import Module
from codemods.model import Finding, Options

CODE = "VIEW003"
TRIGGERS = (views.has_leads,)
SCREEN = views.may_have_faults


def check(module: Module, options: Options) -> Iterator[Finding]:
    return views.findings(module, views.Fault.FUNCTION, CODE)
