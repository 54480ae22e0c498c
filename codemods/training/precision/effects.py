"""What an expression may do to gradients and weights, and which calls are unknown.

A call is known if it resolves to code that we have read or to a listed library.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from functools import cache

from codemods.program.origins import Instance, Item, Origin, Row
from codemods.program.syntax import (
    arguments,
    is_constant,
    is_store,
    items,
    last_name,
    parts,
    receiver,
)
from codemods.torch_api import libraries
from codemods.training.precision.models import Callee, Models

NO_GRAD = ("no_grad", "inference_mode")
_GIVE_PARAMETERS = libraries.PARAMETER_METHODS | {"master_params", "param_groups", "state_dict"}


class Effects:
    """``optimizers`` are those that the scaled backward passes name."""

    def __init__(self, models: Models, optimizers: Sequence[ast.expr]) -> None:
        self.models = models
        self.optimizers = [node for given in optimizers for node in items(given)]
        self.calls, self.program, self.origins = models.calls, models.program, models.origins
        self.is_unknown, self.is_step = cache(self._is_unknown), cache(self._is_step)

    # Unknown code

    def _is_unknown(self, call: ast.expr) -> bool:
        if not isinstance(call, ast.Call):
            return False
        if self.program.qualified(call.func) == "builtins.getattr":
            return False  # What it gives is unknown, and counts when that is called.
        if receiver(call) and last_name(call) in libraries.HARMLESS_METHODS:
            return False
        return not all(self._is_known(callee, call) for callee in self.calls.outside(call))

    def _is_known(self, callee: Origin, call: ast.Call) -> bool:
        if isinstance(callee, str):
            return libraries.is_known(callee)
        if isinstance(callee, ast.Attribute) and callee is call.func:
            owners = self.origins.of(callee.value)
            return bool(owners) and all(map(self._is_known_object, owners))
        return self._is_known_object(callee)

    def _is_known_object(self, origin: Origin) -> bool:
        """Whether a known library made it, or it is of a class that inherits only from such."""
        if isinstance(origin, Instance):
            bases = self.program.library_bases(origin.cls)
            is_module = any(base.startswith("torch.nn.") for base in bases)
            return bool(bases) and all(map(libraries.is_known, bases)) and not is_module
        if isinstance(origin, ast.Call) and (name := self.calls.library(origin)):
            return (libraries.is_known(name) and not self.origins.has_unknown_class(origin)) or (
                libraries.only_keeps(name)
            )
        return not self.origins.has_unknown_class(origin)

    def lends_parameters(self, call: ast.expr) -> bool:
        """Whether it calls unread code with a model or an optimizer, or an object made with one."""
        if not isinstance(call, ast.Call):
            return False
        if self.program.qualified(call.func) in ("builtins.eval", "builtins.exec"):
            return True
        if self.models.callee(call) in (Callee.MODEL, Callee.MODULE, Callee.WEIGHTLESS):
            return False
        if self.is_unknown(call) and any(map(self._is_trained, arguments(call))):
            return True
        made = (o for o in self.origins.of(receiver(call) or call.func) if isinstance(o, ast.Call))
        return any(
            self.is_unknown(maker)
            and maker not in self.models.made
            and not self.is_optimizer(maker)
            and any(map(self._is_trained, arguments(maker)))
            for maker in made
        )

    def _is_trained(self, value: ast.expr) -> bool:
        is_listed = any(
            last_name(node) in _GIVE_PARAMETERS - {"state_dict"} for node in parts(value)
        )
        return is_listed or value in self.models or self.is_optimizer(value)

    # Optimizers

    def is_optimizer(self, node: ast.expr) -> bool:
        """Whether it may be one of the optimizers, by its spelling or by where it was made."""
        if not isinstance(node, ast.Call) and last_name(node) in map(last_name, self.optimizers):
            return bool(last_name(node))
        made = {o for o in self.origins.of(node) if isinstance(o, ast.Call | Instance)}
        return any(not made.isdisjoint(self.origins.of(own)) for own in self.optimizers if made)

    def _is_step(self, node: ast.expr) -> bool:
        owner = receiver(node) if isinstance(node, ast.Call) and last_name(node) == "step" else None
        return owner is not None and self.is_optimizer(owner)

    # Gradients and weights

    def uses_gradients(self, node: ast.expr) -> bool:
        """Whether it is seen to read or change a gradient, other than by clearing it."""
        if isinstance(node, ast.Call):
            if last_name(node) in ("attrgetter", "getattr"):
                return any(is_constant(value, "grad") for value in node.args)
            names = (callee for callee in self.calls.outside(node) if isinstance(callee, str))
            return any(map(libraries.is_clip, names))
        if not isinstance(node, ast.Name | ast.Attribute):
            return False
        if name := self.program.qualified(node):
            return libraries.is_clip(name) and not self.program.call_of(node)
        return last_name(node) in ("grad", "_grad") and self.reads_value(node)

    def reads_value(self, grad: ast.expr) -> bool:
        if not isinstance(grad, ast.Attribute) or self.program.qualified(grad):
            return False
        parent = self.program.parent(grad)
        if isinstance(parent, ast.Compare):
            return not is_constant(parent.comparators[0], None)
        is_flag = last_name(parent) in ("detach_", "is_sparse", "requires_grad_")
        return not (is_flag or self.clears(grad))

    def clears(self, node: ast.expr) -> bool:
        """Whether it is ``zero_grad``, or the ``p.grad`` of ``p.grad = None`` or ``.zero_()``."""
        if not (isinstance(node, ast.Attribute) and node.attr == "grad"):
            return isinstance(node, ast.Attribute) and node.attr == "zero_grad"
        return is_constant(self.program.assigned(node), None) or self.written_by(node) == "zero_"

    def edits_weights(self, node: ast.expr) -> bool:
        """Whether it may change a tensor of which autocast keeps a float16 copy."""
        if isinstance(node, ast.Call):
            is_step = last_name(node) == "step" and not arguments(node)
            return is_step or last_name(node) == "load_state_dict"
        if not isinstance(node, ast.Name | ast.Attribute) or last_name(node) == "grad":
            return False
        if not self.written_by(node):
            return False
        if isinstance(node, ast.Attribute) and node.attr == "data":
            return last_name(node.value) != "grad"
        if is_store(node) and not isinstance(self.program.parent(node), ast.AugAssign):
            return False
        is_part = self.models.owns(node) and self.is_without_grad(node)
        return is_part or (self.may_be_parameter(node) and last_name(node) != "param_groups")

    def may_be_parameter(self, node: ast.expr) -> bool:
        """Whether it is seen to be taken from a module or an optimizer."""
        made = (o.node if isinstance(o, Item | Row) else o for o in self.origins.of(node))
        names = {last_name(o) for o in made if isinstance(o, ast.Attribute | ast.Call)}
        return not names.isdisjoint(("bias", "data", "weight", *_GIVE_PARAMETERS))

    def written_by(self, tensor: ast.expr) -> str | None:
        """The in-place method, or ``=``, that writes to a tensor."""
        program = self.program
        node: ast.AST = tensor
        while isinstance(parent := program.parent(node), ast.Attribute | ast.Subscript):
            if parent.value is not node:
                break
            if last_name(parent).endswith("_") and program.call_of(parent):
                is_flag = last_name(parent) in ("requires_grad_", "detach_", "share_memory_")
                return None if is_flag or last_name(parent).endswith("__") else last_name(parent)
            if last_name(parent) not in ("", "data"):
                return None
            node = parent
        is_rebound = isinstance(node, ast.Name) and not isinstance(parent, ast.AugAssign)
        return "=" if is_store(node) and not is_rebound else None

    def is_without_grad(self, node: ast.AST) -> bool:
        """Whether it stands under ``no_grad`` within its function."""
        around = self.program.ancestors(node)
        modes = [i.context_expr for n in around if isinstance(n, ast.With) for i in n.items]
        modes += getattr(self.program.routine(node), "decorator_list", [])
        return any(last_name(mode) in NO_GRAD for mode in modes)
