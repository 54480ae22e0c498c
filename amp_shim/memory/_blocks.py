"""Chooses the modules to recompute: those of a kind that is repeated, or is called repeatedly."""

import inspect
import itertools
import weakref
from collections import Counter
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.utils import parametrize

_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


@dataclass
class Candidate:
    """A module that is a block, or becomes one if a pass calls its kind twice."""

    name: str
    kind: object
    is_block: bool


# Every module seen so far. Nothing is kept on the modules, so that their pickles do not change.
_candidates: weakref.WeakKeyDictionary[nn.Module, Candidate | None] = weakref.WeakKeyDictionary()


def candidate(module: nn.Module) -> Candidate | None:
    try:
        return _candidates[module]
    except KeyError:
        _survey(module)
        return _candidates[module]
    except TypeError:  # It defines __eq__ and no hash, so it cannot be part of another module.
        return None


def _survey(model: nn.Module) -> None:
    modules = list(model.modules())
    for module in modules:
        _candidates.setdefault(module, None)
    # FSDP gathers and frees weights around each call, and must see each call once.
    if not any(map(_is_sharded, modules)):
        listed = {type(a) for each in modules for a, b in _neighbours(each) if type(a) is type(b)}
        _choose(model, type(model).__name__, Counter(map(_kind, modules)), listed)


def _choose(
    module: nn.Module, name: str, kinds: Counter[object], listed: set[type[nn.Module]]
) -> bool:
    """Take the outermost repeated modules that are no stages. Tells whether there are any."""
    eligible = _has_work_inside(module, listed)
    if eligible and kinds[_kind(module)] > 1 and not _is_stage(module, kinds.total()):
        _candidates[module] = Candidate(name, _kind(module), is_block=True)
        return True
    children = module.named_children()
    found = [_choose(child, f"{name}.{key}", kinds, listed) for key, child in children]
    if eligible and not any(found) and _candidates[module] is None:  # It may be in another model.
        _candidates[module] = Candidate(name, _kind(module), is_block=False)
    return any(found)


def _kind(module: nn.Module) -> object:
    if type(module) is nn.Sequential:
        return tuple(map(type, module))
    return type(module)


def _forward(module: nn.Module) -> object:
    return inspect.getattr_static(type(module), "forward")  # A scripted class raises if asked.


def _neighbours(module: nn.Module) -> list[tuple[nn.Module, nn.Module]]:
    return list(itertools.pairwise(module.children())) if isinstance(module, _LISTS) else []


def _has_work_inside(module: nn.Module, listed: set[type[nn.Module]]) -> bool:
    """A single layer keeps little but its input, which recomputing would keep too."""
    if _forward(module) is nn.Module.forward or parametrize.is_parametrized(module):
        return False
    if isinstance(module, torch.fx.GraphModule):  # A whole model, or the compiler's.
        return False
    is_torchs = str(getattr(_forward(module), "__module__", "")).startswith("torch.")
    return any(True for _ in module.children()) or (type(module) in listed and not is_torchs)


def _is_stage(module: nn.Module, model_size: int) -> bool:
    """Whether it is made of blocks. Recomputing it whole would bring them all back at once."""
    inside = list(module.modules())[1:]
    if any(_kind(each) == _kind(module) for each in inside):
        return True
    # Unless this is much of the model, a minor or deeper list is its branches, experts or heads.
    lists = inside
    if 4 * len(inside) <= model_size:
        lists = [each for each in module.children() if 2 * len(list(each.modules())) > len(inside)]
    pairs = (pair for each in (module, *lists) for pair in _neighbours(each))
    return any(type(a) is type(b) and _is_compound(a) for a, b in pairs)


def _is_compound(module: nn.Module) -> bool:
    """More than a plain run of layers, such as a convolution with its norm and activation."""
    if _forward(module) is nn.Sequential.forward:
        return any(map(_is_compound, module.children()))
    return any(True for _ in module.children())


def _is_sharded(module: nn.Module) -> bool:
    packages = (
        "torch.distributed.fsdp",
        "torch.distributed._composable.fsdp",
        "deepspeed",
        "fairscale",
    )
    return any(cls.__module__.startswith(packages) for cls in type(module).__mro__)
