"""A migration left this code without a purpose.

Once apex has gone from a file, `amp-migrate` compares the file with what it was, and removes:

- tests of whether apex is installed, when the program needs nothing more of it
- flags such as `HAS_APEX` that can have only one value now, and the branches that they rule out
- imports and variables that only the old code used
- an `if` whose two branches have become the same

```python
import warnings

HAS_APEX = True
if HAS_APEX and args.fp16:
    setup()
```

becomes

```python
if args.fp16:
    setup()
```

Code that was unused before stays. APEX003 names the comments, messages and install commands that
still speak of apex. `amp-migrate check` never reports this rule.
"""

from __future__ import annotations

from collections.abc import Iterator

from codemods.findings import Finding, Options
from codemods.migration.imports import dead_code, last_probes, mentions
from codemods.migration.imports.uses import apex_imports
from codemods.program.module import Module
from codemods.program.program import Program

CODE = "APEX006"
TRIGGERS = ("apex", "APEX", "amp", "AMP")


def tidy(before: Module, after: Module, program: Program, options: Options) -> Iterator[Finding]:
    for node, fix in dead_code.removals(before, after, program):
        yield after.finding(node, CODE, "this has no purpose any more", fix)
    had, has = (apex_imports(program.project, module) for module in (before, after))
    if len(has) < len(had):
        yield from last_probes.answer(program, CODE)
        yield from mentions.in_installers(program.project, after.path)
        yield from () if has else mentions.in_module(after)
