"""The code imports a part of apex, other than amp, that torch or `amp_shim` replaces.

NVIDIA removed `apex.parallel` and `apex.fp16_utils` together with amp. `apex.optimizers` and
`apex.normalization` remain, but need a build of apex.

A part goes to torch where the results are the same:

| apex | torch | Only if |
| --- | --- | --- |
| `DistributedDataParallel` | torch's | each backward pass follows one forward pass, through it |
| `SyncBatchNorm` | torch's | no code can tell the two classes apart |
| `convert_syncbn_model` | `convert_sync_batchnorm` | it comes before any optimizer and freezing |
| `FusedLayerNorm` | `nn.LayerNorm` | no code can tell the two classes apart |
| `FusedAdam` | `AdamW` or `Adam` | weights are float32, and it loads no checkpoint |
| `FusedSGD` | `SGD` | weights are float32, and its `zero_grad()` can keep the zeros |
| `to_python_float(x)` | `x.item()` | `x` is not seen to be a list |
| `clip_grad_norm` | `clip_grad_norm_` | |

Everything else goes to the module of the same name in `amp_shim`, which keeps apex's arguments,
results and checkpoints, and APEX002 says why. So does everything under `--to shim`.

```python
from apex.parallel import DistributedDataParallel as DDP

model = DDP(model, delay_allreduce=True)
```

becomes

```python
from torch.nn.parallel import DistributedDataParallel as DDP

model = DDP(model, broadcast_buffers=False, find_unused_parameters=True)
```

An import that nothing uses is removed. A `try` around the import is handled by what it does when
apex is missing:

| The handler | Result |
| --- | --- |
| raises or exits | the import is replaced and the `try` goes |
| has a fallback for a part that apex still ships | nothing is reported |
| does other work, such as running a command | it is reported and left |
| passes, for an optional part that only apex and `amp_shim` have | it is reported and left |
| anything else | the `try` goes, or stays around an import of `amp_shim`; APEX003 says so |
"""

from __future__ import annotations

from collections.abc import Iterator

from codemods.findings import FALLBACK, Finding, Fix, Options
from codemods.migration.parts import catalogue
from codemods.migration.parts.groups import groups
from codemods.migration.parts.plan import Plan, is_settled, plan, program_for
from codemods.migration.parts.swaps import carry_out
from codemods.migration.parts.uses import apex_imports
from codemods.migration.patch import Patch
from codemods.program.module import Module
from codemods.program.program import Program

CODE = "APEX004"
TRIGGERS = ("apex", *catalogue.EXTENSIONS)


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    if options.fixing and apex_imports(program, module):
        program = program_for(program)
    for group in groups(program, program.add(module)):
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
        if result.obstacle:
            message += f"; {result.obstacle}"
        elif len(result.kept) == len(group.imports):
            message += f"; the same import also serves {(result.kept[0].gaps or ['other code'])[0]}"
        else:
            fix = _fix(result, options)
        yield module.finding(changed[0].statement, CODE, message, fix)


def _fix(result: Plan, options: Options) -> Fix:
    patch = Patch(result.group.program)
    for each in (result, *result.partners):
        carry_out(each, patch)
        patch.notes += _reasons(each, options)
    replaced = (pair for found in result.to_torch.values() for pair in found.items())
    done = [f"{use.dotted} is now torch.{new.name}" for use, new in replaced]
    done += [f"{item.dotted} is now torch's" for item in result.to_torch if not item.uses]
    done += [f"{part} now comes from amp_shim" for item in result.to_shim for part in item.parts]
    done += [f"removed the unused import of {item.dotted}" for item in result.unused]
    return patch.finish("; ".join(dict.fromkeys(done)))


def _reasons(result: Plan, options: Options) -> Iterator[Finding]:
    program = result.group.program
    for item, obstacle in result.to_shim.items():
        why = obstacle or f"it has {_listed(item.parts or [item.dotted])}"
        message = f"the project needs amp-shim at run time: {why}"
        if not options.supports(2, 4):
            message += "; amp-shim needs torch 2.4, which is newer than the target"
        node = obstacle.node if obstacle else item.statement
        yield program.module(node).finding(node, FALLBACK, message)


def _listed(names: list[str]) -> str:
    return ", ".join(dict.fromkeys(names))
