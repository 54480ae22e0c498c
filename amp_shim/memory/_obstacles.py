"""The reasons for which a block cannot run twice, whatever is put back."""

import random

import torch
from torch import nn

from amp_shim.memory import _private
from amp_shim.memory._reach import Reach, names_in

_COLLECTIVES = ("all_reduce", "all_gather", "all_to_all", "reduce_scatter", "barrier")
_TRANSFORMS = {"vjp", "jacrev", "hessian", "grad_and_value"}
_BY_NAME = {
    # What autograd saved in an earlier call then changes with it, and a recomputed tensor does not.
    "data =": "it assigns to .data",
    "backward": "it calls backward",
    "register_hook": "it registers hooks on tensors",
}


def obstacle(block: nn.Module, reach: Reach) -> str | None:
    if reach.irreversible:
        return f"it refers to {reach.irreversible}, which cannot be put back as it was"
    if names := reach.names & _BY_NAME.keys():
        return _BY_NAME[min(names)]
    if uses_transforms(reach):
        return "it takes gradients with torch.func"
    if _has_other_ranks() and _communicates(reach):
        return "it exchanges tensors with other ranks"
    if _private.is_replica(block) and _draws(reach):
        return "DataParallel's threads draw from one random generator"
    return next(filter(None, map(_obstacle_in, reach.modules)), None)


def uses_transforms(reach: Reach) -> bool:
    """These refuse to run under any hooks for saved tensors."""
    if not _TRANSFORMS.isdisjoint(reach.names) or {"func", "grad"} <= reach.names:
        return True
    return any(each.get("grad") is torch.func.grad for each in reach.namespaces.values())


def _obstacle_in(module: nn.Module) -> str | None:
    if isinstance(module, torch.jit.ScriptModule):
        return "TorchScript keeps its state out of sight"
    if isinstance(module, nn.RNNBase) and not all(each.is_cpu for each in module.parameters()):
        return "cuDNN's recurrent layers keep their random state out of sight"
    if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
        return "its lazy layers have yet to make their weights"
    for hook in _private.forward_hooks(module):
        if hasattr(hook, "__code__") and {"print", "open"} & names_in(hook.__code__)[1]:
            return f"its hook {hook.__name__} would write its output twice"
    return None


def _has_other_ranks() -> bool:
    distributed = torch.distributed
    started = distributed.is_available() and distributed.is_initialized()
    return started and distributed.get_world_size() > 1


def _communicates(reach: Reach) -> bool:
    """A rank that chose otherwise, for a hook of its own, would leave the others waiting."""
    classes = {cls.__name__ for module in reach.modules for cls in type(module).__mro__}
    return "SyncBatchNorm" in classes or any(name.startswith(_COLLECTIVES) for name in reach.names)


def _draws(reach: Reach) -> bool:
    kinds = set(map(type, reach.holders))
    generators = {kind.__name__ for kind in kinds} & {"RandomState", "Generator"}
    return "random" in reach.names or random.Random in kinds or bool(generators)
