"""A write through a mask or an index mixes float32 with the float16 that autocast gives.

Autocast does not cast for indexing, so this raises `Index put requires the source and destination
dtypes match`, with bfloat16 too.

```python
hidden = self.embed(x)
hidden[empty] = torch.rand(count, width)
```

should be

```python
hidden[empty] = torch.rand(count, width).to(hidden.dtype)
```

The rule also covers `index_add_`, `scatter_` and their kin, a float16 value in a float32 buffer,
and programs on apex or `amp_shim`. There is no fix: whether to narrow the value or to widen the
tensor is your choice.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from codemods.findings import Finding, Options
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.program.syntax import argument, is_store, items, receiver
from codemods.training.precision.dtypes import Dtypes, Kind

CODE = "AMP012"
TRIGGERS = ("torch",)
#: The position of the value. Autocast promotes for the out-of-place forms that are not here.
_METHODS = dict.fromkeys("index_put_ masked_scatter masked_scatter_ put_".split(), 1)
_METHODS |= dict.fromkeys("index_add index_add_ index_copy_ index_reduce index_reduce_".split(), 2)
_METHODS |= dict.fromkeys("scatter scatter_ scatter_add_ scatter_reduce scatter_reduce_".split(), 2)


class _Write(NamedTuple):
    node: ast.expr
    tensor: ast.expr
    value: ast.expr
    operation: str


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    program = program.nearby
    dtypes = program.cached(Dtypes)
    for node, tensor, value, what in (*_assignments(module, dtypes), *_calls(module, program)):
        sides = {dtypes.kind(side): side for side in (tensor, value)}
        if sides.keys() != {Kind.LOWERED, Kind.FLOAT} or dtypes.is_tested(node):
            continue
        if dtypes.regions(sides[Kind.LOWERED]) and dtypes.is_float(sides[Kind.FLOAT]):
            message = (
                f"under mixed precision one side is float32 and the other is not, which {what} "
                f"refuses; add .to({ast.unparse(tensor)}.dtype) to the value"
            )
            yield module.finding(node, CODE, message)


def _assignments(module: Module, dtypes: Dtypes) -> Iterator[_Write]:
    for target in filter(is_store, module.nodes(ast.Subscript)):
        value = dtypes.program.assigned(target)
        if value is None or isinstance(target.slice, ast.Constant | ast.Slice):
            continue
        # Other indices copy, and cast as they do.
        if Kind.INDEX in map(dtypes.kind, items(target.slice)):
            yield _Write(target, target.value, value, "a mask or an index tensor")


def _calls(module: Module, program: Program) -> Iterator[_Write]:
    for name, index in _METHODS.items():
        for call in filter(None, map(module.call_of, module.named(name))):
            library = program.qualified(call.func)
            is_function = library == f"torch.{name}"
            tensor = argument(call, "input", 0) if is_function else receiver(call)
            keywords = (k.value for k in call.keywords if k.arg in ("source", "src", "values"))
            value = next(keywords, None) or argument(call, "tensor", index + is_function)
            if tensor and value and (is_function or not library):
                yield _Write(call, tensor, value, name)
