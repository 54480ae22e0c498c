"""Point a file's imports of apex at the shim."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping

from codemods.edits import Insert, Replace
from codemods.migration.imports import catalogue, folding, guards, probes, unimport
from codemods.migration.imports.catalogue import AMP, is_amp
from codemods.migration.imports.uses import AmpFile, Import, apex_imports, member_of_amp
from codemods.migration.patch import Patch
from codemods.program.imports import add_import
from codemods.program.scopes import bound_name
from codemods.program.syntax import last_name, parts, root

# The submodules of apex.amp whose public names the shim has, all in its one module `amp`.
_FLATTENED = re.compile(r"(?<=^apex\.amp)\.(?:_amp_state|amp|frontend|handle)$")


def swap_imports(file: AmpFile, patch: Patch) -> None:
    """Swap those of amp. APEX004 sees to the other parts."""
    program, module = patch.program, file.module
    found = apex_imports(program.project, module)
    items = [item for item in found if item.alias in file.imports or _can_go_whole(item, patch)]
    swapped = [*file.imports, *(item.alias for item in items)]
    replace_imports({item: _swap(item, swapped, patch) for item in items}, patch)
    unimport.keep_package([a for a in file.shared_imports if a not in swapped], patch)
    for use in file.uses:
        _reroute(file, use.node, swapped, patch)
        _check_provided(use.node, use.member, patch)
    for guard in guards.guards_of(program, (item.alias for item in items)):
        unimport.note_flags(guard, file, patch)
        if any(alias not in swapped for alias in guard.imports):
            continue
        if call := guards.other_work(program, guard.fallback):
            message = "this ran where apex was missing, and now only where amp-shim is missing"
            patch.note(call, message)
        else:
            guards.adapt_to_shim(guard, swapped, patch)
    folding.fold(probes.for_amp(program, file), patch)


def _can_go_whole(item: Import, patch: Patch) -> bool:
    """An unguarded ``import apex`` that serves amp, and otherwise only what the shim has too."""
    is_covered = bool(item.gaps and item.parts) and all(map(is_amp, item.gaps))
    return item.binds_package and is_covered and not guards.guard_of(patch.program, item.alias)


def _swap(item: Import, swapped: list[ast.alias], patch: Patch) -> str:
    """The import that goes in its place, if any."""
    guard = guards.guard_of(patch.program, item.alias)
    _check_provided(item.alias, member_of_amp(item.dotted) or "", patch)
    if item.alias.name == "apex" and not item.uses:
        return "import apex" if guard and guards.keeps_for_other_work(guard, patch) else ""
    if guard and any(other not in swapped for other in guard.imports):
        # Another import of this `try` may fail, and must not take amp with it.
        patch.add(Insert(guard.node, shim_import(item, patch)))
        guards.drop_stand_ins(guard, bound_name(item.alias) or "", patch)
        return ""
    return shim_import(item, patch)


def shim_import(item: Import, patch: Patch) -> str:
    """The import that gives the same variable the shim's counterpart."""
    name, dotted = bound_name(item.alias), item.dotted
    if item.binds_package:
        for use in item.uses:  # The package of a clone is `apex.apex`.
            found = (n for n in parts(use.node) if patch.program.qualified(n) == "apex")
            if isinstance(package := next(found, None), ast.Attribute):
                patch.add(Replace(package, name or ""))
        return f"import amp_shim as {name}"
    if name == "*" and dotted == "apex":  # The shim's star gives the names of amp instead.
        names = sorted({last_name(root(use.node)) for use in item.uses})
        return f"from amp_shim import {', '.join(names) or 'amp'}"
    if isinstance(item.statement, ast.Import) and dotted != f"{AMP}._amp_state":
        return f"import amp_shim{'' if is_amp(dotted) else dotted.removeprefix('apex')} as {name}"
    origin, last = (dotted, "*") if name == "*" else dotted.rsplit(".", 1)
    origin = _FLATTENED.sub("", origin).replace("apex", "amp_shim", 1)
    return f"from {origin} import {last}" + ("" if name == last else f" as {name}")


def replace_imports(lines: Mapping[Import, str], patch: Patch) -> None:
    """Take names out of their import statements, and put other imports, or none, in their place."""
    for statement in dict.fromkeys(item.statement for item in lines):
        assert isinstance(statement, ast.Import | ast.ImportFrom)
        own = {item: line for item, line in lines.items() if item.statement is statement}
        code = "\n".join(dict.fromkeys(filter(None, own.values())))
        if not code or len(own) < len(statement.names):
            patch.add(*([Insert(statement, code)] if code else []))
            for item in own:
                patch.remove(item.alias)
            continue
        text = patch.program.module(statement).text(statement)
        renamed = text.replace("apex", "amp_shim", 1)
        origin = renamed.partition(" import")[0]
        keeps_layout = all(
            line == f"{origin} import {ast.unparse(item.alias)}" for item, line in own.items()
        )
        if code != text:
            patch.add(Replace(statement, renamed if keeps_layout else code))


def _reroute(file: AmpFile, node: ast.expr, swapped: list[ast.alias], patch: Patch) -> None:
    """Give amp an import of its own where it comes from a package that other code still needs."""
    module, meaning = file.module, patch.program.qualified
    while isinstance(node, ast.Attribute) and meaning(node.value) != "apex":
        node = node.value
    if meaning(node) != AMP:
        return
    if isinstance(node, ast.Name):
        stars = module.index.top.bindings.get("*", [])
        stays = any(meaning(alias) == "apex" and alias not in swapped for alias in stars)
        if stays and not module.bindings(node.id, node):
            patch.add(add_import(module, "from amp_shim import amp", file.uses[0].node))
    elif isinstance(node, ast.Attribute):
        start = root(node)
        if meaning(start) == "apex" and set(module.bindings(last_name(start), node)) - {*swapped}:
            patch.add(Replace(node.value, patch.library("amp_shim", node)))


def _check_provided(node: ast.AST, member: str, patch: Patch) -> None:
    if member and member.partition(".")[0] not in catalogue.AMP_NAMES:
        patch.unsolved(node, f"amp_shim has no `{member}`, which was internal to apex; replace it")
