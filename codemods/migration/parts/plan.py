"""Decide what becomes of some tied imports of apex's other parts, and make the edits."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from pathlib import Path

from codemods.findings import Options
from codemods.migration.imports import catalogue, guards, probes
from codemods.migration.imports.catalogue import is_amp
from codemods.migration.imports.tied import TiedImports, imports_by_name, tied_imports
from codemods.migration.imports.to_shim import replace_imports, shim_import
from codemods.migration.imports.uses import Import, apex_imports
from codemods.migration.obstacle import Obstacle
from codemods.migration.parts import layers
from codemods.migration.patch import Patch
from codemods.program import conditions
from codemods.program.exports import is_used_outside
from codemods.program.program import Program
from codemods.program.project import Project
from codemods.program.syntax import is_load, last_name, root


@dataclass
class Plan:
    tied: TiedImports
    #: The imports that nothing reads.
    unused: list[Import] = field(default_factory=list)
    to_torch: list[Import] = field(default_factory=list)
    #: Each with what keeps a layer from torch, if that was looked into.
    to_shim: dict[Import, Obstacle | None] = field(default_factory=dict)
    #: The imports that stay on apex.
    kept: list[Import] = field(default_factory=list)


def needs_apex(project: Project, path: Path) -> bool:
    """Whether a file takes something from apex, and has no fallback for it."""
    program, module = Program(project, [path]), project.try_module(path)
    if module is None:
        return "apex" in project.source(path).text
    found = list(tied_imports(program, program.add(module)))
    gaps = (gap for tied in found for item in tied.imports for gap in item.gaps)
    if any(imports_by_name(program, module)) or any(map(is_amp, gaps)):
        return True
    return not all(tied.is_settled for tied in found)


def plan(tied: TiedImports, options: Options) -> Plan:
    result = Plan(tied)
    may_use_torch = options.fixing and options.to != "shim"
    for item in tied.imports:
        is_layer = bool(item.uses) and all(use.member in layers.CLASSES for use in item.uses)
        if any(map(is_amp, item.gaps)) or (item.uses and item.gaps):
            result.kept.append(item)
        elif _is_unused(tied, item):
            result.unused.append(item)
        elif item.gaps or (item.dotted == "apex" and (not item.parts or _is_shared(tied, item))):
            result.kept.append(item)
        elif not (is_layer and may_use_torch):
            result.to_shim[item] = None
        else:
            try:
                _check_variable(tied, item)
                layers.check(item, tied.program, options.device_type)
                result.to_torch.append(item)
            except Obstacle as obstacle:
                result.to_shim[item] = obstacle
    return result


def _is_shared(tied: TiedImports, item: Import) -> bool:
    """Whether another file may take from this one what it imports."""
    project, module = tied.program.project, tied.module
    if item.alias.name != "*":
        return is_used_outside(project, module, item.alias)
    names = {*catalogue.PROVIDED.get(item.dotted, ()), *catalogue.STAR_GAPS}
    importers = map(project.try_module, project.importers_of(module.path))
    return module.path.stem == "__init__" or any(
        other is None or any(name in other.source.text for name in names) for other in importers
    )


def _is_unused(tied: TiedImports, item: Import) -> bool:
    """An import that nothing reads may still be there to fail, for a flag or for a caller."""
    module = tied.module
    if item.uses or (item.alias.name == "*" and not _binds_nothing_else(tied, item)):
        return False
    if module.function(item.alias) and not tied.guards:
        return False
    if any(map(_needs_apex, apex_imports(tied.program.project, module))):
        return False
    if tied.flags and not any(other.parts for other in tied.imports):
        return False
    return not _is_shared(tied, item)


def _binds_nothing_else(tied: TiedImports, item: Import) -> bool:
    """Besides its own names, a star import of apex gives the ``torch`` that apex imported."""
    reads = (node for node in tied.module.named("torch") if isinstance(node, ast.Name))
    is_bound = all(tied.module.bindings("torch", node) for node in reads)
    return item.dotted in catalogue.PROVIDED and (is_bound or item.dotted == "apex.fp16_utils")


def _needs_apex(item: Import) -> bool:
    return bool(item.uses) and not all(map(is_amp, item.gaps))


def _check_variable(tied: TiedImports, item: Import) -> None:
    """Raises Obstacle unless the imported name is this file's alone, and always apex's."""
    module, handlers = tied.module, [h for guard in tied.guards for h in guard.handlers]
    if _is_shared(tied, item):
        raise Obstacle(item.alias, f"other code may take {item.dotted} from here")
    for start in (root(use.node) for use in item.uses):
        for node in module.bindings(last_name(start), start):
            if node is not item.alias and not any(module.contains(h, node) for h in handlers):
                raise Obstacle(node, f"`{last_name(start)}` is bound in several places")
    for guard in tied.soft_guards:
        if guards.is_needed(tied.program, guard, tied.aliases):
            raise Obstacle(guard.node, f"the guard of {item.dotted} catches more than its import")


def why_unchanged(result: Plan, options: Options) -> str:
    """Why nothing is changed although there is a replacement, or else nothing."""
    tied, program = result.tied, result.tied.program
    if any(is_amp(gap) for item in result.kept for gap in item.gaps):
        return "replace apex.amp first"
    if result.kept and probes.in_module(program, tied.module):
        return "this file tests whether apex is there, and still needs it"
    if result.to_shim and not options.supports(2, 4) and not tied.uses_removed_part:
        return "amp_shim needs torch 2.4, which is newer than the target"
    if any(guards.other_work(program, guard.fallback) for guard in tied.guards):
        return "its guard does other work when apex is missing, so move that out first"
    if not tied.soft_guards:
        is_stuck = len(result.kept) == len(tied.imports)
        other = (*result.kept[0].gaps, "other code")[0] if is_stuck else ""
        return other and f"the same import also serves {other}"
    if result.kept:
        return f"its guard also covers {result.kept[0].dotted}, which stays on apex"
    if gap := _gap_behind_flag(tied):
        return f"its guard may also switch on {gap}, which has no replacement"
    uses = [use for item in result.to_shim for use in item.uses]
    is_optional = uses and all(any(conditions.branches(program, use.node)) for use in uses)
    if is_optional and not tied.flags and not tied.uses_removed_part:
        return "it is optional and still ships with apex, so change the import only to do without"
    return ""


def _gap_behind_flag(tied: TiedImports) -> str | None:
    """A part with no replacement that is imported in a file that reads one of the guard's flags."""
    program = tied.program
    readers = (node for flag in sorted(tied.flags) for node in program.named(flag) if is_load(node))
    for module in dict.fromkeys([tied.module, *map(program.module, readers)]):
        for item in apex_imports(program.project, module):
            if item.alias not in tied.aliases and _needs_apex(item):
                return item.gaps[0]
    return None


def carry_out(result: Plan, patch: Patch) -> None:
    tied = result.tied
    lines = dict.fromkeys(result.unused, "")
    lines |= {item: layers.to_torch(item, patch) for item in result.to_torch}
    lines |= {item: shim_import(item, patch) for item in result.to_shim}
    replace_imports(lines, patch)
    for guard in () if result.kept else tied.guards:
        on_shim = any(item.alias in guard.imports for item in result.to_shim)
        if on_shim:
            guards.adapt_to_shim(guard, tied.aliases, patch)
        elif not guards.is_needed(patch.program, guard, tied.aliases):
            guards.remove(guard, patch)
        if guard in tied.soft_guards and (on_shim or result.to_torch or tied.flags):
            where = " wherever amp-shim is installed" if on_shim else ""
            message = f"the code now takes the path for an installed apex{where}"
            patch.note(guard.node, f"{message}, not the one without")
