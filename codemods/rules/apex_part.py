"""The code imports a part of apex, other than amp, that torch or `amp_shim` replaces.

NVIDIA removed `apex.parallel` and `apex.fp16_utils` together with amp. `apex.optimizers` and
`apex.normalization` remain, but need a build of apex.

A call goes to torch where it means the same:

| apex | torch | Unless |
| --- | --- | --- |
| `FusedAdam` | `AdamW(weight_decay=0.0)`, or `Adam` | checkpoints are loaded, or weights are half |
| `FusedSGD(set_grad_none=True)` | `SGD` | weights are half |
| `FusedLayerNorm` | `nn.LayerNorm` | code tests a layer's class |
| `DistributedDataParallel` | torch's, without buffer broadcast | it has `delay_allreduce=True` |

Everything else goes to the module of the same name in `amp_shim`, which keeps apex's arguments,
results and checkpoints. So does everything under `--to shim`.

```python
from apex.optimizers import FusedLAMB
```

becomes

```python
from amp_shim.optimizers import FusedLAMB
```

An import that nothing uses is removed. A `try` around the import is handled by what it does when
apex is missing:

| The handler | Result |
| --- | --- |
| raises or exits | the import is replaced and the `try` goes |
| has a fallback for a part that apex still ships | nothing is reported |
| passes, for an optional part that apex still ships | it is reported and left |
| anything else | the import is replaced inside the `try`; APEX003 says that it now succeeds |
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from codemods.findings import FALLBACK, Finding, Fix, Options
from codemods.program.module import Module
from codemods.program.program import Program

if TYPE_CHECKING:
    from codemods.migration.apex.parts.guards import Group
    from codemods.migration.apex.parts.plan import Plan

CODE = "APEX004"
TRIGGERS = ("apex", "amp_C")
_CHANGED_MEANING = "APEX003"


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    from codemods.migration.apex.parts.guards import groups
    from codemods.migration.apex.parts.plan import is_settled, plan
    from codemods.migration.apex.parts.swaps import edits_for

    for group in groups(module):
        if is_settled(group):
            continue
        result = plan(group, options)
        changed = [item for item in group.imports if item.parts or item in result.unused]
        if not changed:
            continue
        if parts := [part for i in changed if i not in result.unused for part in i.parts]:
            message = f"torch or amp_shim can replace {_listed(parts)}"
        else:
            message = f"{_listed([item.dotted for item in changed])} is imported and never used"
        fix = None
        if edits := edits_for(result, group):
            notes = list(_notes(group, result, options))
            fix = Fix(_summary(result), {module.path: edits}, notes)
        elif result.obstacle:
            message += f"; {result.obstacle}"
        else:
            message += f"; the same import also serves {result.kept[0].gaps[0]}"
        yield module.finding(changed[0].statement, CODE, message, fix)


def _summary(result: Plan) -> str:
    done = [f"{use.dotted} is now torch.{twin.name}" for use, twin in result.to_torch.items()]
    done += [f"{part} now comes from amp_shim" for item in result.to_shim for part in item.parts]
    done += [f"removed the unused import of {item.dotted}" for item in result.unused]
    return "; ".join(dict.fromkeys(done))


def _notes(group: Group, result: Plan, options: Options) -> Iterator[Finding]:
    module = group.module
    for use, twin in result.to_torch.items():
        if twin.caveat:
            yield module.finding(use.node, _CHANGED_MEANING, twin.caveat)
    if not result.to_shim:
        return
    parts = _listed([part for item in result.to_shim for part in item.parts or [item.dotted]])
    message = f"the project needs amp-shim at run time, for {parts}"
    if not options.supports(2, 4):
        message += "; amp-shim needs torch 2.4, which is newer than the target"
    yield module.finding(result.to_shim[0].statement, FALLBACK, message)
    for guard in group.soft_guards:
        message = (
            "this guarded import now succeeds wherever amp-shim is installed, so the code takes "
            "the path that it took with apex"
        )
        yield module.finding(guard.node, _CHANGED_MEANING, message)


def _listed(names: list[str]) -> str:
    return ", ".join(dict.fromkeys(names))
