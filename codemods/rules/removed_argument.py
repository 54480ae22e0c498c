"""A call of torch passes an argument that is gone, or lacks one that is now required.

| Call | Error | Fix |
| --- | --- | --- |
| A learning-rate scheduler with `verbose=` | `unexpected keyword argument` | The argument goes |
| `torch.stft` without `return_complex=` | `stft requires the return_complex parameter` | None |
| `torch.amp.autocast` without a device type | `missing 1 required positional argument` | None |
| The same with a flag in its place | `Expected device_type of type str` | None |
| `torch.amp.custom_fwd` or `custom_bwd` without one | `missing 1 required keyword-only` | None |

The last three come from changing the import of `torch.cuda.amp` alone, whose first argument was
`enabled`.

`verbose` only printed the new rate, which `get_last_lr()` gives. For the old result of `stft`, pass
`return_complex=True` and wrap the call in `torch.view_as_real`.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import Remove
from codemods.findings import Finding, Fix, Options
from codemods.program.binding import has_splat
from codemods.program.calls import Calls
from codemods.program.conditions import guards
from codemods.program.constants import declared_options
from codemods.program.module import Module
from codemods.program.program import Program, spelled
from codemods.program.syntax import argument, is_constant, is_load, is_pure, last_name, same
from codemods.program.versions import is_guarded

CODE = "TORCH006"
TRIGGERS = ("verbose", "stft", "autocast", "custom_fwd", "custom_bwd")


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
    for name in ("autocast", "custom_fwd", "custom_bwd"):
        for node in filter(is_load, spelled(module, name)):
            if (problem := _wrong_device(program, node, name)) and not is_guarded(program, node):
                yield module.finding(node, CODE, f"torch.amp.{name} {problem}")


def _wrong_device(program: Program, node: ast.expr, name: str) -> str | None:
    meanings, call = program.resolve(node), program.call_of(node)
    new = (f"torch.{name}", f"torch.amp.{name}", f"torch.amp.autocast_mode.{name}")
    if not meanings or meanings[0] not in new or (call and has_splat(call)):
        return None
    # Beside the old import there may be a call for each, and beside a wrapper none is torch's.
    if meanings[1:] and (any(guards(program, node)) or program.definitions(node)):
        return None
    if name != "autocast":
        is_applied = call or node in getattr(program.parent(node), "decorator_list", ())
        is_missing = is_applied and not (call and argument(call, "device_type"))
        return 'needs a device type; pass device_type="cuda"' if is_missing else None
    if call is None:
        return None
    if (device := argument(call, "device_type", 0)) is None:
        return 'needs a device type; pass "cuda" first'
    if _is_flag(program.nearby, device):
        return 'takes the device type first; pass "cuda", and this flag as `enabled`'
    return None


def _is_flag(program: Program, node: ast.expr) -> bool:
    """By its value, its declaration, or its use as the `enabled` of another call."""
    if isinstance(node, ast.Constant):
        return isinstance(node.value, bool)
    switches = (k.value for k in program.module(node).nodes(ast.keyword) if k.arg == "enabled")
    if any(same(node, switch) for switch in switches):
        return True
    return any(_is_boolean(program, source) for source in program.cached(Calls).sources(node))


def _is_boolean(program: Program, node: ast.AST) -> bool:
    match node:
        case ast.Compare() | ast.UnaryOp(ast.Not()) | ast.Constant(bool()):
            return True
        case ast.arg(annotation=annotation):
            return last_name(annotation) == "bool"
        case ast.Call(func):
            return program.qualified(func) in ("builtins.bool", "torch.cuda.is_available")
        case ast.Attribute(attr=name):
            actions = [argument(call, "action") for call in declared_options(program, name)]
            return {is_constant(a, "store_true", "store_false") for a in actions} == {True}
    return False
