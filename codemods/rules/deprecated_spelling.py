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
import re
from collections.abc import Iterator
from functools import cache

from codemods.edits import Append, Code, Edit, Remove, Replace
from codemods.findings import Finding, Fix, Options
from codemods.program.exports import is_used_outside
from codemods.program.imports import library_name
from codemods.program.module import Module
from codemods.program.names import import_path, qualified
from codemods.program.program import Program
from codemods.program.scopes import Function, Try, bound_name
from codemods.training.flow import is_false, keyword, last_name, mentions, rebuilt_call

CODE = "AMP009"
TRIGGERS = ("cuda",)
_SINCE = {"autocast": (2, 3), "GradScaler": (2, 3), "custom_fwd": (2, 4), "custom_bwd": (2, 4)}
#: Fields of a node in which the class is only looked at.
_INERT = ("annotation", "returns", "slice", "test")
_OLD = r"torch\.cuda\.amp(?:\.(?:autocast_mode|grad_scaler))?\.(\w+)"


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    if options.to == "shim" or not options.supports(2, 3):
        return
    for node in mentions(module, _SINCE):
        name = _old_name(module, node)
        if name and options.supports(*_SINCE[name]) and _warns(module, node, name):
            message = f"torch.cuda.amp.{name} is deprecated; use torch.amp.{name} with 'cuda'"
            yield module.finding(node, CODE, message, _fix(module, node, name))
    for alias in module.nodes(ast.alias):
        if _is_leftover(module, alias):
            fix = Fix("removed an unused import of torch.cuda.amp", {module.path: [Remove(alias)]})
            yield module.finding(alias, CODE, "this import of torch.cuda.amp is unused", fix)


def _old_name(module: Module, node: ast.Name | ast.Attribute) -> str | None:
    """Only the file's own imports count: behind another file's name may be a wrapper."""
    root = next((n for n in ast.walk(node) if isinstance(n, ast.Name)), None)
    bindings = module.bindings(root.id, root) if root else []
    aliases = [binding for binding in bindings if isinstance(binding, ast.alias)]
    if bindings and not any(import_path(module, a).startswith("torch") for a in aliases):
        return None
    if len({qualified(module, alias) for alias in aliases}) > 1:
        return None
    match = re.fullmatch(_OLD, qualified(module, node) or "")
    return match[1] if match and match[1] in _SINCE else None


def _warns(module: Module, node: ast.expr, name: str) -> bool:
    """Whether this use leads to a call, and is no fallback for the new form."""
    inner: ast.AST = node
    for outer in module.ancestors(node):
        if inner in (getattr(outer, field, None) for field in _INERT):
            return False
        if isinstance(outer, ast.Call) and last_name(outer.func) in ("isinstance", "issubclass"):
            return False
        is_choice = isinstance(outer, ast.If | ast.IfExp | Try)
        if is_choice and any(_is_new(module, part, name) for part in _other_arms(outer, inner)):
            return False
        inner = outer
    return True


def _other_arms(choice: ast.AST, arm: ast.AST) -> Iterator[ast.AST]:
    for field in ("body", "orelse", "handlers"):
        value = getattr(choice, field, [])
        nodes = value if isinstance(value, list) else [value]
        if arm not in nodes:
            yield from (part for node in nodes for part in ast.walk(node))


def _is_new(module: Module, node: ast.AST, name: str) -> bool:
    new = (f"torch.amp.{name}", f"torch.{name}")
    return last_name(node) == name and qualified(module, node) in new


def _fix(module: Module, node: ast.expr, name: str) -> Fix | None:
    root = next(n for n in ast.walk(node) if isinstance(n, ast.Name))
    if not all(isinstance(binding, ast.alias) for binding in module.bindings(root.id, root)):
        return None
    torch, imports = library_name(module, "torch", node)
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
    elif call and not _class_is_tested(module):
        code = rebuilt_call(call, new, first=[cuda])
        edits = _rewritten(module, call, new, code, [f"device={cuda}"])
    if not edits:
        return None
    return Fix(f"torch.cuda.amp.{name} is now {new}", {module.path: [*imports, *edits]})


def _autocast(module: Module, call: ast.Call, new: str, cuda: str, torch: str) -> list[Edit]:
    names = ("enabled", "dtype", "cache_enabled")
    has_dtype = keyword(call, "dtype", 1) is not None
    if len(call.args) > len(names) or not (has_dtype or all(k.arg for k in call.keywords)):
        return []
    is_off = is_false(keyword(call, "enabled", 0))
    last = [] if has_dtype or is_off else [f"dtype={torch}.float16"]
    code = rebuilt_call(call, new, first=[cuda], names=names, last=last)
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


def _class_is_tested(module: Module) -> bool:
    """The old class is a subclass of the new, so ``isinstance`` and a table by type would miss."""
    project = module.project
    return any(_tests_class(project.source(path).text) for path in project.search("GradScaler"))


@cache  # Each finding asks again, about the same few files.
def _tests_class(text: str) -> bool:
    test = r"isinstance\(.*\s*.*GradScaler|(?<!Optional)\[[\w.]*GradScaler\] *="
    return "cuda" in text and re.search(test, text) is not None


def _is_leftover(module: Module, alias: ast.alias) -> bool:
    path, name, statement = import_path(module, alias), bound_name(alias), module.statement(alias)
    if not (re.fullmatch(_OLD, path) or path == "torch.cuda.amp") or name in (None, "*", "torch"):
        return False
    if isinstance(module.parent(statement), Try | ast.ExceptHandler):  # It probes the version.
        return False
    # By the text, which also sees `__all__` and annotations in quotes.
    first, last = statement.lineno - 1, statement.end_lineno
    lines = [*module.source.lines[:first], *module.source.lines[last:]]
    rest = "".join(line for line in lines if not line.lstrip().startswith("#"))
    if re.search(rf"(?<![\w.]){name}\b", rest) or module.block(statement) == [statement]:
        return False
    is_read = any(node.id == name for node in module.nodes(ast.Name))
    return not is_read and not is_used_outside(module.project, module, alias)
