"""A float16 tensor is filled with a number that float16 cannot hold.

Under autocast, products and linear layers return float16, whose range ends at 65504. Masking such
scores with `-1e9` raises `value cannot be converted to type at::Half without overflow`.

```python
scores = (query @ key.mT).masked_fill(padding, -1e9)
```

should be

```python
scores = query @ key.mT
scores = scores.masked_fill(padding, torch.finfo(scores.dtype).min)
```

The rule covers `masked_fill`, `index_fill`, `fill_`, `full_like` and `new_full` in a program that
uses float16 autocast, where the tensor comes from such an operation or is named as scores or
logits. There is no fix: a sum with the new value may overflow in turn.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from codemods.findings import Finding, Options
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.training.conditions import tests
from codemods.training.flow import keyword, last_name
from codemods.training.numbers import HALF_MAX, number

CODE = "AMP008"
TRIGGERS = ("fill", "full")
#: For each operation, the position of the value in the form that is a method.
_FILLS = {"masked_fill": 1, "index_fill": 2, "fill": 0, "full_like": 0, "new_full": 1}


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    from codemods.training.autocast import Reach
    from codemods.training.halves import is_half

    reach = Reach(module, half_only=True)
    for call in module.nodes(ast.Call):
        tensor, value = _operands(call)
        size = number(module, value) if value else None
        if not (tensor and size and abs(size) > HALF_MAX and is_half(module, tensor)):
            continue
        if not _depends_on_precision(module, call) and reach.covers(call):
            message = (
                f"{size:g} does not fit float16, so this raises under autocast; use "
                f"torch.finfo(tensor.dtype).{'min' if size < 0 else 'max'}"
            )
            yield module.finding(call, CODE, message)


def _operands(call: ast.Call) -> tuple[ast.expr | None, ast.expr | None]:
    """The tensor whose type counts, and the value."""
    position = _FILLS.get(last_name(call.func).removesuffix("_"))
    if position is None or not isinstance(call.func, ast.Attribute) or call.func.attr == "fill":
        return None, None
    if keyword(call, "dtype"):
        return None, None
    is_function = last_name(call.func.value) == "torch"
    tensor = keyword(call, "input", 0) if is_function else call.func.value
    return tensor, keyword(call, "value", position + is_function) or keyword(call, "fill_value")


def _depends_on_precision(module: Module, call: ast.Call) -> bool:
    """A test of ``next(self.parameters()).dtype`` does not count: weights stay float32."""
    texts = (module.text(test) for test, _ in tests(module, call))
    pattern = r"dtype|16|[Hh]alf|autocast|(?<![a-z])amp"
    return any(re.search(pattern, text) and "parameters()" not in text for text in texts)
