"""The code needs a part of apex that neither torch nor `amp_shim` replaces as it stands.

These are compiled modules such as `amp_C`, also where `import_module` loads them, calls of
`multi_tensor_applier`, most of `apex.contrib`, `apex.transformer` and a few more, and the options
that `amp_shim` refuses, such as `FusedAdam(master_weights=True)`.
The project still depends on apex until they are rewritten.

```python
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
```

The message names the usual replacement where there is one. Arguments and results differ, so there
is no fix. An import is not reported if the code falls back to something else when it fails.
"""

from __future__ import annotations

from collections.abc import Iterator

from codemods.findings import Finding, Options
from codemods.migration.imports import catalogue
from codemods.migration.imports.tied import imports_by_name, tied_imports
from codemods.migration.parts.plan import plan
from codemods.program.module import Module
from codemods.program.program import Program

CODE = "APEX005"
TRIGGERS = ("apex", *catalogue.EXTENSIONS)


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    for call, name in imports_by_name(program, module):
        is_replaceable = name == "apex" or catalogue.is_amp(name) or catalogue.is_provided(name)
        advice = f"{name} is imported by its name; write an import statement, and run again"
        yield module.finding(call, CODE, advice if is_replaceable else _message(name))
    for tied in tied_imports(program, module):
        if tied.is_settled or tied.has_fallback:
            continue
        if all(item.parts and not item.gaps for item in tied.imports):
            continue
        for item in plan(tied, options._replace(fixing=False)).kept:
            for gap in item.gaps:
                if not catalogue.is_amp(gap):
                    yield module.finding(item.statement, CODE, _message(gap))
            if not item.gaps and not item.parts:
                message = "apex is imported here, and what it is needed for cannot be traced"
                yield module.finding(item.statement, CODE, message)


def _message(gap: str) -> str:
    state = "has been removed from apex" if catalogue.is_removed(gap) else "still needs apex"
    advice = catalogue.advice(gap)
    ending = f"the usual replacement is {advice}" if advice else "amp_shim does not provide it"
    return f"{gap} {state}; {ending}"
