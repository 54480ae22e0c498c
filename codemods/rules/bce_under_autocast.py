"""`BCELoss` or `binary_cross_entropy` runs under autocast.

On a GPU this raises `torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to
autocast`, whatever the type of the input. apex accepted float32, and the CPU accepts anything, so
the error first shows in a real run after a migration.

Drop the final sigmoid and use `BCEWithLogitsLoss`, or leave autocast for the loss:

```python
with torch.autocast("cuda", enabled=False):
    loss = F.binary_cross_entropy(probabilities.float(), target.float())
```

The rule follows calls back to an autocast block, and takes every network's `forward` to run under
autocast if a script that uses the network also uses float16. On apex or `amp_shim` it reports only
a float16 input. There is no fix, since the sigmoid may be anywhere.
"""

from __future__ import annotations

from collections.abc import Iterator

from codemods.findings import Finding, Options
from codemods.program.module import Module
from codemods.program.program import Program, spelled
from codemods.program.syntax import (
    argument,
)
from codemods.training.precision.autocast import Autocast
from codemods.training.precision.dtypes import Dtypes

CODE = "AMP007"
TRIGGERS = ("BCELoss", "binary_cross_entropy")


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    program = program.nearby
    autocast, dtypes = program.cached(Autocast), program.cached(Dtypes)
    for name, safe in zip(
        TRIGGERS, ("BCEWithLogitsLoss", "binary_cross_entropy_with_logits"), strict=True
    ):
        for call in filter(None, map(module.call_of, spelled(module, name))):
            if not program.qualified(call.func).startswith("torch.nn."):
                continue
            uses = autocast.calls_of(call) if name == "BCELoss" else [call]
            if any(
                dtypes.is_half(argument(use, "input", 0) or use)
                if region.is_apex
                else region.may_be_half or not region.is_cpu
                for use in uses
                for region in autocast.regions(use)
            ):
                message = (
                    f"{name} raises under mixed precision on CUDA; use {safe} on the logits, or "
                    "compute it in float32 under autocast(enabled=False)"
                )
                yield module.finding(call, CODE, message)
