"""The edits that carry out a plan for a group of apex imports."""

from __future__ import annotations

import ast

from codemods.edits import Append, Code, Insert, Replace, Unwrap
from codemods.migration.imports import guards
from codemods.migration.parts import catalogue
from codemods.migration.parts.arguments import Replacement
from codemods.migration.parts.plan import Plan, is_shared
from codemods.migration.parts.uses import Import, Use
from codemods.migration.patch import Patch
from codemods.program.module import Module
from codemods.program.scopes import bound_name
from codemods.program.syntax import arguments

_KEEP_THEIR_VARIABLE = {
    "DistributedDataParallel": "nn.parallel.DistributedDataParallel",
    "FusedLayerNorm": "nn.LayerNorm",
    "SyncBatchNorm": "nn.SyncBatchNorm",
}


def carry_out(plan: Plan, patch: Patch) -> None:
    group = plan.group
    changed = [item for item in group.imports if item not in plan.kept]
    for statement in dict.fromkeys(item.statement for item in changed):
        _swap(plan, [item for item in changed if item.statement is statement], patch)
    for item, replacements in plan.to_torch.items():
        keeps_name = bool(_torch_import(plan, item))
        for use, new in replacements.items():
            _replace(use, new, keeps_name, patch)
    for item in plan.to_shim:
        if _is_renamed(group.module, item):
            patch.add(*(Replace(use.root, "amp_shim") for use in item.uses))
    for guard in () if plan.kept else group.guards:
        _update_guard(plan, guard, patch)


def _update_guard(plan: Plan, guard: guards.Guard, patch: Patch) -> None:
    group = plan.group
    on_shim = any(item.alias in guard.imports for item in plan.to_shim)
    is_needed = guards.is_needed(patch.program, guard, group.aliases)
    if on_shim and (is_needed or guard in group.soft_guards):
        guards.reword_for_shim(guard, patch)
    elif on_shim:
        patch.add(Unwrap(guard.node))
    elif not is_needed:
        guards.remove(guard, patch)
    if guard in group.soft_guards and (on_shim or plan.to_torch or group.flags):
        where = " wherever amp-shim is installed" if on_shim else ""
        message = f"the code now takes the path for an installed apex{where}, not the one without"
        patch.note(guard.node, message)


def _torch_import(plan: Plan, item: Import) -> str:
    """The import that gives the variable torch's class, if its name suits or others count on it."""
    name = bound_name(item.alias) or ""
    if item.alias.name not in _KEEP_THEIR_VARIABLE:
        return ""
    package, _, cls = _KEEP_THEIR_VARIABLE[item.alias.name].rpartition(".")
    is_misleading = any(word in name.lower() for word in ("apex", "fused"))
    if is_misleading and not is_shared(plan.group, item):
        return ""
    return f"from torch.{package} import {cls}" + ("" if name == cls else f" as {name}")


def _replace(use: Use, new: Replacement, keeps_name: bool, patch: Patch) -> None:
    program, call = patch.program, use.call
    patch.add(*new.elsewhere)
    if new.caveat:
        patch.note(use.node, new.caveat)
    if call and new.is_method:
        patch.add(Replace(call, Code(f"{{0}}.{new.name.rpartition('.')[2]}()", (call.args[0],))))
        return
    if isinstance(classes := program.parent(use.node), ast.Tuple) and not keeps_name:
        others = [node for node in classes.elts if node is not use.node]
        if f"torch.{new.name}" in map(program.qualified, others):
            slots = ", ".join(f"{{{index}}}" for index in range(len(others)))
            patch.add(Replace(classes, Code(f"({slots}{',' * (len(others) == 1)})", (*others,))))
            return
    name = use.root.id if keeps_name else _spelling(f"torch.{new.name}", use.node, patch)
    if call and new.dropped:
        patch.add(Replace(call, _rebuilt(program.module(call), call, name, new)))
        return
    if not keeps_name:
        patch.add(Replace(use.node, name))
    patch.add(*(Append(call, code) for code in new.added if call))


