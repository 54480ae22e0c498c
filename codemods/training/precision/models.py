"""Which expressions are the models of a setup, and which calls run a module."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from enum import Enum, auto
from functools import cache, cached_property

from codemods.program.calls import Calls
from codemods.program.origins import Added, Instance, Item, Origin
from codemods.program.syntax import is_store, items, last_name, receiver
from codemods.program.values import Flow
from codemods.torch_api import libraries, objects, precision
from codemods.training.precision.setups import Setup

_COPIES = ("copy.deepcopy", "torch.optim.swa_utils.AveragedModel")


class Callee(Enum):
    """What a call runs, if it is not a function."""

    #: One of the models that mixed precision was set up for.
    MODEL = auto()
    #: A submodule or a method of one of those.
    PART = auto()
    #: Another module that may have weights.
    MODULE = auto()
    #: A loss or an activation of ``torch.nn``.
    WEIGHTLESS = auto()
    #: A value that we cannot see into, which may be a module.
    VALUE = auto()


class Models:
    def __init__(self, calls: Calls, setups: Sequence[Setup]) -> None:
        self.calls, self.program, self.origins = calls, calls.program, calls.origins
        self.given = [node for setup in setups for node in items(setup.models)]
        self.flow = Flow(calls, self._same_model)
        for setup in setups:
            for index, node in enumerate(items(setup.models)):
                place = () if node is setup.models else (index,)
                if not setup.is_added:
                    self.flow.add(setup.call, (0, *place) if setup.optimizers else place)
                for source in [inner := _unmoved(node), *calls.sources(inner)]:
                    if isinstance(source, ast.List | ast.ListComp):
                        self.flow.add(source, (None,))
                        self.flow.add(setup.call, (0, None) if setup.optimizers else (None,))
                    elif not isinstance(source, ast.Constant):
                        self.flow.add(source)
        #: Where the models are made.
        self.made = {
            origin
            for node in self.given
            for origin in [*self.origins.of(node), *self._listed(node)]
            if not isinstance(origin, ast.Constant | ast.List | ast.ListComp | Added)
        }
        self.callee = cache(self._classify)

    def _listed(self, node: ast.expr) -> list[Origin]:
        is_list = any(isinstance(o, ast.List | ast.ListComp) for o in self.origins.of(node))
        return self.origins.items(node) if is_list else []

    def __contains__(self, node: ast.expr | None) -> bool:
        if node is None or node in self.flow.holders:
            return node is not None
        is_name = isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and not is_store(node)
        return is_name and any(
            origin in self.made and isinstance(origin, Instance | ast.Call)
            for origin in self.origins.of(node)
        )

    def owns(self, node: ast.expr | None) -> bool:
        """Whether it is a model, or is reached from one through attributes and items."""
        while node not in self and isinstance(node, ast.Attribute | ast.Subscript):
            node = node.value
        return node in self

    def _same_model(self, node: ast.expr) -> ast.expr | None:
        program = self.program
        parent = program.parent(node)
        if isinstance(parent, ast.Attribute):
            if parent.attr in objects.FLUENT_METHODS:
                return program.call_of(parent)
            return parent if parent.attr == "module" else None
        call = program.call_around(node)
        name = program.qualified(call.func) if call else ""
        is_same = name.rpartition(".")[2] in objects.MODULE_WRAPPERS or name in _COPIES
        return call if is_same else None

    def _classify(self, call: ast.expr) -> Callee | None:
        if not isinstance(call, ast.Call) or self.program.qualified(call.func):
            return None
        func, name, owner = call.func, last_name(call), receiver(call)
        if any(isinstance(d, ast.FunctionDef) for d in self.program.definitions(func)):
            return None
        if name == "forward" and owner is not None:
            return Callee.MODEL if owner in self else self._kind(owner) or Callee.VALUE
        if name in libraries.HARMLESS_METHODS and owner is not None:
            return None
        if func in self:
            return Callee.MODEL
        kind = self._kind(func)
        if kind is not Callee.WEIGHTLESS and self.owns(func) and name != "apply":
            return Callee.PART if kind or self.calls.outside(call) else None
        return kind

    def is_module(self, value: ast.expr) -> bool:
        return self._kind(value) is Callee.MODULE

    def _kind(self, value: ast.expr) -> Callee | None:
        kinds = {self._kind_of_origin(origin, value) for origin in self.origins.of(value)}
        if not kinds and not isinstance(value, ast.Attribute):
            return Callee.VALUE
        return next(
            (k for k in (Callee.MODULE, Callee.VALUE, Callee.WEIGHTLESS) if k in kinds), None
        )

    def _kind_of_origin(self, origin: Origin, value: ast.expr) -> Callee | None:
        if isinstance(origin, Instance):
            return Callee.MODULE if self.has_weights(origin.cls) else None
        if isinstance(origin, ast.Call):
            name = self.calls.library(origin)
            last = name.rpartition(".")[2]
            if name.startswith("torch.nn."):
                is_plain = last.endswith("Loss") or last in precision.WEIGHTLESS_MODULES
                return Callee.WEIGHTLESS if is_plain else Callee.MODULE
            if name.startswith("timm.loss."):
                return Callee.WEIGHTLESS
            if name.startswith(("torchvision.models.", "torch.hub.", "torch.jit.")):
                return Callee.MODULE
            is_plain = libraries.is_known(name) and "load" not in last
            if is_plain or name == "functools.partial":
                return None
            return Callee.MODULE if self._is_like_a_model(origin) else Callee.VALUE
        if origin is value and isinstance(value, ast.Attribute):  # A method, or a submodule.
            return Callee.VALUE if self.program.instance_of(value.value) else None
        return Callee.VALUE if isinstance(origin, ast.arg | ast.Attribute | Item) else None

    def _is_like_a_model(self, made: ast.Call) -> bool:
        """Whether unknown code made it as it made a model, or it is treated like a module."""
        makers = {self.calls.library(call) for call in self.made if isinstance(call, ast.Call)}
        return self.calls.library(made) in makers - {""} or made in self._treated_as_modules

    @cached_property
    def _treated_as_modules(self) -> set[Origin]:
        methods = (m for name in ("eval", "parameters") for m in self.program.attributes(name))
        return {origin for method in methods for origin in self.origins.of(method.value)}

    def has_weights(self, cls: ast.ClassDef) -> bool:
        """False for a plain class, and for a module that builds no layer, such as a loss."""
        program = self.program
        bases = program.library_bases(cls)
        if all(base.endswith(("Loss", ".Module", ".ABC")) for base in bases):
            nodes = (node for own in program.lineage(cls) for node in ast.walk(own))
            made = (call for call in nodes if isinstance(call, ast.Call))
            return bool(bases) and any(self._makes_layer(call, cls) for call in made)
        return any(base.startswith("torch.nn.") or not libraries.is_known(base) for base in bases)

    def _makes_layer(self, call: ast.Call, cls: ast.ClassDef) -> bool:
        program = self.program
        if getattr(program.routine(call), "name", "") != "__init__":
            return False
        if name := program.qualified(call.func):
            return self._kind_of_origin(call, call) in (Callee.MODULE, Callee.VALUE) and not (
                name.endswith(".Parameter")
            )
        made = program.definitions(call.func)
        return any(isinstance(d, ast.FunctionDef) or getattr(d, "bases", None) for d in made) and (
            cls not in made
        )


def _unmoved(node: ast.expr) -> ast.expr:
    """``model`` for ``model.cuda().train()``."""
    while isinstance(node, ast.Call) and last_name(node) in objects.FLUENT_METHODS:
        node = receiver(node) or node.func
    return node
