"""A block's arguments, kept as they were for its second run."""

import copy
import enum
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from amp_shim._containers import map_items
from amp_shim.memory import _private
from amp_shim.memory._reach import is_library
from amp_shim.memory._tensors import Copy, detached, is_ordinary

_DEEPEST = 8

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
        self._originals: list[tuple[Tensor, int]] = []
        self._writable = True
        self.frozen = _Rebuilder(self._freeze).rebuild((args, kwargs))

    def _freeze(self, tensor: Tensor, owners: int) -> Tensor:
        # Objects within objects, as in a cache, tend to hold the tensors of all layers.
        if owners > 1 or isinstance(tensor, nn.Parameter) or not is_ordinary(tensor):
            self.tensors.append(frozen := detached(tensor))
            return frozen
        version = _private.version(tensor)
        layout = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        key = StorageWeakRef(tensor.untyped_storage()), layout, version, tensor.requires_grad
        kept = self._shared[key] = self._shared.get(key) or Copy(tensor)
        self._originals.append((tensor, version))
        # It stands for the copy. A PackedSequence takes nothing but tensors.
        self.tensors.append(token := tensor.new_empty(0))
        self._copies[id(token)] = kept
        return token

    def trim(self, names_data: bool) -> None:
        """Once the block has run. If it only read its inputs, it needs no new ones to run again."""
        changed = any(_private.version(tensor) != version for tensor, version in self._originals)
        self._writable, self._originals = changed or names_data, []

    def restore(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = _Rebuilder(self._thaw).rebuild(self.frozen)
        return args, kwargs

    def _thaw(self, tensor: Tensor, owners: int) -> Tensor:
        kept = self._copies.get(id(tensor))
        return tensor if kept is None else kept.restore(self._writable)


class _Rebuilder:
    """Copies a structure. What occurs twice in it is again one object, as attention checks."""

    def __init__(self, convert: Callable[[Tensor, int], Tensor]) -> None:
        """``convert`` takes a tensor and the number of objects that it lies within."""
        self._convert = convert
        self._made: dict[int, tuple[object, object]] = {}

    def rebuild(self, value: Any, depth: int = 0, owners: int = 0) -> Any:
        if id(value) in self._made:
            return self._made[id(value)][1]
        if isinstance(value, Tensor):
            new = self._convert(value, owners)
        elif depth == _DEEPEST:
            return value
        elif _is_record(value):
            new = copy.copy(value)
            self._made[id(value)] = value, new
            members = vars(value).items()
            vars(new).update({k: self.rebuild(v, depth + 1, owners + 1) for k, v in members})
        else:
            new = map_items(lambda item: self.rebuild(item, depth + 1, owners), value)
            if new is value and type(value) in (list, dict):
                new = value.copy()
        self._made[id(value)] = value, new
        return new


def _is_record(value: object) -> bool:
    """An object of the program's own that only holds data."""
    cls = type(value)
    if is_library(cls.__module__) or not cls.__dictoffset__:
        return cls is types.SimpleNamespace
    is_other = callable(value) or hasattr(cls, "__del__")
    return not (is_other or issubclass(cls, enum.Enum | dict | list | tuple | types.ModuleType))
