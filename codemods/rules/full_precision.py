"""The training loop runs in float32, and `--add-amp` asked for mixed precision.

```python
loss = criterion(model(x), y)
loss.backward()
optimizer.step()
```

becomes

```python
with torch.autocast("cuda"):
    loss = criterion(model(x), y)
scaler.scale(loss).backward()
scaler.step(optimizer)
scaler.update()
```

With `--dtype bfloat16` there is no scaler. Evaluation stays in float32. Where the loop cannot be
followed, nothing changes and the finding gives the reason. Without `--add-amp` the rule is off.
"""

from __future__ import annotations

from collections.abc import Iterator

from codemods.findings import Finding, Options
from codemods.migration import add_amp
from codemods.program.program import Program

CODE = add_amp.CODE
TRIGGERS = ("backward",)


def check_program(program: Program, options: Options) -> Iterator[Finding]:
    if options.add_amp:
        yield from add_amp.plan_additions(program.project, sorted(program.seeds), options)
