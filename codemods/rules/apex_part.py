"""The code imports a part of apex, other than amp, that torch or `amp_shim` replaces.

NVIDIA removed `apex.parallel` and `apex.fp16_utils` together with amp. `apex.optimizers` and
`apex.normalization` remain, but need a build of apex.

The import goes to the module of the same name in `amp_shim`, which keeps apex's arguments,
results and checkpoints:

```python
from apex.parallel import DistributedDataParallel as DDP
```

becomes

```python
from amp_shim.parallel import DistributedDataParallel as DDP
```

torch's classes of the same purpose can train differently, with no error, so moving on to them is
your decision. APEX002 names the difference:

| apex | torch's counterpart |
| --- | --- |
| `DistributedDataParallel` | Skips parameters unfrozen later, and tracks one forward pass |
| `convert_syncbn_model` | Keeps frozen layers frozen, and keeps the old parameters |
| `FusedAdam` | `AdamW` counts steps for each parameter, and cannot load apex's checkpoints |
| `FusedSGD` | `SGD` stops momentum and decay for a parameter that gets no gradient |

`FusedLayerNorm` and `SyncBatchNorm` become `nn.LayerNorm` and `nn.SyncBatchNorm` if nothing could
tell the classes apart: the project only ever calls them, and imports no library that might choose
initialisation or weight decay by a layer's class.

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

import ast
from collections.abc import Iterator

from codemods.findings import FALLBACK, Finding, Fix, Options
from codemods.migration.imports import catalogue
from codemods.migration.imports.tied import tied_imports
from codemods.migration.imports.uses import parts_of_shim
from codemods.migration.obstacle import Obstacle
from codemods.migration.parts import layers
from codemods.migration.parts.plan import Plan, carry_out, plan, why_unchanged
from codemods.migration.patch import Patch
from codemods.program.module import Module
from codemods.program.program import Program

CODE = "APEX004"
TRIGGERS = ("apex", "amp_shim", *catalogue.EXTENSIONS)
#: How torch's counterpart differs, for those who want to move on to it.
_DIFFERENCES = {
    "DistributedDataParallel": "torch's wrapper is the same only if no parameter is unfrozen "
    "later or used outside `forward`, and each backward pass follows one forward pass; if so, "
    "use it, with `broadcast_buffers=False`",
    "convert_syncbn_model": "`nn.SyncBatchNorm.convert_sync_batchnorm` is the same only if no "
    "layer is frozen and no optimizer is made before it; if so, use it",
    "FusedAdam": "`torch.optim.AdamW` with the same `weight_decay` is the same only if the weights "
    "are float32, each gets a gradient in every step, and no checkpoint of apex's is loaded",
    "FusedLayerNorm": "`nn.LayerNorm` is the same if no code picks layers by their class",
    "FusedSGD": "`torch.optim.SGD` is the same only if the weights are float32, and `zero_grad` "
    "is given `set_to_none=False`",
    "SyncBatchNorm": "on a GPU, `nn.SyncBatchNorm` is the same if no code picks layers by class",
    "to_python_float": "for a tensor, `item()` is the same",
}


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    yield from _earlier_reasons(module, program, options)
    for tied in tied_imports(program, module):
        if tied.is_settled:
            continue
        result = plan(tied, options)
        changed = [item for item in tied.imports if item.parts or item in result.unused]
        if not changed:
            continue
        if parts := [part for i in changed if i not in result.unused for part in i.parts]:
            message = f"torch or amp_shim can replace {_listed(parts)}"
        else:
            message = f"nothing uses the import of {_listed([item.dotted for item in changed])}"
        if reason := why_unchanged(result, options):
            yield module.finding(changed[0].statement, CODE, f"{message}; {reason}")
        else:
            yield module.finding(changed[0].statement, CODE, message, _fix(result, options))


def _fix(result: Plan, options: Options) -> Fix:
    patch = Patch(result.tied.program)
    carry_out(result, patch)
    patch.notes += _reasons(result, options)
    uses = (use for item in result.to_torch for use in item.uses)
    done = [f"{use.dotted} is now torch.nn.{layers.CLASSES[use.member]}" for use in uses]
    done += [f"{part} now comes from amp_shim" for item in result.to_shim for part in item.parts]
    done += [f"removed the unused import of {item.dotted}" for item in result.unused]
    return patch.finish("; ".join(dict.fromkeys(done)))


def _reasons(result: Plan, options: Options) -> Iterator[Finding]:
    program = result.tied.program
    for item, obstacle in result.to_shim.items():
        places: dict[str, ast.AST] = dict.fromkeys(item.parts, item.statement)
        places |= {use.dotted: use.node for use in reversed(item.uses) if use.dotted in places}
        for part, node in places.items():
            node = obstacle.node if obstacle else node
            yield program.module(node).finding(node, FALLBACK, _reason(part, obstacle, options))


def _earlier_reasons(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    """Say again why the parts that an earlier run sent to the shim are there."""
    before = program.project.original(module.path) or module.source
    if options.fixing and options.to != "shim" and "amp_shim" in before.text:
        first = {use.dotted: use.node for use in reversed([*parts_of_shim(module)])}
        for part, node in first.items():
            yield module.finding(node, FALLBACK, _reason(part, None, options))


def _reason(part: str, obstacle: Obstacle | None, options: Options) -> str:
    name = catalogue.split(part)[1] or part
    message = f"the project needs amp-shim at run time for {name}"
    if why := [str(reason) for reason in (obstacle, _DIFFERENCES.get(name)) if reason]:
        message += f": {'; '.join(why)}"
    if not options.supports(2, 4):
        message += "; amp-shim needs torch 2.4, which is newer than the target"
    return message


def _listed(names: list[str]) -> str:
    return ", ".join(dict.fromkeys(names))
