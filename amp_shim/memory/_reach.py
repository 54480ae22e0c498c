"""Finds what a block can read and write: its attributes, and whatever its code names."""

import contextvars
import dis
import enum
import functools
import logging
import random
import sys
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from amp_shim.memory import _private

T = TypeVar("T")

# A block has some hundreds. Far more are a data set or a trainer, and too slow to copy each call.
_MOST_OBJECTS = 50_000
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "amp_shim"}
_CONSTANT = (str, bytes, int, float, enum.Enum, logging.Logger, type(functools.cache(len)))
_IRREVERSIBLE = (Iterator, type(threading.Lock()), type(threading.RLock()))


def by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """A cache of bounded size, since some programs make classes as they go."""
    return functools.lru_cache(4096)(function)


@functools.cache
def is_library(module_name: str | None) -> bool:
    """These keep no state for a block but their generators, so their code is not followed."""
    return (module_name or "").partition(".")[0] in _LIBRARIES


class Reach:
    """An estimate from above for ordinary code. A name that is computed at run time escapes it."""

    def __init__(self, *roots: object) -> None:
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self.scripts: list[object] = []
        # Whatever has contents that can change: containers, classes, cells, arrays, generators.
        self.holders: list[object] = []
        # Most containers are unused registries, which are quicker to check all at once.
        self.empty: list[object] = []
        # Modules of Python, of whose variables only those in `variables` matter.
        self.namespaces: dict[int, dict[str, Any]] = {}
        self.variables: dict[int, set[str]] = {}
        # Every global and attribute that the code names, and "x =" for an attribute x it assigns.
        self.names = {"forward", "__call__"}
        # Something that cannot be put back as it was, as a phrase.
        self.irreversible: str | None = None
        self._scopes: list[Any] = []
        self._pending = list(roots)
        self._walk()

    def _walk(self) -> None:
        pending, seen, count = self._pending, {}, 0
        while pending and count + len(pending) <= _MOST_OBJECTS:
            value, count = pending.pop(), count + 1
            if (visit := _visitor(type(value))) and id(value) not in seen:
                seen[id(value)] = value
                visit(self, value)
            if not pending:
                pending += [v for v in self._named() if id(v) not in seen and _visitor(type(v))]
        if pending:
            self.irreversible = "a great many objects"

    def _named(self) -> Iterator[Any]:
        """The members of classes and imported modules that the code found so far may use."""
        for scope in self._scopes:
            members = vars(scope)
            names = self.names.intersection(members)
            if not isinstance(scope, type):
                self._use(members, names)
            yield from map(members.get, names)

    def _use(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        self.namespaces[id(namespace)] = namespace
        self.variables.setdefault(id(namespace), set()).update(names)

    def _module(self, module: nn.Module) -> None:
        self.modules.append(module)
        members = vars(module)
        self.holders.append(members)
        self._pending += map(members.get, members.keys() - _private.IDLE_REGISTRIES)
        self._pending.append(type(module))

    def _tensor(self, tensor: Tensor) -> None:
        self.tensors.append(tensor)

    def _script(self, function: object) -> None:
        self.scripts.append(function)

    def _holder(self, holder: object) -> None:
        self.holders.append(holder)

    def _irreversible(self, value: object) -> None:
        self.irreversible = f"an object of type {type(value).__name__}"

    def _plain_container(self, container: Any) -> None:
        if container:
            self._container(container)
        else:
            self.empty.append(container)

    def _container(self, container: Any) -> None:
        if not isinstance(container, tuple | frozenset):
            self.holders.append(container)
        self._pending += dict.values(container) if isinstance(container, dict) else container
        if not is_library(type(container).__module__):
            self._object(container)

    def _object(self, value: object) -> None:
        self._pending += [getattr(value, "__dict__", None), type(value)]
        if slots := slots_of(type(value)):
            self.holders.append(value)
            self._pending += [getattr(value, name, None) for name in slots]

    def _class(self, cls: type) -> None:
        if not is_library(cls.__module__):
            self.holders.append(cls)
            self._scopes.append(cls)
            self._pending += cls.__bases__

    def _import(self, module: types.ModuleType) -> None:
        if not is_library(module.__name__):
            self._scopes.append(module)

    def _cell(self, cell: types.CellType) -> None:
        try:
            self._pending.append(cell.cell_contents)
        except ValueError:  # Not assigned yet.
            return
        self.holders.append(cell)

    def _function(self, function: types.FunctionType) -> None:
        namespace = function.__globals__
        if is_library(namespace.get("__name__")):
            if wrapped := vars(function).get("__wrapped__"):
                self.names.add("no_grad")  # That may be the decorator.
                self._pending.append(wrapped)
            return
        names, variables = names_in(function.__code__)
        self.names |= names
        self._use(namespace, variables)
        self._pending += map(namespace.get, variables)
        self._pending += function.__closure__ or ()
        self._pending += (function.__defaults__, function.__kwdefaults__, vars(function))

    def _wrapper(self, wrapper: object) -> None:
        parts = ("__self__", "__func__", "fget", "fset", "func", "args", "keywords")
        self._pending += [getattr(wrapper, name, None) for name in parts]

    def _reference(self, reference: weakref.ref[Any]) -> None:
        self._pending.append(reference())

    def _context_variable(self, variable: contextvars.ContextVar[Any]) -> None:
        self._pending.append(variable.get(None))

    def _thread_local(self, local: threading.local) -> None:
        self.holders.append(local)
        self._pending += vars(local).values()


@by_class
def _visitor(cls: type) -> Callable[[Reach, Any], None] | None:
    if cls in (dict, OrderedDict, list, set):
        return Reach._plain_container
    wrappers = (types.MethodType, types.BuiltinMethodType, staticmethod, classmethod, property)
    visitors: list[tuple[Any, Callable[[Reach, Any], None] | None]] = [
        ((*_CONSTANT, *weakref.ProxyTypes), None),
        (nn.Module, Reach._module),
        (Tensor, Reach._tensor),
        (torch.jit.ScriptFunction, Reach._script),
        ((dict, list, tuple, set, frozenset, deque), Reach._container),
        ((random.Random, torch.Generator, *_numpy_types()), Reach._holder),
        (_IRREVERSIBLE, Reach._irreversible),
        (type, Reach._class),
        (types.ModuleType, Reach._import),
        (types.CellType, Reach._cell),
        (types.FunctionType, Reach._function),
        ((*wrappers, functools.partial), Reach._wrapper),
        (weakref.ref, Reach._reference),
        (contextvars.ContextVar, Reach._context_variable),
        (threading.local, Reach._thread_local),
    ]
    for kinds, visit in visitors:
        if issubclass(cls, kinds):
            return visit
    if cls.__dictoffset__ or slots_of(cls):
        return None if cls.__module__.startswith("torch._") else Reach._object
    # A type written in C, whose contents are out of sight.
    is_mutable = any(hasattr(cls, name) for name in ("append", "put_nowait", "update", "write"))
    return Reach._irreversible if is_mutable else None


def _numpy_types() -> list[type]:
    """Of those that are loaded. numpy is not required, and loads its generators late."""
    names = [("numpy", "ndarray"), ("numpy.random", "RandomState"), ("numpy.random", "Generator")]
    return [getattr(sys.modules[module], name) for module, name in names if module in sys.modules]


@by_class
def slots_of(cls: type) -> list[str]:
    members = [item for base in cls.__mro__ for item in vars(base).items()]
    slots = [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
    return [] if is_library(cls.__module__) else slots


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> tuple[set[str], set[str]]:
    """All the names in a function and in those nested in it, and the globals among them."""
    names = set(code.co_names)
    ops = list(dis.get_instructions(code))
    names.update(f"{op.argval} =" for op in ops if op.opname == "STORE_ATTR")
    variables = {op.argval for op in ops if op.opname.endswith("_GLOBAL")}
    for nested in code.co_consts:
        if isinstance(nested, types.CodeType):
            names |= names_in(nested)[0]
            variables |= names_in(nested)[1]
    return names, variables
