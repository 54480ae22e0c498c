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
with torch.autocast("cuda"):
    loss = criterion(model(x), y)
scaler.scale(loss).backward()
scaler.step(optimizer)
scaler.update()
```

A loop that does not keep to GradScaler's order of calls gets one added module in its place,
`mixed_precision.py`. All files that share an `initialize` are rewritten together. Native code is
O1; at O2 or O3, or where no native form would train the same, only the import changes, to
`amp_shim`, and APEX002 gives the reasons. See [migration.md](migration.md).
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from codemods.findings import Finding, Options, Place
from codemods.migration.imports import groups
from codemods.migration.imports.catalogue import is_amp
from codemods.migration.imports.uses import apex_imports
from codemods.migration.plan import plan
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.program.project import Project

CODE = "APEX001"
TRIGGERS = groups.TRIGGERS
# Imports often carry one for other linters. It must not stop a migration.
OBEYS_BARE_NOQA = False
MESSAGE = "apex.amp has been removed from apex; run amp-migrate on the project to replace it"


def check_program(program: Program, options: Options) -> Iterator[Finding]:
    project = program.project
    if not options.fixing:
        yield from _imports_in(project, program.seeds)
        return
    for finding in plan(project, options):
        imports = _imports_in(project, finding.edits)
        yield replace(finding, related=[Place(found.path, found.line) for found in imports])


def _imports_in(project: Project, paths: Iterable[Path]) -> Iterator[Finding]:
    for source in project.readable(paths):
        if "apex" in source.text and (module := project.try_module(source.path)):
            yield from _first_import(project, module)


def _first_import(project: Project, module: Module) -> Iterator[Finding]:
    for item in apex_imports(project, module):
        if any(map(is_amp, item.gaps)):
            uses = (use.node for use in item.uses if is_amp(use.dotted))
            place = item.statement if is_amp(item.dotted) else next(uses)
            yield module.finding(place, CODE, MESSAGE)
            return
