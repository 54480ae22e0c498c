"""A call of torch passes an argument that is gone, or lacks one that is now required.

| Call | Error | Fix |
| --- | --- | --- |
| A learning-rate scheduler with `verbose=` | `unexpected keyword argument` | The argument goes |
| `torch.stft` without `return_complex=` | `stft requires the return_complex parameter` | None |

`verbose` only printed the new rate, which `get_last_lr()` gives. For the old result of `stft`, pass
`return_complex=True` and wrap the call in `torch.view_as_real`.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import Remove
from codemods.findings import Finding, Fix, Options
from codemods.program.binding import has_splat
from codemods.program.module import Module
from codemods.program.program import Program, spelled
from codemods.program.syntax import argument, is_pure
from codemods.program.versions import is_guarded

CODE = "TORCH006"
TRIGGERS = ("verbose", "stft")


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    for keyword in module.nodes(ast.keyword):
        call = module.parent(keyword) if keyword.arg == "verbose" else None
        name = program.qualified(call.func) if isinstance(call, ast.Call) else ""
        if name.startswith("torch.optim.lr_scheduler.") and not is_guarded(program, keyword):
            fix = Fix("removed the scheduler's verbose argument", {module.path: [Remove(keyword)]})
            message = f"{name.rpartition('.')[2]} no longer takes verbose; log get_last_lr()"
            yield module.finding(keyword, CODE, message, fix if is_pure(keyword.value) else None)
    for call in filter(None, map(module.call_of, spelled(module, "stft"))):
        is_given = argument(call, "return_complex", 9) or has_splat(call)
        is_torch = program.qualified(call.func) == "torch.stft"
        if is_torch and not is_given and not is_guarded(program, call):
            message = (
                "stft of a real signal needs return_complex; pass True, and get the old result "
                "with torch.view_as_real"
            )
            yield module.finding(call, CODE, message)
