"""O2: makes ``zero_grad`` and ``load_state_dict`` of any module reach the masters.

The methods are wrapped on the class, so they work from a model, a part of it or a wrapper around
it, and leave nothing in a pickle.
"""

import functools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from amp_shim import _process, _torch
from amp_shim._process import Change
from amp_shim._scaling import distributed, pairs
from amp_shim._scaling.pairs import Pair

# By id, since a module that defines __eq__ cannot be hashed.
_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def watch(models: Iterable[nn.Module]) -> None:
    _process.apply("masters/zero_grad", _wrap_zero_grad)
    _process.apply("masters/load_state_dict", _wrap_loading)
    _modules.update({id(module): module for model in models for module in model.modules()})


def _wrap_zero_grad(change: Change) -> None:
    """With ``set_to_none=False`` it leaves no trace that could be told from gradient clipping."""
    original = nn.Module.zero_grad

    @functools.wraps(original)
    def zero_grad(self: nn.Module, set_to_none: bool = True) -> None:
        original(self, set_to_none)
        for weight in self.parameters():
            if (pair := pairs.find(weight)) is not None:
                pair.drop_gradient()

    change.replace(nn.Module, "zero_grad", zero_grad)


def _wrap_loading(change: Change) -> None:
    original = _torch.member(nn.Module, _torch.LOAD_MODULE)

    @functools.wraps(original)
    def load(
        self: nn.Module,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Mapping[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        weights = dict(self.named_parameters(recurse=False))
        if id(self) in _modules and not any(weight.is_meta for weight in weights.values()):
            # Assigning would put new parameters in the model, which no optimizer knows.
            local_metadata = {**local_metadata, _torch.ASSIGN: False}
        original(self, state_dict, prefix, local_metadata, *args, **kwargs)
        for name, weight in weights.items():
            values = state_dict.get(prefix + name)
            if (pair := pairs.find(weight)) is not None and isinstance(values, Tensor):
                _note_load(pair, values.detach())

    change.replace(nn.Module, _torch.LOAD_MODULE, load)
    change.callback(_modules.clear)


def _note_load(pair: Pair, values: Tensor) -> None:
    """The master is left for now, since scripts load other weights to evaluate, then load back."""
    pair.out_of_date, pair.loaded = True, None
    # This rank may be the only one to load, and then pass the rounded weights on.
    could_part_ranks = distributed.has_peers() and (pair.in_use or pair.shared)
    if could_part_ranks or values.shape != pair.weight.shape or values.is_meta:
        return
    if not values.to(pair.weight.dtype).to(values.dtype).equal(values):
        pair.loaded = values.to(torch.float32, copy=True)
