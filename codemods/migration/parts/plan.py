"""Decide what becomes of a group of apex imports."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from codemods.findings import Options
from codemods.migration.imports import guards, probes
from codemods.migration.parts import catalogue, normalization
from codemods.migration.parts.arguments import Replacement
from codemods.migration.parts.groups import Group, groups
from codemods.migration.parts.replacements import replacement
from codemods.migration.parts.uses import Import, Use, apex_imports, is_amp, uses_in
from codemods.program import conditions
from codemods.program.exports import is_used_outside
from codemods.program.program import Program, closure
from codemods.program.project import Project
from codemods.program.syntax import argument, is_load
from codemods.training.obstacle import Obstacle

_KERNELS = ("_dummy_overflow_buf", "multi_tensor_adam", "multi_tensor_lamb", "multi_tensor_sgd")


@dataclass
class Plan:
    group: Group
    #: The imports that nothing reads.
    unused: list[Import] = field(default_factory=list)
    to_torch: dict[Import, dict[Use, Replacement]] = field(default_factory=dict)
    #: Each with what keeps it from torch, if that was looked into.
    to_shim: dict[Import, Obstacle | None] = field(default_factory=dict)
    #: The imports that stay on apex.
    kept: list[Import] = field(default_factory=list)
    #: Why nothing is changed although there is a replacement.
    obstacle: str = ""
    #: Plans for other imports of a class, which must be carried out with this one.
    partners: list[Plan] = field(default_factory=list)


def is_settled(group: Group) -> bool:
    """Whether the code already does the right thing both with a current apex and without one."""
    return group.is_probe or (group.has_fallback and not group.uses_removed_part)


def does_without_apex(project: Project, path: Path) -> bool:
    """Whether a file that imports apex has a fallback for all that it takes from it."""
    program, module = Program(project, [path]), project.try_module(path)
    found = list(groups(program, program.add(module))) if module else []
    gaps = (gap for group in found for item in group.imports for gap in item.gaps)
    return bool(found) and all(map(is_settled, found)) and not any(map(is_amp, gaps))


def plan(group: Group, options: Options) -> Plan:
    result = _plan_alone(group, options)
    for item in list(result.to_torch):
        try:
            result.partners += _partners(group, item, options)
        except Obstacle as obstacle:
            del result.to_torch[item]
            result.to_shim[item] = obstacle
    result.obstacle = _obstacle(result, options)
    return result


def _plan_alone(group: Group, options: Options) -> Plan:
    result = Plan(group)
    for item in group.imports:
        if any(map(is_amp, item.gaps)) or (item.uses and item.gaps):
            result.kept.append(item)
        elif _is_unused(group, item):
            result.unused.append(item)
        elif item.gaps or (item.dotted == "apex" and (not item.parts or is_shared(group, item))):
            result.kept.append(item)
        elif options.to == "shim" or not options.fixing:
            result.to_shim[item] = None
        else:
            try:
                result.to_torch[item] = _replacements(group, item, options)
            except Obstacle as obstacle:
                result.to_shim[item] = obstacle
    return result


def is_shared(group: Group, item: Import) -> bool:
    """Whether another file may take from this one what it imports."""
    program, module = group.program, group.module
    if item.alias.name != "*":
        return is_used_outside(program.project, module, item.alias)
    names = {*catalogue.PROVIDED.get(item.dotted, ()), *catalogue.STAR_GAPS}
    importers = (program.project.try_module(p) for p in program.project.importers_of(module.path))
    return module.path.stem == "__init__" or any(
        other is None or any(name in other.source.text for name in names) for other in importers
    )


def _is_unused(group: Group, item: Import) -> bool:
    """An import that nothing reads may still be there to fail, for a flag or for a caller."""
    program, module = group.program, group.module
    if item.uses or (item.alias.name == "*" and not _binds_nothing_else(group, item)):
        return False
    if module.function(item.alias) and not group.guards:
        return False
    if any(other.uses and _needs_apex(other) for other in apex_imports(program, module)):
        return False
    if group.flags and not any(other.parts for other in group.imports):
        return False
    return not is_shared(group, item)


def _binds_nothing_else(group: Group, item: Import) -> bool:
    """Besides its own names, a star import of apex gives the ``torch`` that apex imported."""
    reads = (node for node in group.module.named("torch") if isinstance(node, ast.Name))
    is_bound = all(group.module.bindings("torch", node) for node in reads)
    return item.dotted in catalogue.PROVIDED and (is_bound or item.dotted == "apex.fp16_utils")


def _needs_apex(item: Import) -> bool:
    return not all(map(is_amp, item.gaps))


def _replacements(group: Group, item: Import, options: Options) -> dict[Use, Replacement]:
    """Raises Obstacle unless torch has something for every use."""
    program, module = group.program, group.module
    if not item.uses and item.dotted.rpartition(".")[2] not in normalization.CLASSES:
        raise Obstacle(item.alias, f"other code may take {item.dotted} from here")
    found = {use: replacement(use, program, options) for use in item.uses}
    for use in found:
        for node in module.bindings(use.root.id, use.root):
            is_ours = any(o.alias is node and o.dotted == item.dotted for o in group.imports)
            handlers = (h for guard in group.guards for h in guard.handlers)
            if not is_ours and not any(module.contains(h, node) for h in handlers):
                raise Obstacle(node, f"`{use.root.id}` is sometimes apex's and sometimes not")
    for guard in group.soft_guards:
        if guards.is_needed(program, guard, group.aliases):
            raise Obstacle(guard.node, f"the guard of {item.dotted} catches more than its import")
    if is_shared(group, item):
        _check_other_files(group, item, options)
    return found


def _check_other_files(group: Group, item: Import, options: Options) -> None:
    """They keep their calls as they are, so torch's class must take the same arguments."""
    name = item.dotted.rpartition(".")[2]
    if name not in normalization.CLASSES or not (uses := uses_in(group.program, name)):
        raise Obstacle(item.alias, f"other code may take {item.dotted} from here")
    for use in uses:
        if replacement(use, group.program, options).dropped:
            raise Obstacle(use.node, "this call has an option of apex's, and another file's import")


