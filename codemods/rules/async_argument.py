"""A call passes `async=`, which has been a syntax error since Python 3.7.

```python
target = target.cuda(async=True)
```

becomes

```python
target = target.cuda(non_blocking=True)
```

The fix is made for `cuda`, `to`, `type` and `copy_`. The other rules read the file all the same.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import Rename
from codemods.files.source import ASYNC
from codemods.findings import Finding, Fix, Options
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.program.syntax import argument, last_name, receiver
from codemods.torch_api import removed

CODE = "TORCH003"
TRIGGERS = ("async",)


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    for keyword in module.nodes(ast.keyword):
        call = module.parent(keyword)
        if keyword.arg != ASYNC or not isinstance(call, ast.Call):
            continue
        is_torch = receiver(call) and last_name(call) in removed.NON_BLOCKING
        fix = None
        if is_torch and not argument(call, "non_blocking"):
            fix = Fix("async is now non_blocking", {module.path: [Rename(keyword, "non_blocking")]})
        message = "`async` is a keyword, so Python refuses this file; torch says `non_blocking`"
        yield module.finding(keyword, CODE, message, fix)
