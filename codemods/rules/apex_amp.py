"""The code imports `apex.amp`, which NVIDIA has removed.

It stops with `ImportError: cannot import name 'amp' from 'apex'`, or trains in fp32 if it hides
that error.

```python
model, optimizer = amp.initialize(model, optimizer, opt_level="O1")
loss = criterion(model(x), y)
with amp.scale_loss(loss, optimizer) as scaled_loss:
    scaled_loss.backward()
optimizer.step()
```

becomes

```python
scaler = torch.amp.GradScaler("cuda")
with torch.autocast("cuda", dtype=torch.float16):
    loss = criterion(model(x), y)
scaler.scale(loss).backward()
scaler.step(optimizer)
scaler.update()
```

All files that share an `initialize` are rewritten together. Where the native form cannot be
shown to train the same, only the import changes, to `amp_shim`, and APEX002 gives the reason.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.findings import Finding, Options
from codemods.migration.apex.parts import catalogue
from codemods.program.module import Module
from codemods.program.names import import_path, qualified, within
from codemods.program.program import Program

CODE = "APEX001"
TRIGGERS = (catalogue.MENTION, catalogue.may_import)
MESSAGE = "apex.amp has been removed from apex; run amp-migrate on the project to replace it"


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    imports = [a for a in module.nodes(ast.alias) if within(import_path(module, a), "apex")]
    if not imports:
        return  # An `amp` that another file hands on is reported at that file's import.
    for alias in imports:
        spelled = within(import_path(module, alias), "apex.amp")
        if spelled and within(qualified(module, alias), "apex"):
            yield module.finding(module.statement(alias), CODE, MESSAGE)
            return
    for node in module.named("amp"):
        if qualified(module, node) == "apex.amp":
            yield module.finding(node, CODE, MESSAGE)
            return
