"""A `uint8` tensor is used as a mask.

Masks were bytes before torch 1.2. Now this raises `masked_fill_ only supports boolean masks`.

```python
future = torch.ones(n, n).triu(1).byte()
scores = scores.masked_fill(future, -inf)
```

becomes

```python
future = torch.ones(n, n).triu(1).byte()
scores = scores.masked_fill(future.bool(), -inf)
```

The finding is where the bytes are made. The fix converts at each `masked_fill`, `masked_select` and
`masked_scatter`, since other code may still compute `1 - mask`, which booleans refuse.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from codemods.edits import Code, Edit, Replace
from codemods.findings import Finding, Fix, Options
from codemods.program.calls import Calls
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.program.reaching import reaching
from codemods.program.syntax import argument, is_constant, is_load, last_name
from codemods.program.values import Flow
from codemods.program.versions import is_guarded
from codemods.torch_api import precision
from codemods.training.precision.devices import only_moves

CODE = "TORCH007"
TRIGGERS = ("byte", "ByteTensor", "uint8")
_MASKED = ("masked_fill", "masked_scatter", "masked_select")


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    program = program.nearby
    for source in _bytes(program, module):
        flow = Flow(program.cached(Calls), partial(_same_dtype, program))
        flow.add(source)
        masks = [
            node for node in flow.holders if _is_mask(program, node) and node not in flow.doubtful
        ]
        if not masks or is_guarded(program, source) or _is_converted(program, flow):
            continue
        edits: dict[Path, list[Edit]] = defaultdict(list)
        for mask in masks:
            edits[program.module(mask).path].append(Replace(mask, Code("{0}.bool()", (mask,))))
        place = program.module(masks[0]).place(masks[0])
        message = "these bytes are a mask on ", place, ", where torch now takes only booleans"
        yield module.finding(source, CODE, message, Fix("made the mask boolean", edits))


def _bytes(program: Program, module: Module) -> Iterator[ast.Call]:
    calls = filter(None, map(module.call_of, module.named("byte")))
    yield from (call for call in calls if not call.args)
    for node in (*module.named("ByteTensor"), *module.named("uint8")):
        call = module.call_of(node) or program.call_around(node)
        if call and program.qualified(node).startswith("torch."):
            is_cast = last_name(call) in ("to", "type") or argument(call, "dtype") is node
            yield from [call] if is_cast or call.func is node else ()


def _same_dtype(program: Program, node: ast.expr) -> ast.expr | None:
    match parent := program.parent(node):
        case ast.Subscript(value) if value is node and is_load(parent):
            return parent
        case ast.BinOp(left, ast.Sub()) if is_constant(left, 1):
            return parent
        case ast.Attribute(attr=name) if name in precision.RESHAPES or name in ("tril", "triu"):
            call = program.call_of(parent)
            may_cast = call and name == "to" and not only_moves(program, call)
            return None if may_cast else call or parent
    return None


def _is_mask(program: Program, node: ast.expr) -> bool:
    call = program.call_around(node)
    if call is None or last_name(call).removesuffix("_") not in _MASKED:
        return False
    return argument(call, "mask", int(bool(program.qualified(call.func)))) is node


def _is_converted(program: Program, flow: Flow) -> bool:
    """The flow ignores the order of statements, as of ``mask = mask.bool()``."""
    variables = (node for node in flow.holders if isinstance(node, ast.Name))
    values = (program.assigned(store) for node in variables for store in reaching(program, node))
    return any(
        value and value not in flow.holders and not flow.holders.keys().isdisjoint(ast.walk(value))
        for value in values
    )
