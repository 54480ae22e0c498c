"""Point a file's imports of apex's amp at the shim."""

from __future__ import annotations

import ast

from codemods.edits import Insert, Replace, Unwrap
from codemods.migration.imports import folding, guards, probes, unimport
from codemods.migration.imports.uses import AmpFile, member_of_amp
from codemods.migration.patch import Patch
from codemods.program.imports import add_import
from codemods.program.names import import_path, within
from codemods.program.scopes import bound_name

# The submodules of apex.amp whose public names the shim has, all in its one module `amp`.
_FLATTENED = ("apex.amp._amp_state", "apex.amp.amp", "apex.amp.frontend", "apex.amp.handle")
_PROVIDED = frozenset(
    """* _amp_state disable_casts float_function half_function init initialize load_state_dict
    master_params promote_function register_float_function register_half_function
    register_promote_function scale_loss state_dict""".split()
)


def swap_imports(file: AmpFile, patch: Patch) -> None:
    module = file.module
    for alias in file.imports:
        if within(import_path(module, alias), "apex"):
            _swap(file, alias, patch)
    unimport.keep_package(file, patch)
    for use in file.uses:
        _reroute(file, use.node, patch)
        _check_provided(use.node, use.member, patch)
    for guard in guards.guards_of(patch.program, file.imports):
        _update_guard(file, guard, patch)
    folding.fold(probes.for_amp(patch.program, file), patch)


def _update_guard(file: AmpFile, guard: guards.Guard, patch: Patch) -> None:
    program = patch.program
    if not any(within(import_path(file.module, alias), "apex") for alias in guard.imports):
        return
    unimport.note_flags(guard, file, patch)
    if any(alias not in file.imports for alias in guard.imports):
        return
    if call := guards.other_work(program, guard.fallback):
        patch.note(call, "this ran where apex was missing, and now only where amp-shim is missing")
    elif guards.stops(program, guard.fallback) and not guards.is_needed(
        program, guard, file.imports
    ):
        patch.add(Unwrap(guard.node))
    else:
        guards.reword_for_shim(guard, patch)


def _swap(file: AmpFile, alias: ast.alias, patch: Patch) -> None:
    module = file.module
    statement = module.statement(alias)
    code = _shim_import(statement, alias)
    name = bound_name(alias) or ""
    is_unused = not any(node.id == name for node in module.nodes(ast.Name))
    guard = guards.guard_of(patch.program, alias)
    _check_provided(alias, member_of_amp(import_path(module, alias)) or "", patch)
    if alias.name == "apex" and is_unused:
        if not (guard and guards.keeps_for_other_work(guard, patch)):
            patch.remove(alias)
    elif guard and any(other not in file.imports for other in guard.imports):
        # Another import of this `try` may fail, and must not take amp with it.
        patch.add(Insert(guard.node, code))
        patch.remove(alias)
        guards.drop_stand_ins(guard, name, patch)
    elif len(getattr(statement, "names", ())) == 1:
        patch.add(Replace(statement, code))
    else:
        patch.add(Insert(statement, code))
        patch.remove(alias)


def _shim_import(statement: ast.stmt, alias: ast.alias) -> str:
    name = ast.unparse(alias)
    if not isinstance(statement, ast.ImportFrom):
        if alias.asname and alias.name == "apex.amp._amp_state":
            return f"from amp_shim.amp import _amp_state as {alias.asname}"
        return f"import amp_shim as {bound_name(alias)}"
    if statement.module == "apex":
        return f"from amp_shim import {'amp' if name == '*' else name}"
    origin = "apex.amp" if statement.module in _FLATTENED else statement.module or ""
    return f"from {origin.replace('apex', 'amp_shim', 1)} import {name}"


def _reroute(file: AmpFile, node: ast.expr, patch: Patch) -> None:
    """Give amp an import of its own where it comes from a package that other code still needs."""
    module = file.module
    while isinstance(node, ast.Attribute) and patch.program.qualified(node.value) != "apex":
        node = node.value
    if patch.program.qualified(node) != "apex.amp":
        return
    if isinstance(node, ast.Name):
        stars = module.index.top.bindings.get("*", [])
        stays = any(patch.program.qualified(a) == "apex" and a not in file.imports for a in stars)
        if stays and not module.bindings(node.id, node):
            patch.add(add_import(module, "from amp_shim import amp", file.uses[0].node))
    elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        is_swapped = set(module.bindings(node.value.id, node)).issubset(file.imports)
        if not is_swapped:
            patch.add(Replace(node.value, patch.library("amp_shim", node)))


def _check_provided(node: ast.AST, member: str, patch: Patch) -> None:
    if member and member.partition(".")[0] not in _PROVIDED:
        patch.unsolved(node, f"amp_shim has no `{member}`, which was internal to apex; replace it")
