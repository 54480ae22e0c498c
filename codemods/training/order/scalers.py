"""Which expressions are one of torch's GradScalers, or an optimizer."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cache

from codemods.program.calls import Calls
from codemods.program.conditions import Conditions
from codemods.program.module import Module
from codemods.program.origins import Added, Instance, Origin
from codemods.program.program import Program, spelled
from codemods.program.syntax import (
    argument,
    expressions,
    is_constant,
    is_store,
    last_name,
    receiver,
)

#: A file that uses a scaler holds one of these words.
TRIGGERS = ("scale", "GradScaler")
_CLASSES = ("GradScaler", "ShardedGradScaler")
_NO_OPTIMIZERS = ("lr_scheduler", "swa_utils")


class Scalers:
    """Get it with ``program.cached(Scalers)``."""

    def __init__(self, program: Program) -> None:
        self.program, self.origins = program, program.cached(Calls).origins
        self.key = program.cached(Conditions).key
        self.is_scaler = cache(self._is_scaler)
        self.spellings = cache(self._list_spellings)

    def constructions(self, module: Module) -> list[ast.Call]:
        """The calls that build a scaler, unless it is plainly switched off."""
        calls = (module.call_of(node) for name in _CLASSES for node in spelled(module, name))
        return [call for call in calls if call and self._builds(call) and not _is_off(call)]

    def _builds(self, origin: Origin) -> bool:
        name = self.program.qualified(origin.func) if isinstance(origin, ast.Call) else ""
        return name.startswith(("torch.", "fairscale.")) and name.endswith(_CLASSES)

    def _list_spellings(self, module: Module) -> set[str]:
        """The names under which a file may hold a scaler. Only these are looked into."""
        statements = map(module.statement, self.constructions(module))
        targets = (node for s in statements for node in expressions(s) if is_store(node))
        return set(map(last_name, [*_used_as_scalers(module), *targets])) - {""}

    def _is_scaler(self, node: ast.expr) -> bool:
        """False for a subclass or another library's class, which may have other duties."""
        if known := self._known(node):
            return all(map(self._builds, known)) and not all(map(_is_off, known))
        return any(
            self.key(use) == self.key(node) for use in _used_as_scalers(self.program.module(node))
        )

    def is_optimizer(self, node: ast.expr) -> bool:
        """By its class, or else by a use that only an optimizer has."""
        known = self._known(node)
        if known and all(map(self._builds_optimizer, known)):
            return True
        if not all(self._builds_optimizer(o) or self._takes_parameters(o) for o in known):
            return False
        module = self.program.module(node)
        members = (n for name in ("zero_grad", "param_groups") for n in module.named(name))
        uses = [member.value for member in members if isinstance(member, ast.Attribute)]
        uses += [call.args[0] for call in _methods(module, "step", "unscale_") if call.args]
        return any(last_name(u) == last_name(node) and self.key(u) == self.key(node) for u in uses)

    def _builds_optimizer(self, origin: Origin) -> bool:
        if isinstance(origin, Instance):
            names = self.program.library_bases(origin.cls)
        else:
            names = [self.program.qualified(origin.func)] if isinstance(origin, ast.Call) else []
        return any(".optim" in n and not any(part in n for part in _NO_OPTIMIZERS) for n in names)

    def _takes_parameters(self, origin: Origin) -> bool:
        """Whether a library makes it from parameters, and not as a wrapper of an optimizer."""
        if not (isinstance(origin, ast.Call) and self.program.qualified(origin.func)):
            return False
        has_rate = argument(origin, "lr") is not None
        return has_rate or last_name(argument(origin, "params", 0)) == "parameters"

    def _known(self, node: ast.expr) -> list[Origin]:
        found = (o for o in self.origins.of(node) if not isinstance(o, ast.Constant | Added))
        return [origin for origin in found if not self.origins.has_unknown_class(origin)]


def _is_off(origin: Origin) -> bool:
    return isinstance(origin, ast.Call) and is_constant(argument(origin, "enabled"), False)


def _methods(module: Module, *names: str) -> Iterator[ast.Call]:
    calls = (module.call_of(node) for name in names for node in module.named(name))
    return (call for call in calls if call and receiver(call))


def _used_as_scalers(module: Module) -> list[ast.expr]:
    """The ``s`` of ``s.scale(loss).backward()``, ``s.unscale_(o)``, ``s.step(o); s.update()``."""
    updated = {last_name(receiver(call)) for call in _methods(module, "update") if not call.args}
    calls = [
        call for call in _methods(module, "scale") if last_name(module.parent(call)) == "backward"
    ]
    calls += _methods(module, "unscale_")
    calls += [call for call in _methods(module, "step") if last_name(receiver(call)) in updated]
    return [owner for call in calls if call.args and (owner := receiver(call))]
