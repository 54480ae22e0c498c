"""What a call may do to gradients and weights.

A call is harmless if it resolves to code that we have read or to a known library function. Any
other call is unknown, and may do anything to the parameters that it can get hold of.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Collection
from functools import cache, cached_property

from codemods.program.graph import Search
from codemods.program.origins import DISPLAYS, Added, Instance, Item, Origin, Row
from codemods.program.program import closure
from codemods.program.syntax import (
    argument,
    arguments,
    is_constant,
    is_store,
    last_name,
    position,
    receiver,
    root,
)
from codemods.torch_api import libraries
from codemods.training.iterations import Iterations
from codemods.training.loop import Optimizer
from codemods.training.models import Callee, Models
from codemods.training.parameters import parameters_of

NO_GRAD = ("no_grad", "inference_mode")
_RUN_TEXT = ("builtins.eval", "builtins.exec")


class Effects:
    def __init__(
        self, models: Models, optimizers: Collection[Optimizer], iterations: Iterations
    ) -> None:
        self.models, self.optimizers, self.iterations = models, optimizers, iterations
        self.calls, self.program, self.origins = models.calls, models.program, models.origins
        self.is_unknown = cache(self._is_unknown)
        self._holds, self.inside = cache(self._find_holder), cache(self._list_inside)
        self._holders: Search[Origin, bool] = Search(self.inside, self.is_holder)
        self._opaque: Search[Origin, bool] = Search(self.inside, self._is_opaque)
        self._keepers = cache(self._search_for_keepers)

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

    def reaches_parameters(self, call: ast.expr) -> bool:
        """Whether it is an unknown call that may have a way to the parameters."""
        return self._reaches(call, surely=False)

    def is_given_parameters(self, call: ast.expr) -> bool:
        """Whether it is an unknown call of, or with, something that was given the parameters."""
        return self._reaches(call, surely=True)

    def _reaches(self, call: ast.expr, surely: bool) -> bool:
        if isinstance(call, ast.Call) and self.program.qualified(call.func) in _RUN_TEXT:
            return True
        if not (isinstance(call, ast.Call) and self.is_unknown(call)):
            return False
        if self._is_forward(call):
            return False  # A library's forward pass is taken to leave gradients alone.
        # Of an object that we cannot trace, the project's methods of that name have been read.
        surely = surely or bool(receiver(call) and self.calls.may_run(call))
        is_step = any(call in optimizer.steps for optimizer in self.optimizers)
        return not is_step and any(self._holds(node, surely) for node in _operands(call))

    def _is_forward(self, call: ast.Call) -> bool:
        """Whether it calls a module, or a module calls an attribute of its own on some data."""
        callee, program = self.models.callee(call), self.program
        if callee in (Callee.MODEL, Callee.MODULE, Callee.WEIGHTLESS):
            return True
        cls = program.instance_of(root(call.func))
        bases = program.library_bases(cls) if cls else []
        is_layer = callee and cls and (self.models.has_weights(cls) or "torch.nn.Module" in bases)
        is_used = not isinstance(program.parent(call), ast.Expr)
        given = (value for value in arguments(call) if not isinstance(value, ast.Starred))
        return bool(is_layer and is_used and arguments(call)) and not any(
            last_name(origin) in libraries.PARAMETER_METHODS
            for value in given
            for origin in self.origins.of(value)
            if isinstance(origin, ast.Call)
        )

    def may_step(self, call: ast.expr, optimizer: Optimizer) -> bool:
        """Whether it is an unknown call that is given the optimizer, or an object that was."""
        if not isinstance(call, ast.Call):
            return False
        if not (optimizer.handed and (self.is_unknown(call) or "step" in last_name(call))):
            return False
        made = (origin for node in _operands(call) for origin in self.origins.of(node))
        return call in optimizer.handed or bool(self._keepers(optimizer).among(made))

    def _search_for_keepers(self, optimizer: Optimizer) -> Search[Origin, bool]:
        owners = (o for o in map(receiver, optimizer.handed) if o and o not in optimizer.holders)
        kept = (o for owner in owners for o in self.origins.of(owner) if not isinstance(o, str))
        keepers = {*optimizer.handed, *kept}
        return Search(self.inside, lambda o: (o.node if isinstance(o, Instance) else o) in keepers)

    # Parameters

    def may_hold_parameters(self, node: ast.expr) -> bool:
        return self._holds(node, False)

    def holds_parameters(self, node: ast.expr) -> bool:
        return self._holds(node, True)

    def _find_holder(self, node: ast.expr, surely: bool) -> bool:
        origins = self.origins.of(node)
        if not surely and (not origins or self._opaque.among(origins)):
            return True
        return bool(self._holders.among(origins)) or self.models.owns(node)

    def _is_opaque(self, origin: Origin) -> bool:
        """Whether a value may lead to more than ``inside`` tells."""
        if isinstance(origin, ast.Call):
            name = self.calls.library(origin)
            return name.startswith("torch.nn.") and name.endswith("Parameter")
        opaque = ast.arg | ast.Name | ast.FunctionDef | ast.Lambda | ast.ClassDef | Instance
        return isinstance(origin, opaque)

    def is_holder(self, origin: Origin) -> bool:
        if isinstance(origin, str):
            return origin.partition(".")[0] in self._exposed
        if origin in self._exposed or origin in self._trained:
            return True
        name = last_name(origin) if isinstance(origin, ast.Call) else ""
        # A variable that `exec` may have set has that call as an origin, and may hold anything.
        return name in (*libraries.PARAMETER_METHODS, "exec", "master_params")

    def _list_inside(self, origin: Origin) -> list[Origin]:
        """The values that one may keep a reference to."""
        nodes: list[ast.expr] = []
        if isinstance(origin, Item | Row):
            return [origin.node]
        if isinstance(origin, Added):
            nodes = origin.node.args if isinstance(origin.node, ast.Call) else [origin.node]
        elif isinstance(origin, DISPLAYS | ast.GeneratorExp):
            return self.origins.items(origin)
        elif isinstance(origin, ast.Attribute):
            nodes = [origin.value]
        elif isinstance(origin, Instance) and isinstance(origin.node, ast.Call):
            nodes = arguments(origin.node)
        elif isinstance(origin, ast.Call) and self._may_keep_operands(origin):
            nodes = _operands(origin)
        return [inner for node in nodes for inner in self.origins.of(node)]

    def _may_keep_operands(self, call: ast.Call) -> bool:
        """False for a forward pass and for arithmetic, which give new tensors."""
        if self._is_forward(call):
            return False
        name = self.calls.library(call)
        if name.startswith(("torch.", "numpy.")):
            return name.startswith("torch.optim.") or (".nn." in name and libraries.is_class(name))
        return bool(name) or last_name(call) == "items" or self.is_unknown(call)

    @cached_property
    def _trained(self) -> set[Origin]:
        """Where the models, the optimizers and what these were given are made."""
        found: set[Origin] = set(self.models.made)
        for node in (node for optimizer in self.optimizers for node in optimizer.given):
            found.update(self.origins.of(node))
            found.update(parameters_of(node, self.models))
        return {origin for origin in found if not isinstance(origin, ast.Constant | Added)}

    @cached_property
    def _exposed(self) -> set[Origin]:
        """The unknown libraries and objects that were handed a model or its parameters."""
        program = self.program
        given = [*self.models.flow.exits]
        for name in ("parameters", "named_parameters"):
            given += filter(None, map(program.call_of, program.attributes(name)))
        found: set[Origin] = set()
        for call in filter(None, map(program.call_around, given)):
            name, owner = self.calls.library(call), receiver(call)
            if self.is_unknown(call) and not name and owner:
                found.update(
                    o for o in self.origins.of(owner) if isinstance(o, ast.Call | Instance)
                )
            elif self.is_unknown(call) and self._precedes_training(call):
                found.add(name.partition(".")[0])  # It may keep them in a global of its own.
        return found - sys.stdlib_module_names

    def _precedes_training(self, call: ast.Call) -> bool:
        """Whether a call is made for its effect, and a step may follow it."""
        program, calls = self.program, self.calls
        steps = [step for optimizer in self.optimizers for step in optimizer.steps]
        stepping = set(calls.above(steps))

        def callers(site: ast.Call) -> list[ast.Call]:
            routine = program.routine(site)
            return [] if isinstance(routine, ast.Module) else calls.callers(routine)

        def step_follows(site: ast.Call) -> bool:
            routine, start = program.routine(site), [site, *program.loops(site)][-1]
            is_callback = not (isinstance(routine, ast.Module) or callers(site))
            later = (node for node in calls.body(routine) if position(node) > position(start))
            return (is_callback and routine not in stepping) or any(
                node in steps or not stepping.isdisjoint(calls.may_run(node)) for node in later
            )

        is_for_effect = isinstance(program.parent(call), ast.Expr)
        return is_for_effect and any(map(step_follows, closure([call], callers)))

    # Gradients and weights

    def uses_gradients(self, node: ast.expr) -> bool:
        """Whether it reads or changes the gradient of a parameter."""
        if isinstance(node, ast.Call) and self.program.qualified(node.func) == "builtins.getattr":
            return any(is_constant(key, "grad") for key in node.args[1:2])
        if isinstance(node, ast.Call):
            names = (callee for callee in self.calls.outside(node) if isinstance(callee, str))
            is_getter = any(is_constant(value, "grad") for value in node.args)
            return any(libraries.is_clip(n) or (is_getter and "operator." in n) for n in names)
        if not isinstance(node, ast.Name | ast.Attribute):
            return False
        if name := self.program.qualified(node):
            return libraries.is_clip(name) and not self.program.call_of(node)
        if not (isinstance(node, ast.Attribute) and node.attr in ("grad", "_grad")):
            return False
        return self.reads_value(node) and self.may_hold_parameters(node.value)

    def reads_value(self, grad: ast.expr) -> bool:
        is_attribute = isinstance(grad, ast.Attribute) and not self.program.qualified(grad)
        return is_attribute and not self._ignores_value(grad)

    def _ignores_value(self, grad: ast.expr) -> bool:
        parent = self.program.parent(grad)
        if isinstance(parent, ast.Compare):
            return is_constant(parent.comparators[0], None)
        return self.clears(grad) or last_name(parent) in ("detach_", "is_sparse", "requires_grad_")

    def clears(self, grad: ast.expr) -> bool:
        """Whether it is the ``p.grad`` of ``p.grad = None`` or of ``p.grad.zero_()``."""
        if not (isinstance(grad, ast.Attribute) and grad.attr == "grad"):
            return False
        return is_constant(self.program.assigned(grad), None) or self.written_by(grad) == "zero_"

    def sets_gradients(self, node: ast.expr) -> bool:
        is_grad = isinstance(node, ast.Attribute) and self.uses_gradients(node)
        return is_grad and self.written_by(node) is not None

    def edits_weights(self, node: ast.expr) -> bool:
        """Whether it may change a tensor of which autocast keeps a float16 copy."""
        if isinstance(node, ast.Call):
            is_step = last_name(node) == "step" and not arguments(node)
            return is_step or last_name(node) == "load_state_dict"
        if not self.written_by(node) or last_name(node) == "grad":
            return False
        if last_name(node) == "data":
            return isinstance(node, ast.Attribute) and last_name(node.value) != "grad"
        if isinstance(node, ast.Name) and any(map(self._is_weight_data, self.origins.of(node))):
            return True
        is_variable = isinstance(node, ast.Name | ast.Attribute)
        return is_variable and self.is_without_grad(node) and self._is_leaf(node)

    def _is_weight_data(self, origin: Origin) -> bool:
        if not (isinstance(origin, ast.Attribute) and origin.attr == "data"):
            return False
        return last_name(origin.value) != "grad" and self._is_leaf(origin.value)

    def _is_leaf(self, node: ast.expr) -> bool:
        made = self.origins.of(node)
        wants_grad = any(isinstance(o, ast.Call) and argument(o, "requires_grad") for o in made)
        return wants_grad or last_name(node) in ("weight", "bias") or self._holds(node, True)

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


def _operands(call: ast.Call) -> list[ast.expr]:
    values = [a.value if isinstance(a, ast.Starred) else a for a in arguments(call)]
    return [receiver(call) or call.func, *values]
