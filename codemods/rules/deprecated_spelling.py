"""The code uses `torch.cuda.amp`, which torch 2.4 deprecated in favour of `torch.amp`.

| Old | New |
| --- | --- |
| `torch.cuda.amp.autocast(on)` | `torch.amp.autocast("cuda", enabled=on, dtype=torch.float16)` |
| `torch.cuda.amp.GradScaler()` | `torch.amp.GradScaler("cuda")` |
| `@torch.cuda.amp.custom_fwd` | `@torch.amp.custom_fwd(device_type="cuda")` |
| `@torch.cuda.amp.custom_bwd` | `@torch.amp.custom_bwd(device_type="cuda")` |

The dtype is spelled out because the new form would inherit that of an enclosing block. An import
that is left unused goes as well.

Nothing is reported if `--target-torch` is too old for the new form (2.3, and 2.4 for the
decorators), or where the old form is the fallback beside the new. There is no fix where the class
is passed around or subclassed, where `*args` or `**kwargs` hide the arguments of `autocast`, or
where the project tests for the old class with `isinstance`.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from codemods.edits import Append, Code, Edit, Remove, Replace
from codemods.findings import Finding, Fix, Options
from codemods.program.exports import is_unused
from codemods.program.imports import library_name
from codemods.program.module import Module
from codemods.program.names import import_path
from codemods.program.program import Program, spelled
from codemods.program.scopes import Function, Try
from codemods.program.syntax import (
    argument,
    arguments,
    is_constant,
    is_load,
    is_store,
    last_name,
    root,
)

CODE = "AMP009"
TRIGGERS = ("cuda",)
_SINCE = {"autocast": (2, 3), "GradScaler": (2, 3), "custom_fwd": (2, 4), "custom_bwd": (2, 4)}
#: Fields of a node in which the class is only looked at.
_INERT = ("annotation", "returns", "slice", "test")
_OLD = {
    f"torch.cuda.amp{inner}.{name}": name
    for inner in ("", ".autocast_mode", ".grad_scaler")
    for name in _SINCE
}


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    if options.to == "shim" or not options.supports(2, 3):
        return
    for node in (node for word in _SINCE for node in spelled(module, word) if is_load(node)):
        name = _old_name(program, node)
        if name and options.supports(*_SINCE[name]) and _warns(program, node, name):
            message = f"torch.cuda.amp.{name} is deprecated; use torch.amp.{name} with 'cuda'"
            fix = _fix(program, node, name) if options.fixing else None
            yield module.finding(node, CODE, message, fix)
    for alias in module.nodes(ast.alias):
        if _is_leftover(program, alias):
            fix = Fix("removed an unused import of torch.cuda.amp", {module.path: [Remove(alias)]})
            yield module.finding(alias, CODE, "this import of torch.cuda.amp is unused", fix)


def _bindings(module: Module, node: ast.expr) -> list[ast.AST]:
    return module.bindings(last_name(root(node)), node)


def _old_name(program: Program, node: ast.expr) -> str | None:
    """Only the file's own imports count: behind another file's name may be a wrapper."""
    module = program.module(node)
    aliases = [found for found in _bindings(module, node) if isinstance(found, ast.alias)]
    if _bindings(module, node) and not any(
        import_path(module, a).startswith("torch") for a in aliases
    ):
        return None
    return (
        None if len(set(map(program.qualified, aliases))) > 1 else _OLD.get(program.qualified(node))
    )


def _warns(program: Program, node: ast.expr, name: str) -> bool:
    """Whether this use leads to a call, and is no fallback for the new form."""
    inner: ast.AST = node
    for outer in program.module(node).ancestors(node):
        if inner in (getattr(outer, field, None) for field in _INERT):
            return False
        if isinstance(outer, ast.Call) and last_name(outer.func) in ("isinstance", "issubclass"):
            return False
        if inner is node and isinstance(outer, ast.List | ast.Set):
            return False  # A table of classes.
        is_choice = isinstance(outer, ast.If | ast.IfExp | Try)
        if is_choice and any(_is_new(program, part, name) for part in _other_arms(outer, inner)):
            return False
        inner = outer
    return True


def _other_arms(choice: ast.AST, arm: ast.AST) -> Iterator[ast.AST]:
    for field in ("body", "orelse", "handlers"):
        value = getattr(choice, field, [])
        nodes = value if isinstance(value, list) else [value]
        if arm not in nodes:
            yield from (part for node in nodes for part in ast.walk(node))


def _is_new(program: Program, node: ast.AST, name: str) -> bool:
    new = (f"torch.amp.{name}", f"torch.{name}")
    return last_name(node) == name and program.qualified(node) in new


def _fix(program: Program, node: ast.expr, name: str) -> Fix | None:
    module = program.module(node)
    if not all(isinstance(binding, ast.alias) for binding in _bindings(module, node)):
        return None
    torch, imports = library_name(program.project, module, "torch", node)
    new, call = f"{torch}.amp.{name}", module.call_of(node)
    text = module.source.text
    cuda = "'cuda'" if text.count("'") > text.count('"') else '"cuda"'
    edits: list[Edit] = []
    parent = module.parent(node)
    if name.startswith("custom_") and call:
        edits = [Replace(node, new), Append(call, f"device_type={cuda}")]
    elif name.startswith("custom_") and isinstance(parent, Function):
        edits = [Replace(node, f"{new}(device_type={cuda})")]
    elif call and name == "autocast":
        edits = _autocast(module, call, new, cuda, torch)
    elif call and not program.cached(_class_is_tested):
        code = _on_one_line(call, new, cuda)
        edits = _rewritten(module, call, new, code, [f"device={cuda}"])
    if not edits:
        return None
    return Fix(f"torch.cuda.amp.{name} is now {new}", {module.path: [*imports, *edits]})


def _autocast(module: Module, call: ast.Call, new: str, cuda: str, torch: str) -> list[Edit]:
    names = ("enabled", "dtype", "cache_enabled")
    has_dtype = argument(call, "dtype", 1) is not None
    if len(call.args) > len(names) or not (has_dtype or all(k.arg for k in call.keywords)):
        return []
    is_off = is_constant(argument(call, "enabled", 0), False)
    last = [] if has_dtype or is_off else [f"dtype={torch}.float16"]
    code = _on_one_line(call, new, cuda, names, last)
    return _rewritten(module, call, new, code, [f"device_type={cuda}", *last])


def _rewritten(
    module: Module, call: ast.Call, new: str, one_line: Code, keywords: list[str]
) -> list[Edit]:
    """A call over several lines keeps its layout and comments, and gets ``keywords`` at its end."""
    if call.lineno != call.end_lineno and not call.args:
        return [Replace(call.func, new), *(Append(call, code) for code in keywords)]
    if "#" in module.text(call) or any(isinstance(a, ast.Starred) for a in call.args):
        return []
    return [Replace(call, one_line)]


def _on_one_line(
    call: ast.Call, new: str, first: str, names: Sequence[str] = (), last: Sequence[str] = ()
) -> Code:
    """The call with other arguments around its own. ``names`` label the positional ones."""
    labels = [f"{names[index]}=" if names else "" for index in range(len(call.args))]
    labels += [f"{item.arg}=" if item.arg else "**" for item in call.keywords]
    slots = [f"{label}{{{index}}}" for index, label in enumerate(labels)]
    return Code(f"{new}({', '.join([first, *slots, *last])})", tuple(arguments(call)))


def _class_is_tested(program: Program) -> bool:
    """The old class is a subclass of the new, so ``isinstance`` and a table by type would miss."""
    project = program.project
    for module in filter(None, map(project.try_module, project.containing("GradScaler"))):
        for node in spelled(program.add(module), "GradScaler"):
            is_key = is_store(module.parent(node) or node)
            is_test = any(last_name(outer) == "isinstance" for outer in module.ancestors(node))
            if (is_key or is_test) and program.qualified(node) in _OLD:
                return True
    return False


def _is_leftover(program: Program, alias: ast.alias) -> bool:
    module, statement = program.module(alias), program.statement(alias)
    if import_path(module, alias) not in ("torch.cuda.amp", *_OLD):
        return False
    if isinstance(statement, ast.Import) and not alias.asname:
        return False
    is_probe = isinstance(module.parent(statement), Try | ast.ExceptHandler)
    return not is_probe and module.block(statement) != [statement] and is_unused(program, alias)
