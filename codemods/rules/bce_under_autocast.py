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
autocast if its program uses float16. There is no fix, since the sigmoid may be anywhere.
"""

from __future__ import annotations

from collections.abc import Iterator

from codemods.findings import Finding, Options
from codemods.program.module import Module
from codemods.program.names import qualified
from codemods.program.program import Program
from codemods.training.flow import mentions

CODE = "AMP007"
TRIGGERS = ("BCELoss", "binary_cross_entropy")


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    from codemods.training.autocast import Reach

    reach = Reach(module, half_only=False)
    for node in mentions(module, ("BCELoss", "binary_cross_entropy")):
        call, origin = module.call_of(node), qualified(module, node) or ""
        if call is None or not origin.startswith("torch.nn."):
            continue
        name = origin.rpartition(".")[2]
        is_class = name == "BCELoss"
        if reach.covers_calls_of(call) if is_class else reach.covers(call):
            safe = "BCEWithLogitsLoss" if is_class else "binary_cross_entropy_with_logits"
            message = (
                f"{name} raises under CUDA autocast; use {safe} on the logits, or compute it in "
                "float32 under autocast(enabled=False)"
            )
            yield module.finding(call, CODE, message)
