"""A block's arguments, kept as they were for its second run."""

import copy
import enum
import weakref
from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from amp_shim._containers import map_items
from amp_shim.memory import _private
from amp_shim.memory._reach import is_library
from amp_shim.memory._tensors import Copy, detached, is_ordinary, replace_tensors

_DEEPEST = 6

# The copies made in one pass, so that a mask which every layer takes is kept once.
Copies = weakref.WeakValueDictionary[Hashable, Copy]


class Arguments:
    """Containers and objects are copied too.

    The caller may fill them with the block's results, as it does a cache of keys and values. A
    graph that held them would then hold itself, which the garbage collector cannot see.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], shared: Copies) -> None:
        self.tensors: list[Tensor] = []
        self._shared = shared
        self._copies: dict[int, Copy] = {}
        self._made: dict[int, Any] = {}
        self._originals: list[tuple[Tensor, int]] = []
        self._writable = True
        self.frozen = self._freeze((args, kwargs), 0, in_object=False)
        self._made.clear()

    def trim(self, names_data: bool) -> None:
        """Once the block has run. If it only read its inputs, it needs no new ones to run again."""
        changed = any(_private.version(tensor) != version for tensor, version in self._originals)
        self._writable, self._originals = changed or names_data, []

    def _freeze(self, value: Any, depth: int, in_object: bool) -> Any:
        if id(value) in self._made or depth > _DEEPEST:
            return self._made.get(id(value), value)
        if isinstance(value, Tensor):
            frozen = self._freeze_tensor(value, in_object)
        elif _is_record(value):
            self._made[id(value)] = frozen = copy.copy(value)
            members = vars(value).items()
            vars(frozen).update({k: self._freeze(v, depth + 1, True) for k, v in members})
        else:
            frozen = map_items(lambda item: self._freeze(item, depth + 1, in_object), value)
            if frozen is value and type(value) in (list, dict):
                frozen = value.copy()
        self._made[id(value)] = frozen
        return frozen

    def _freeze_tensor(self, tensor: Tensor, in_object: bool) -> Tensor:
        # An object, such as a cache, tends to hold the tensors of all layers.
        if in_object or isinstance(tensor, nn.Parameter) or not is_ordinary(tensor):
            self.tensors.append(frozen := detached(tensor))
            return frozen
        layout = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        key = StorageWeakRef(tensor.untyped_storage()), layout, _private.version(tensor)
        kept = self._shared.get((key, tensor.requires_grad)) or Copy(tensor)
        self._shared[key, tensor.requires_grad] = kept
        self._originals.append((tensor, _private.version(tensor)))
        # It stands for the copy. A PackedSequence takes nothing but tensors.
        token = tensor.new_empty(0)
        self._copies[id(token)] = kept
        self.tensors.append(token)
        return token

    def restore(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A tensor that was passed twice is again one object."""
        tensors = {key: kept.restore(self._writable) for key, kept in self._copies.items()}
        args, kwargs = replace_tensors(self.frozen, tensors, _DEEPEST)
        return args, kwargs


def _is_record(value: object) -> bool:
    """An object of the program's own that only holds data."""
    cls = type(value)
    is_other = callable(value) or issubclass(cls, enum.Enum | dict | list | tuple)
    return bool(cls.__dictoffset__) and not is_other and not is_library(cls.__module__)
