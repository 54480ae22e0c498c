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

The rule covers `masked_fill`, `index_fill`, `fill_`, `full_like` and `new_full` on the result of
such an operation, in a program that uses float16 autocast, apex or `amp_shim`. `torch.finfo` of a
float32 tensor counts as too large. There is no fix: a sum with the new value may overflow in turn.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.findings import Finding, Options
from codemods.program import constants
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.program.reaching import reaching
from codemods.program.syntax import (
    argument,
    receiver,
)
from codemods.torch_api import precision
from codemods.training.dtypes import Dtypes, Kind

CODE = "AMP008"
TRIGGERS = ("fill", "full")
_FLOAT_MAX = 3.4e38


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    program = program.nearby
    dtypes = program.cached(Dtypes)
    for name, index in precision.FILLS.items():
        for call in filter(None, map(module.call_of, module.named(name))):
            is_function = program.qualified(call.func).startswith("torch.")
            tensor = argument(call, "input", 0) if is_function else receiver(call)
            value = argument(call, "value", index + is_function) or argument(call, "fill_value")
            if not (tensor and value) or argument(call, "dtype"):
                continue
            if dtypes.kind(tensor) not in (Kind.LOWERED, Kind.HALF) or dtypes.is_tested(call):
                continue
            if (size := _size(program, value)) and dtypes.is_half(tensor):
                message = (
                    f"{size:g} does not fit float16, so this raises under mixed precision; use "
                    f"torch.finfo(tensor.dtype).{'min' if size < 0 else 'max'} of this very tensor"
                )
                yield module.finding(call, CODE, message)


def _size(program: Program, value: ast.expr) -> float | None:
    """The value, if it is too large for float16."""
    dtypes = program.cached(Dtypes)
    match value:
        case ast.UnaryOp(ast.USub(), operand):
            return (size := _size(program, operand)) and -size
        case ast.Name() if len(found := reaching(program, value)) == 1:
            assigned = program.assigned(found[0])
            if assigned and not isinstance(assigned, ast.Name):
                return _size(program, assigned)
        case ast.Attribute(ast.Call(func, [dtype]), "min" | "max" as end):
            is_wide = program.qualified(dtype) in (
                "torch.float32",
                "torch.float",
                "torch.bfloat16",
            ) or (
                isinstance(dtype, ast.Attribute)
                and dtype.attr == "dtype"
                and dtypes.is_float(dtype.value)
            )
            is_limit = is_wide and program.qualified(func) == "torch.finfo"
            return (_FLOAT_MAX if end == "max" else -_FLOAT_MAX) if is_limit else None
    size = constants.number(program, value)
    return size if size and abs(size) > precision.HALF_MAX else None
