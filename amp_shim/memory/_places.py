"""How to read and write the contents of each kind of mutable object, as a flat list."""

import random
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp_shim.memory._reach import by_class, slots_of
from amp_shim.memory._tensors import unexpanded

_ABSENT = object()


class Access(NamedTuple):
    read: Callable[[Any], list[Any]]
    write: Callable[[Any, list[Any]], object]


def _read_mapping(mapping: Mapping[Any, Any]) -> list[Any]:
    return [*mapping, *mapping.values()]


def _as_dict(items: list[Any]) -> dict[Any, Any]:
    return dict(zip(items, items[len(items) // 2 :], strict=False))


def _write_dict(target: Any, items: list[Any]) -> None:
    base: Any = (
        OrderedDict if isinstance(target, OrderedDict) else dict
    )  # Not a subclass's methods.
    wanted = _as_dict(items)
    if list(target) != list(wanted):
        base.clear(target)
    for key, value in wanted.items():
        base.__setitem__(target, key, value)


def _write_collection(target: Any, items: list[Any]) -> None:
    target.clear()
    (target.update if isinstance(target, set) else target.extend)(items)


def _write_class(cls: type, items: list[Any]) -> None:
    wanted = _as_dict(items)
    for name in vars(cls).keys() - wanted.keys():
        delattr(cls, name)
    for name, value in wanted.items():
        if vars(cls).get(name, _ABSENT) is not value:
            setattr(cls, name, value)


def _write_slots(target: object, values: list[Any]) -> None:
    for name, value in zip(slots_of(type(target)), values, strict=True):
        if value is not _ABSENT:
            object.__setattr__(target, name, value)
        elif hasattr(target, name):
            object.__delattr__(target, name)


def _write_variables(target: tuple[dict[str, Any], list[str]], values: list[Any]) -> None:
    namespace, names = target
    for name, value in zip(names, values, strict=True):
        if value is _ABSENT:
            namespace.pop(name, None)
        else:
            namespace[name] = value


def _write_values(tensor: Tensor, state: list[Tensor]) -> None:
    """In place, so that every view of it follows, and through ``.data``, so that none notices."""
    memory, values = state
    tensor.data = memory
    # Comparing would make a GPU wait. On the CPU, the memory may be a read-only file.
    if not (memory.is_cpu and torch.equal(unexpanded(memory), values)):
        unexpanded(memory).copy_(values)


def _read_array(array: Any) -> list[Any]:
    return [array.copy() if array.flags.writeable and array.nbytes <= 2**20 else None]


def _write_array(array: Any, state: list[Any]) -> None:
    if state[0] is not None:
        array[...] = state[0]


def _write_flags(weights: list[Tensor], flags: list[bool]) -> None:
    for weight, flag in zip(weights, flags, strict=True):
        weight.requires_grad_(flag)


def _read_filled(containers: list[Any]) -> list[Any]:
    return [(each, access(type(each)).read(each)) for each in filter(None, containers)]


def _write_filled(containers: list[Any], filled: list[Any]) -> None:
    for container in containers:
        container.clear()
    for container, items in filled:
        access(type(container)).write(container, items)


def _single(get: Callable[[Any], Any], put: Callable[[Any, Any], object]) -> Access:
    return Access(lambda target: [get(target)], lambda target, state: put(target, *state))


# For a list of containers that are mostly empty.
FILLED = Access(_read_filled, _write_filled)
VARIABLES = Access(lambda at: [at[0].get(name, _ABSENT) for name in at[1]], _write_variables)
VALUES = Access(lambda tensor: [tensor.data, unexpanded(tensor.data).clone()], _write_values)
REQUIRES_GRAD = Access(lambda weights: [each.requires_grad for each in weights], _write_flags)
# For a pair of functions, which get and set one of torch's switches.
SWITCH = _single(lambda pair: pair[0](), lambda pair, value: pair[1](value))


@by_class
def access(cls: type) -> Access:
    """For one of the holders that a ``Reach`` finds."""
    if issubclass(cls, dict):
        return Access(_read_mapping, _write_dict)
    if issubclass(cls, list | set | deque):
        return Access(list, _write_collection)
    if issubclass(cls, type):
        return Access(lambda target: _read_mapping(vars(target)), _write_class)
    if issubclass(cls, threading.local):
        return Access(lambda at: _read_mapping(vars(at)), lambda at, to: _write_dict(vars(at), to))
    if cls is types.CellType:
        return _single(lambda at: at.cell_contents, lambda at, to: setattr(at, "cell_contents", to))
    if issubclass(cls, random.SystemRandom):  # It has no state. The comparison of results tells.
        return Access(lambda _: [], lambda *_: None)
    if issubclass(cls, random.Random):
        return _single(cls.getstate, cls.setstate)
    if hasattr(cls, "set_state"):  # torch's generators, and numpy's older one.
        return _single(lambda at: at.get_state(), cls.set_state)
    if hasattr(cls, "bit_generator"):
        return _single(
            lambda at: at.bit_generator.state, lambda at, to: setattr(at.bit_generator, "state", to)
        )
    if hasattr(cls, "__array_finalize__"):
        return Access(_read_array, _write_array)
    return Access(lambda at: [getattr(at, name, _ABSENT) for name in slots_of(cls)], _write_slots)
