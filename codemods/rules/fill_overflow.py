"""A float16 tensor meets a number that float16 cannot hold.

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

At the other end, anything below 3e-8 is zero in float16. So `x / (spread + 1e-8)` and
`torch.log(p.clamp(min=1e-12))` give NaN or infinity where they were meant to prevent it, with no
error. Such a constant is reported where the result is a divisor, or goes into a logarithm or a
root. Call `.float()` on the tensor first.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from itertools import permutations

from codemods.findings import Finding, Options
from codemods.program import constants
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.program.reaching import reaching
from codemods.program.syntax import argument, last_name, receiver
from codemods.torch_api import precision
from codemods.training.precision.dtypes import Dtypes, Kind

CODE = "AMP008"
TRIGGERS = ("fill", "full", "torch")
_FLOAT_MAX = 3.4e38
#: Half the smallest float16, which is the largest number that rounds to zero.
_VANISHES = 2**-25
#: They, or their gradients, are infinite at zero.
_POLES = ("log", "log10", "log2", "reciprocal", "rsqrt", "sqrt")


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
    for node, value, margin in _margins(module):
        tensor = _measured(program, value)
        if not _reaches_pole(program, node) or dtypes.kind(tensor) not in (Kind.LOWERED, Kind.HALF):
            continue
        size = constants.number(program, margin)
        if not (size and 0 < size <= _VANISHES and dtypes.is_half(tensor)):
            continue
        is_widened = tensor is not value and any(r.is_apex for r in dtypes.regions(tensor))
        if not (is_widened or dtypes.is_tested(node)):
            message = (
                f"{size:g} is zero in float16, so under mixed precision it does not keep this "
                "value from zero; call .float() on the tensor first"
            )
            yield module.finding(node, CODE, message)


def _margins(module: Module) -> Iterator[tuple[ast.expr, ast.expr, ast.expr]]:
    """Each sum or clamp that may keep a tensor from zero, with the tensor and the constant."""
    for node in module.nodes(ast.BinOp):
        for tensor, margin in permutations([node.left, node.right]):
            if isinstance(node.op, ast.Add) and _may_be_tiny(margin):
                yield node, tensor, margin
    for name in ("clamp", "clamp_", "clamp_min", "clamp_min_", "clip"):
        for call in filter(None, map(module.call_of, module.named(name))):
            is_function = last_name(receiver(call)) == "torch"
            clamped = argument(call, "input", 0) if is_function else receiver(call)
            floor = argument(call, "min", int(is_function))
            if clamped and floor and _may_be_tiny(floor):
                yield call, clamped, floor


def _may_be_tiny(node: ast.expr) -> bool:
    """To follow every name in every sum would take longer than all other rules together."""
    if isinstance(node, ast.Constant):
        return isinstance(node.value, float) and node.value <= _VANISHES
    is_name = isinstance(node, ast.Name | ast.Attribute)
    return is_name and any(word in last_name(node).lower() for word in ("eps", "small", "tiny"))


def _reaches_pole(program: Program, node: ast.expr) -> bool:
    parent = program.parent(node)
    targets = parent.targets if isinstance(parent, ast.Assign) else []
    reads = (r for t in targets if isinstance(t, ast.Name) for r in program.references(t))
    values = (r for r in reads if isinstance(r, ast.Name) and reaching(program, r) == targets)
    for value in (node, *values):
        match program.parent(value):
            case ast.BinOp(_, ast.Div(), divisor) | ast.AugAssign(_, ast.Div(), divisor):
                if divisor is value:
                    return True
            case ast.Attribute() | ast.Call() as use if last_name(use) in _POLES:
                return True
            case ast.Call(args=[*_, divisor]) as use if last_name(use) in ("div", "div_"):
                if divisor is value:
                    return True
    return False


def _measured(program: Program, node: ast.expr) -> ast.expr:
    """The tensor of a `std` or a `var`. Autocast leaves these in float16, and apex did not."""
    if not (isinstance(node, ast.Call) and last_name(node) in precision.FLOAT_UNDER_APEX):
        return node
    is_function = program.qualified(node.func).startswith("torch.")
    return (argument(node, "input", 0) if is_function else receiver(node)) or node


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