def _partners(group: Group, item: Import, options: Options) -> Iterator[Plan]:
    """Where code tests for a class of layer, all its imports go to torch or none does."""
    program = group.program
    names = {use.name for use in item.uses} | {item.dotted.rpartition(".")[2]}
    for name in sorted(names & normalization.CLASSES.keys()):
        uses = uses_in(program, name)
        if all(use.call for use in uses):
            continue
        others = [*uses, *uses_in(program, "convert_syncbn_model" if "Batch" in name else name)]
        for use in others:
            if program.qualified(use.node).startswith("amp_shim") or use.name != name:
                raise Obstacle(use.node, "this makes or tests amp_shim's class of that layer")
        for other in (g for module in program.mentioning(name) for g in groups(program, module)):
            wanted = [i for i in other.imports if any(p.endswith(f".{name}") for p in i.parts)]
            if other != group and wanted:
                yield _partner(other, wanted, options)


def _partner(group: Group, wanted: list[Import], options: Options) -> Plan:
    result = _plan_alone(group, options)
    is_fixed = is_settled(group) or group.module.path not in group.program.project.targets
    for item in wanted:
        goes = item in result.to_torch or item in result.unused
        if is_fixed or not goes or _obstacle(result, options):
            reason = f"code tests for {item.dotted}, and this import of it cannot go to torch"
            raise result.to_shim.get(item) or Obstacle(item.alias, reason)
    return result


def _obstacle(result: Plan, options: Options) -> str:
    group = result.group
    program = group.program
    if any(is_amp(gap) for item in result.kept for gap in item.gaps):
        return "replace apex.amp first"
    if result.kept and probes.in_module(program, group.module):
        return "this file tests whether apex is there, and still needs it"
    if _needs_kernels(group):
        return "this file also works with the optimizer's kernels, which only apex has"
    if any(item.binds_package for item in result.to_shim) and _is_taken(group):
        return "the name amp_shim means something else here"
    if result.to_shim and not options.supports(2, 4) and not group.uses_removed_part:
        return "amp_shim needs torch 2.4, which is newer than the target"
    if any(guards.other_work(program, guard.fallback) for guard in group.guards):
        return "its guard does other work when apex is missing, so move that out first"
    if not group.soft_guards:
        return ""
    if result.kept:
        return f"its guard also covers {result.kept[0].dotted}, which stays on apex"
    if gap := _gap_behind_flag(group):
        return f"its guard may also switch on {gap}, which has no replacement"
    uses = [use for item in result.to_shim for use in item.uses]
    is_optional = uses and all(any(conditions.branches(program, use.node)) for use in uses)
    if is_optional and not group.flags and not group.uses_removed_part:
        return "it is optional and still ships with apex, so change the import only to do without"
    return ""


def _needs_kernels(group: Group) -> bool:
    """Subclasses call the kernels, and wrappers of the early FusedAdam pass it gradients."""
    if not any("optimizers" in part for item in group.imports for part in item.parts):
        return False
    steps = filter(None, map(group.module.call_of, group.module.named("step")))
    passes_gradients = any(argument(step, "grads") or argument(step, "scale") for step in steps)
    return passes_gradients or any(map(group.module.named, _KERNELS))


def _is_taken(group: Group) -> bool:
    """Whether ``import amp_shim.x`` would replace or shadow a variable that is in use."""
    program, module = group.program, group.module
    for item in group.imports:
        scope = module.scope(item.alias)
        for at in (item.alias, *(use.root for use in item.uses)):
            if any(program.qualified(b) != "amp_shim" for b in module.bindings("amp_shim", at)):
                return True
        if scope.parent and any(module.contains(scope.node, n) for n in module.named("amp_shim")):
            return True
    return False


def _gap_behind_flag(group: Group) -> str | None:
    """A part with no replacement that is imported in a file that reads one of the guard's flags."""
    program = group.program
    readers = (
        node for flag in sorted(group.flags) for node in program.named(flag) if is_load(node)
    )
    for module in dict.fromkeys([group.module, *map(program.module, readers)]):
        for item in apex_imports(program, module):
            if item.alias not in group.aliases and item.uses and _needs_apex(item):
                return item.gaps[0]
    return None


def program_for(program: Program) -> Program:
    """With every file that can make or test the same class of layer as the given one."""
    project = program.project
    [seed] = program.seeds
    words = [word for word in normalization.CLASSES if word in project.source(seed).text]

    def related(path: Path) -> list[Path]:
        texts = Program(project, [path]).texts
        return [other for other in texts if any(word in texts[other] for word in words)]

    return Program(project, closure([seed], related)) if words else program
