"""The script declares `--local_rank`, which neither of torch's launchers passes any more.

`torch.distributed.launch` now passes `--local-rank`, so the script stops with `unrecognized
arguments`. `torchrun` sets only the variable `LOCAL_RANK`, so every process gets the default and
trains a copy of its own, with no error.

```python
parser.add_argument("--local_rank", type=int, default=-1)
```

becomes

```python
parser.add_argument(
    "--local_rank", "--local-rank", type=int, default=os.environ.get("LOCAL_RANK", -1)
)
```

A file that reads `LOCAL_RANK` itself only gets the second spelling.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import Append, Code, Edit, Replace
from codemods.findings import Finding, Fix, Options
from codemods.program.binding import has_splat
from codemods.program.imports import library_name
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.program.syntax import argument, is_constant, is_store, last_name
from codemods.program.versions import is_guarded

CODE = "TORCH002"
TRIGGERS = OLD, NEW = "--local_rank", "--local-rank"
_VARIABLE = "LOCAL_RANK"


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    calls = list(filter(None, map(module.call_of, module.named("add_argument"))))
    has_new = any(is_constant(flag, NEW) for call in calls for flag in call.args)
    is_lenient = bool(module.named("parse_known_args") and not module.named("parse_args"))
    for call in calls:
        flag = next((flag for flag in call.args if is_constant(flag, OLD, NEW)), None)
        if flag is None or is_guarded(program, call):
            continue
        if has_new or is_lenient:
            if any(map(_reads_variable, program.mentioning(_VARIABLE))):
                continue
            message = f"torchrun passes no option; take the default from {_VARIABLE}"
        else:
            message = f"torch.distributed.launch now passes {NEW}, and torchrun only {_VARIABLE}"
        yield module.finding(call, CODE, message, _fix(program, module, call, flag, has_new))


def _reads_variable(module: Module) -> bool:
    keys = (key for key in module.nodes(ast.Constant) if key.value == _VARIABLE)
    uses = (module.parent(key) or key for key in keys)
    return any(not (is_store(use) or isinstance(use, ast.Compare)) for use in uses)


def _fix(
    program: Program, module: Module, call: ast.Call, flag: ast.expr, has_new: bool
) -> Fix | None:
    quote = module.text(flag)[-1]
    edits: list[Edit] = [] if has_new else [Append(call, f"{quote}{NEW}{quote}")]
    default, required = argument(call, "default"), argument(call, "required")
    is_plain = not (argument(call, "action") or argument(call, "nargs"))
    if has_splat(call) or not is_plain or last_name(default) == "SUPPRESS":
        return None
    if not _reads_variable(module):
        os, imports = library_name(program.project, module, "os", call)
        key = f"{quote}{_VARIABLE}{quote}"
        edits += imports
        # argparse converts a default that is a string, as it would the option's value.
        if default:
            edits.append(Replace(default, Code(f"{os}.environ.get({key}, {{0}})", (default,))))
        else:
            edits.append(Append(call, f"default={os}.environ.get({key})"))
        if required and is_constant(required, True):
            edits.append(Replace(required, f"{key} not in {os}.environ"))
    return Fix("the script now gets its rank from both of torch's launchers", {module.path: edits})
