"""Which expressions are a GradScaler or an optimizer."""

from __future__ import annotations

import ast
import re
from functools import cached_property

from codemods.program.module import Module
from codemods.program.names import qualified, within
from codemods.training.flow import is_false, keyword, last_name, mentions, values

#: `.scale(`, `GradScaler` or `scaler.step`. One literal in front keeps the search fast.
SCALER_TRIGGER = r"cale(?:(?<=\.scale)\s*\(|(?<=GradScale)r|r\w*\s*\.\s*step)"

_OPTIMIZER = r"optim|(?:^|_)opt(?:$|_|[A-Z\d])|^opt[dg]$|Optim"
_STEPS_WITHOUT_GRADIENTS = r"(?i)sched|(?:^|_)(?:ema|lr|swa)(?:$|_)"


class Scalers:
    def __init__(self, module: Module) -> None:
        self.module = module

    @cached_property
    def constructions(self) -> list[ast.Call]:
        """The calls that build one of torch's scalers, unless it is plainly switched off."""
        module = self.module
        return [
            call
            for node in mentions(module, ("GradScaler", "ShardedGradScaler"))
            if (call := module.call_of(node))
            and (qualified(module, node) or "").startswith(("torch.", "fairscale."))
            and not is_false(keyword(call, "enabled"))
        ]

    def __contains__(self, node: ast.expr) -> bool:
        if not isinstance(node, ast.Name | ast.Attribute):
            return False
        built = [value for value in values(self.module, node) if isinstance(value, ast.Call)]
        if any(call in self.constructions for call in built):
            return True
        # Projects have scalers of their own, with the same method names and other duties.
        if any(re.fullmatch(r"[A-Z]\w*Scaler?", last_name(call.func)) for call in built):
            return False
        return self.module.text(node) in self._used_as_one

    def may_be(self, node: ast.expr) -> bool:
        """A quick test, for the many expressions that are nothing of the kind."""
        return last_name(node) in self._names

    @cached_property
    def _names(self) -> set[str]:
        stored = (self.module.statement(call) for call in self.constructions)
        names = {last_name(node) for statement in stored for node in ast.walk(statement)}
        return names | {text.rpartition(".")[2] for text in self._used_as_one}

    @cached_property
    def _used_as_one(self) -> set[str]:
        """Receivers of ``.scale(loss).backward()``, and ``scaler.step(optimizer)`` by its name."""
        module, found = self.module, set()
        for method in module.nodes(ast.Attribute):
            call = module.call_of(method) if method.attr in ("scale", "step") else None
            if call is None or not call.args:
                continue
            if method.attr == "scale":
                is_scaler = last_name(module.parent(call) or call) == "backward"
            else:
                is_scaler = "caler" in last_name(method.value)
            if is_scaler:
                found.add(module.text(method.value))
        return found


def is_optimizer(module: Module, node: ast.expr) -> bool:
    """By what the file assigns to it, or else by its name."""
    built = [value.func for value in values(module, node) if isinstance(value, ast.Call)]
    if any(re.search(_STEPS_WITHOUT_GRADIENTS, last_name(n)) for n in (node, *built)):
        return False
    origins = [qualified(module, func) or "" for func in built if last_name(func)[:1].isupper()]
    if any("lr_scheduler" in origin for origin in origins):
        return False
    return any(within(o, "torch.optim") for o in origins) or bool(
        re.search(_OPTIMIZER, last_name(node))
    )