def _rebuilt(module: Module, call: ast.Call, name: str, new: Replacement) -> Code:
    """The call on one line, below any comments that stood between its arguments."""
    labels = [""] * len(call.args) + [item.arg or "" for item in call.keywords]
    kept = {v: k for k, v in zip(labels, arguments(call), strict=True) if k not in new.dropped}
    slots = [f"{label}={{{n}}}" if label else f"{{{n}}}" for n, label in enumerate(kept.values())]
    (start, end), spans = module.span(call), list(map(module.span, kept))
    comments = [
        "\n    " + text.replace("{", "{{").replace("}", "}}")
        for at, text in module.comments.items()
        if start < at < end and not any(first < at < last for first, last in spans)
    ]
    opening = "".join([*comments, "\n    "]) if comments else ""
    return Code(f"{name}({opening}{', '.join([*slots, *new.added])})", tuple(kept))


def _spelling(dotted: str, at: ast.AST, patch: Patch) -> str:
    """The shortest way to a name of torch's that the imports at the top of the file give."""
    program, module = patch.program, patch.program.module(at)
    ways = []
    for alias in module.nodes(ast.alias):
        name, meaning = bound_name(alias) or "", program.qualified(alias)
        is_above = module.parent(module.statement(alias)) is module.tree and (
            alias.lineno < getattr(at, "lineno", 0)
        )
        is_sure = is_above and module.bindings(name, at) == [alias] and name != "*"
        if is_sure and f"{dotted}.".startswith(f"{meaning}."):
            ways.append(name + dotted.removeprefix(meaning))
    return min(ways, key=len) if ways else patch.library("torch", at) + dotted.removeprefix("torch")


def _swap(plan: Plan, items: list[Import], patch: Patch) -> None:
    """Take ``items`` out of their import statement, and import what replaces them."""
    module, statement = plan.group.module, items[0].statement
    assert isinstance(statement, ast.Import | ast.ImportFrom)
    moved = [item for item in items if item in plan.to_shim]
    lines = [line for i in items if i in plan.to_torch and (line := _torch_import(plan, i))]
    if isinstance(statement, ast.Import):
        lines += [line for item in moved for line in _module_imports(module, item)]
    elif len(moved) == len(statement.names) and moved[0].dotted != "apex":  # Keep its layout.
        lines = [module.text(statement).replace("apex", "amp_shim", 1)]
    elif moved:
        origin = f"amp_shim{(statement.module or '').removeprefix('apex')}"
        lines.append(f"from {origin} import {', '.join(n for i in moved for n in _names(i))}")
    code = "\n".join(lines)
    if code and len(items) == len(statement.names):
        patch.add(Replace(statement, code))
        return
    for item in items:
        patch.remove(item.alias)
    if code:
        patch.add(Insert(statement, code, after=True))


def _names(item: Import) -> list[str]:
    """``from amp_shim import *`` would give the names of amp, and not the other modules."""
    if item.dotted == "apex":
        return sorted({use.root.id for use in item.uses})
    return [ast.unparse(item.alias)]


def _module_imports(module: Module, item: Import) -> list[str]:
    """The lines for a plain ``import``. Unlike apex, amp_shim loads no submodule by itself."""
    if not item.binds_package:
        return [f"import amp_shim{ast.unparse(item.alias).removeprefix('apex')}"]
    packages = sorted({catalogue.split(part)[0].removeprefix("apex") for part in item.parts})
    lines = [f"import amp_shim{package}" for package in packages]
    if not _is_renamed(module, item):
        lines.append(f"import amp_shim as {item.alias.asname or 'apex'}")
    return lines


def _is_renamed(module: Module, item: Import) -> bool:
    """``apex.parallel`` becomes ``amp_shim.parallel``, unless the variable itself matters."""
    if not item.binds_package or any(use.dotted == "apex" for use in item.uses):
        return False
    name = item.alias.asname or "apex"
    is_global = name in module.scope(item.alias).redirects
    return not is_global and all(
        isinstance(b, ast.alias) for b in module.bindings(name, item.alias)
    )
