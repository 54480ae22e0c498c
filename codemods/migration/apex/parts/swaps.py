"""The edits that carry out a plan for a group of apex imports."""

from __future__ import annotations

import ast

from codemods.edits import Append, Edit, Insert, Remove, Replace, Unwrap
from codemods.migration.apex.parts import catalogue
from codemods.migration.apex.parts.guards import Group, Guard
from codemods.migration.apex.parts.plan import Plan
from codemods.migration.apex.parts.twins import Twin
from codemods.migration.apex.parts.uses import Import, Use
from codemods.program.imports import library_name
from codemods.program.module import Module
from codemods.program.scopes import Try
from codemods.training.flow import rebuilt_call


def edits_for(plan: Plan, group: Group) -> list[Edit]:
    module, edits = group.module, list[Edit]()
    if plan.obstacle:
        return edits
    for statement in dict.fromkeys(item.statement for item in group.imports):
        items = [i for i in group.imports if i.statement is statement and i not in plan.kept]
        if items:
            edits += _swap(module, plan, items)
    for use, twin in plan.to_torch.items():
        edits += _call_twin(module, use, twin)
    for item in plan.to_shim:
        if _is_renamed(module, item):
            edits += [Replace(use.root, "amp_shim") for use in item.uses]
    for guard in group.guards:
        if isinstance(guard.node, Try) and _is_dead(plan, group, guard):
            edits.append(Unwrap(guard.node))
    return edits


def _keeps_name(use: Use, twin: Twin) -> bool:
    """Whether torch's class has the same name, so that only the import needs to change."""
    return use.node is use.root and twin.name.endswith(f".{use.name}")


def _call_twin(module: Module, use: Use, twin: Twin) -> list[Edit]:
    call, name, edits = use.call, use.root.id, list[Edit]()
    assert call is not None
    if not _keeps_name(use, twin):
        torch, edits = library_name(module, "torch", call)
        name = f"{torch}.{twin.name}"
    if twin.dropped:
        return [*edits, Replace(call, rebuilt_call(call, name, drop=twin.dropped, last=twin.added))]
    return [*edits, Replace(use.node, name), *(Append(call, code) for code in twin.added)]


def _swap(module: Module, plan: Plan, items: list[Import]) -> list[Edit]:
    """Take ``items`` out of their import statement, and import what replaces them."""
    statement = items[0].statement
    assert isinstance(statement, ast.Import | ast.ImportFrom)
    moved = [item for item in items if item in plan.to_shim]
    lines = [line for item in items for line in _torch_imports(plan, item)]
    if isinstance(statement, ast.Import):
        lines += [line for item in moved for line in _module_imports(module, item)]
    elif len(moved) == len(statement.names) and moved[0].dotted != "apex":  # Keep its layout.
        return [Replace(statement, module.text(statement).replace("apex", "amp_shim", 1))]
    elif moved:
        origin = f"amp_shim{(statement.module or '').removeprefix('apex')}"
        lines.append(f"from {origin} import {', '.join(n for i in moved for n in _names(i))}")
    code = "\n".join(lines)
    if code and len(items) == len(statement.names):
        return [Replace(statement, code)]
    removals: list[Edit] = [Remove(item.alias) for item in items]
    return [*removals, Insert(statement, code, after=True)] if code else removals


def _torch_imports(plan: Plan, item: Import) -> set[str]:
    twins = ((use, plan.to_torch[use]) for use in item.uses if use in plan.to_torch)
    return {
        f"from torch.{twin.name.rpartition('.')[0]} import {ast.unparse(item.alias)}"
        for use, twin in twins
        if _keeps_name(use, twin)
    }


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


def _is_dead(plan: Plan, group: Group, guard: Guard) -> bool:
    """Whether a ``try`` is only about apex, and either stops anyway or has nothing left to try."""
    node = guard.node
    assert isinstance(node, Try)
    if plan.kept or node.finalbody or not (guard.stops or not (plan.to_shim or group.flags)):
        return False
    ours = {item.alias for item in group.imports}
    return all(
        isinstance(s, ast.Pass) or ours.issuperset(getattr(s, "names", [s])) for s in node.body
    )
