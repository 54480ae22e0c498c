"""Decide what becomes of a group of apex imports."""

from __future__ import annotations

import ast
import re
from functools import partial

from codemods.findings import Options
from codemods.migration.apex.parts import catalogue
from codemods.migration.apex.parts.guards import Group
from codemods.migration.apex.parts.twins import Twin, twin_of
from codemods.migration.apex.parts.uses import Import, Use, apex_imports, is_amp
from codemods.program.exports import is_used_outside
from codemods.program.module import Module
from codemods.program.names import qualified
from codemods.training.conditions import tests

_KERNELS = r"\._dummy_overflow_buf|self\.multi_tensor_"
_PROBE = r"""apex["']\s+(?:not\s+)?in\s+sys\.modules|modules(?:\[|\.get\()["']apex"""


class Plan:
    def __init__(self) -> None:
        #: The imports that nothing reads.
        self.unused: list[Import] = []
        self.to_torch: dict[Use, Twin] = {}
        self.to_shim: list[Import] = []
        #: The imports that stay on apex.
        self.kept: list[Import] = []
        #: Why nothing is changed although there is a replacement.
        self.obstacle = ""


def is_settled(group: Group) -> bool:
    """Whether the code already does the right thing both with a current apex and without one."""
    if group.has_fallback and not group.uses_removed_part:
        return True
    # A guard that only sets a flag asks whether apex is there, and gets a true answer.
    is_probe = bool(group.flags) and not any(item.uses for item in group.imports)
    return is_probe and not any(item.parts for item in group.imports)


def plan(group: Group, options: Options) -> Plan:
    result = Plan()
    for item in group.imports:
        _assign(result, group, item, options)
    result.obstacle = _obstacle(result, group, options)
    return result


def _assign(result: Plan, group: Group, item: Import, options: Options) -> None:
    module = group.module
    if any(map(is_amp, item.gaps)) or (item.uses and item.gaps):
        result.kept.append(item)
        return
    # Asked last and only where it decides, because it reads the whole project.
    is_shared = partial(is_used_outside, module.project, module, item.alias)
    if _is_unused(group, item) and not is_shared():
        result.unused.append(item)
    elif item.gaps or (item.dotted == "apex" and (not item.parts or is_shared())):
        result.kept.append(item)
    elif (twins := _twins(group, item, options)) and not is_shared():
        result.to_torch |= twins
    else:
        result.to_shim.append(item)


def _is_unused(group: Group, item: Import) -> bool:
    """An import that nothing reads may still be there to fail, for a flag or for a caller."""
    module = group.module
    if item.uses or item.alias.name == "*":
        return False
    if group.flags:
        return not item.parts and any(other.parts for other in group.imports)
    if module.function(item.alias) and not any(guard.stops for guard in group.guards):
        return False
    return not any(other.uses and _needs_apex(other) for other in apex_imports(module))


def _needs_apex(item: Import) -> bool:
    return not all(map(is_amp, item.gaps))


def _twins(group: Group, item: Import, options: Options) -> dict[Use, Twin]:
    """torch's class for every use, or nothing. A soft guard keeps an import, which can fail."""
    module = group.module
    if options.to == "shim" or group.soft_guards or item.alias.name == "*":
        return {}
    twins = {}
    for use in item.uses:
        twin = twin_of(module, use, options)
        bindings = module.bindings(use.root.id, use.root)
        ours = {other.alias for other in group.imports if other.dotted == item.dotted}
        if twin is None or use.call is None or not ours.issuperset(bindings):
            return {}
        if twin.dropped and "#" in module.text(use.call):
            return {}
        twins[use] = twin
    return twins


def _obstacle(result: Plan, group: Group, options: Options) -> str:
    module = group.module
    if any(is_amp(gap) for item in result.kept for gap in item.gaps):
        return "replace apex.amp first"
    if re.search(_PROBE, module.source.text):
        return "this file looks for apex in sys.modules, so remove that test first"
    if _needs_kernels(group):
        return "this file also works with the optimizer's kernels, which only apex has"
    if any(item.binds_package for item in result.to_shim) and _is_taken(module, group):
        return "the name amp_shim means something else here"
    if result.to_shim and not options.supports(2, 4) and not group.uses_removed_part:
        return "amp_shim needs torch 2.4, which is newer than the target"
    if not group.soft_guards:
        return ""
    if result.kept:
        return f"its guard also covers {result.kept[0].dotted}, which stays on apex"
    if result.to_shim and (gap := _gap_behind_flag(group)):
        return f"its guard may also switch on {gap}, which has no replacement"
    uses = [use for item in result.to_shim for use in item.uses]
    is_optional = uses and all(any(tests(module, use.node)) for use in uses)
    if is_optional and not group.flags and not group.uses_removed_part:
        return "it is optional and still ships with apex, so change the import only to do without"
    return ""


def _needs_kernels(group: Group) -> bool:
    """Subclasses call the kernels, and contrib's FP16_Optimizer passes them extra arguments."""
    module = group.module
    if not any("optimizers" in part for item in group.imports for part in item.parts):
        return False
    wraps = any("FP16_Optimizer" in gap for item in apex_imports(module) for gap in item.gaps)
    return wraps or bool(re.search(_KERNELS, module.source.text))


def _is_taken(module: Module, group: Group) -> bool:
    """Whether ``import amp_shim.x`` would replace or shadow a variable that is in use."""
    for item in group.imports:
        scope = module.scope(item.alias)
        for at in (item.alias, *(use.root for use in item.uses)):
            if any(qualified(module, b) != "amp_shim" for b in module.bindings("amp_shim", at)):
                return True
        reads = (node for node in module.nodes(ast.Name) if node.id == "amp_shim")
        if scope.parent and any(module.contains(scope.node, node) for node in reads):
            return True
    return False


def _gap_behind_flag(group: Group) -> str | None:
    """A part with no replacement that is imported in a file that reads one of the guard's flags."""
    project, ours = group.module.project, {item.alias for item in group.imports}
    paths = {
        path
        for flag in group.flags
        for path in project.search(catalogue.MENTION)
        if re.search(rf"{re.escape(flag)}\b", project.source(path).text)
    }
    for path in sorted({group.module.path, *paths}):
        other = project.try_module(path)
        for item in apex_imports(other) if other else ():
            if item.alias not in ours and item.uses and _needs_apex(item):
                return item.gaps[0]
    return None
