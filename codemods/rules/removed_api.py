"""The code uses a name that torch has removed, such as `torch._six`.

Where the replacement means the same, it is written in:

```python
from torch._six import container_abcs, inf, string_classes
```

becomes

```python
from collections import abc as container_abcs
from math import inf

string_classes = (str, bytes)
```

Otherwise, as for `torch.solve`, `torch.qr` and `torch.fft(...)`, the message names the replacement
and how it differs. The table is that of torch 2.14. A use with a fallback, or under a test of the
version, is not reported.

What Python and numpy have removed, such as `collections.Iterable` and `np.float`, is left to
pyupgrade and ruff.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import Edit, Insert, Remove, Replace
from codemods.findings import Finding, Fix, Options
from codemods.program.exports import is_unused
from codemods.program.imports import add_import, library_name
from codemods.program.module import Module
from codemods.program.names import import_path
from codemods.program.program import Program, spelled
from codemods.program.scopes import bound_name
from codemods.program.syntax import is_constant, is_store, parts
from codemods.program.versions import is_guarded
from codemods.torch_api import removed

CODE = "TORCH001"
TRIGGERS = ("torch",)
_LAST_PARTS = sorted({name.rpartition(".")[2] for name in removed.NAMES})


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    imported = {alias: import_path(module, alias) for alias in module.nodes(ast.alias)}
    for statement in dict.fromkeys(module.statement(a) for a in imported if _entry(imported[a])):
        assert isinstance(statement, ast.Import | ast.ImportFrom)
        gone = {alias: imported[alias] for alias in statement.names if _entry(imported[alias])}
        if _is_reached(program, statement, *gone.values()):
            fix = _fix(module, options, _import_edits(program, statement, gone), *gone.values())
            yield module.finding(statement, CODE, _message(*gone.values()), fix)
    for node in (node for word in _LAST_PARTS for node in module.named(word)):
        name = program.qualified(node) if isinstance(node, ast.Attribute) else ""
        if name in removed.STUBS and not module.call_of(node):
            continue
        is_whole = program.qualified(module.parent(node) or node) not in removed.NAMES
        if name in removed.NAMES and is_whole and _is_reached(program, node, name):
            fix = _fix(module, options, _use_edits(program, node, name), name)
            yield module.finding(node, CODE, _message(name), fix)
    for name, advice in removed.NOT_CALLABLE.items():
        for call in filter(None, map(module.call_of, spelled(module, name.rpartition(".")[2]))):
            if program.resolve(call.func) == [name] and not is_guarded(program, call):
                yield module.finding(call, CODE, f"{name} is a module now: use {advice}")


def _entry(name: str) -> str:
    """The removed name that is, or is the nearest package around, a dotted name."""
    while name and name not in removed.NAMES:
        name = name.rpartition(".")[0]
    return name


def _is_reached(program: Program, node: ast.AST, *names: str) -> bool:
    """False also where the file puts the name back, as an attribute or in ``sys.modules``."""
    module = program.module(node)
    stored = (n for word in _LAST_PARTS for n in module.named(word) if is_store(n))
    if any(program.qualified(store) in names for store in stored):
        return False
    packages = [name.rsplit(".", cut)[0] for name in names for cut in (0, 1)]
    keys = (item.slice for item in module.nodes(ast.Subscript) if is_store(item))
    return not (any(is_constant(key, *packages) for key in keys) or is_guarded(program, node))


def _message(*names: str) -> str:
    new = removed.MOVED | removed.VALUES | removed.ADVICE
    entries = dict.fromkeys(map(_entry, names))
    return "; ".join(f"torch has removed {name}: use {new[name]}" for name in entries)


def _fix(module: Module, options: Options, edits: list[Edit], *names: str) -> Fix | None:
    if not all(options.supports(*removed.SINCE[name]) for name in names if name in removed.SINCE):
        return None
    return Fix(f"replaced {', '.join(names)}", {module.path: edits}) if edits else None


def _import_edits(
    program: Program, statement: ast.Import | ast.ImportFrom, gone: dict[ast.alias, str]
) -> list[Edit]:
    module, lines = program.module(statement), []
    for alias, name in gone.items():
        bound = bound_name(alias)
        if isinstance(statement, ast.Import) and not alias.asname:
            # `import torch._six` also binds `torch`. It can go once its uses have gone.
            if module.named(name.rpartition(".")[2]):
                return []
            others = (other for other in module.bindings("torch", alias) if other is not alias)
            if not any(module.parent(module.statement(o)) is module.tree for o in others):
                lines.append("import torch")
        elif name in removed.VALUES and _has_builtins(program, name, alias):
            lines.append(f"{bound} = {removed.VALUES[name]}")
        elif name in removed.MOVED:
            package, _, last = removed.MOVED[name].rpartition(".")
            start = f"from {package} import {last}" if package else f"import {last}"
            lines.append(start if last == bound else f"{start} as {bound}")
        elif not is_unused(program, alias):
            return []
    code = "\n".join(lines)
    if code and len(gone) == len(statement.names):
        return [Replace(statement, code)]
    return [*map(Remove, gone), *([Insert(statement, code, after=True)] if code else [])]


def _use_edits(program: Program, node: ast.expr, name: str) -> list[Edit]:
    if name in removed.VALUES and _has_builtins(program, name, node):
        return [Replace(node, removed.VALUES[name])]
    if name not in removed.MOVED:
        return []
    library, dot, rest = removed.MOVED[name].partition(".")
    spelled, imports = library_name(program.project, program.module(node), library, node)
    # Importing `collections` or `urllib` does not bring their submodules.
    if library in ("collections", "urllib"):
        package = ".".join(removed.MOVED[name].split(".")[:2])
        if spelled != library:
            return []
        imports = [add_import(program.module(node), f"import {package}", node)]
    return [*imports, Replace(node, f"{spelled}{dot}{rest}")]


def _has_builtins(program: Program, name: str, at: ast.AST) -> bool:
    value = parts(ast.parse(removed.VALUES[name]))
    return not any(program.module(at).bindings(n.id, at) for n in value if isinstance(n, ast.Name))
