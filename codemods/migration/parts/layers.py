"""Put torch's normalisation layers in place of apex's, where no code can tell them apart.

They compute the same. But scripts and libraries choose initialisation and weight decay by a
layer's class, and apex's classes do not derive from torch's.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import Replace
from codemods.migration.imports.uses import Import
from codemods.migration.obstacle import Obstacle
from codemods.migration.patch import Patch
from codemods.program.module import Module
from codemods.program.names import import_path, qualified
from codemods.program.program import Program, spelled
from codemods.program.project import Project
from codemods.program.scopes import bound_name
from codemods.torch_api import libraries

#: apex's class, and torch's.
CLASSES = {"FusedLayerNorm": "LayerNorm", "SyncBatchNorm": "SyncBatchNorm"}
#: The parameters that come first in both, in their order.
_SHARED = {
    "FusedLayerNorm": "normalized_shape eps elementwise_affine".split(),
    "SyncBatchNorm": "num_features eps momentum affine track_running_stats process_group".split(),
}


def check(item: Import, program: Program, device_type: str) -> None:
    """Raise Obstacle unless each use only makes a layer, and nothing could look at its class."""
    for use in item.uses:
        call, shared = program.call_of(use.node), _SHARED[use.member]
        if call is None:
            raise Obstacle(use.node, f"code can tell apex's {use.member} from torch's here")
        if use.member == "SyncBatchNorm" and device_type == "cpu":
            raise Obstacle(call, "torch's SyncBatchNorm does not synchronise on the CPU")
        is_spread = any(isinstance(value, ast.Starred) for value in call.args)
        if is_spread or call.args[len(shared) :] or any(k.arg not in shared for k in call.keywords):
            raise Obstacle(call, f"this call may pass an option that only apex's {use.member} has")
    project = program.project  # A registry may load any file, so all of them count.
    for name in sorted({use.member for use in item.uses}):
        for module in filter(None, map(project.try_module, project.paths)):
            for node in _looks_at_classes(project, module, name):
                program.add(module)
                raise Obstacle(node, f"this may treat torch's {CLASSES[name]} and apex's apart")


def _looks_at_classes(project: Project, module: Module, name: str) -> Iterator[ast.AST]:
    """Each library that we do not know, and each mention of a class that does not call it."""
    for alias in module.nodes(ast.alias):
        if qualified(project, module, alias) and not libraries.is_known(import_path(module, alias)):
            yield alias
    for node in (*spelled(module, name), *spelled(module, CLASSES[name])):
        if qualified(project, module, node) and not module.call_of(node):
            yield node
    if "Norm" in module.source.text or "Fused" in module.source.text:
        words = ("__class__", "__name__", "_get_name")
        yield from (n for w in words for n in module.named(w) if isinstance(n, ast.Attribute))


def to_torch(item: Import, patch: Patch) -> str:
    """Edit the uses, and give the import that they then need, if any."""
    name, cls = bound_name(item.alias) or "", CLASSES.get(item.alias.name)
    if cls and not any(word in name.lower() for word in ("apex", "fused")):
        return f"from torch.nn import {cls}" + ("" if name == cls else f" as {name}")
    module = patch.program.module(item.alias)
    top = (a for a in module.nodes(ast.alias) if module.statement(a) in module.tree.body)
    known = [alias for alias in top if patch.program.qualified(alias) == "torch.nn"]
    for use in item.uses:
        is_sure = known[:1] == module.bindings("nn", use.node) != []
        is_above = is_sure and known[0].lineno < use.node.lineno
        package = "nn" if is_above else f"{patch.library('torch', use.node)}.nn"
        patch.add(Replace(use.node, f"{package}.{CLASSES[use.member]}"))
    return ""
