"""Follow the tensors that may be float16, to the operations for which that matters."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Iterator

from codemods.program.constants import numbers
from codemods.program.program import Routine
from codemods.program.syntax import (
    argument,
    arguments,
    is_constant,
    is_literal,
    is_load,
    is_store,
    items,
    last_name,
    receiver,
    root,
)
from codemods.program.values import Flow
from codemods.torch_api import precision
from codemods.training.precision.models import Callee
from codemods.training.precision.operations import Operations

_GIVE_FLOAT32 = (
    precision.NEVER_HALF | precision.LOSSES | precision.FLOAT_ON_CUDA | precision.FLOAT_UNDER_APEX
) | {"cpu"}
_MAX_TARGETS = 4


class HalfValues:
    """An expression is in it if it may be a float16 tensor, or a container of one."""

    def __init__(
        self, ops: Operations, sources: Iterable[ast.AST] = (), losses: Collection[ast.expr] = ()
    ) -> None:
        self.ops, self.calls, self.program = ops, ops.calls, ops.program
        self._losses = {store for loss in losses for store in self.program.definitions(loss)}
        self.flow = Flow(self.calls, self._derived, is_nested=True, ends=self._ends)
        self._done = 0
        self.add(sources)

    def _ends(self, node: ast.expr) -> bool:
        """A tensor that is multiplied in place keeps its own dtype."""
        parent, call = self.program.parent(node), self.program.call_around(node)
        is_factor = isinstance(parent, ast.AugAssign) and isinstance(parent.op, ast.Mult | ast.Div)
        return is_factor or bool(call and (self._is_loss(node) or self._is_anyones(call)))

    def _is_loss(self, node: ast.expr) -> bool:
        """What is handed a loss only logs it."""
        stores = self.program.definitions(node) if isinstance(node, ast.Name) else []
        return not self._losses.isdisjoint(stores)

    def _is_anyones(self, call: ast.Call) -> bool:
        """Whether it may run so many functions that following them would flood the program."""
        return len(self.calls.targets(call)) > _MAX_TARGETS

    def __contains__(self, node: ast.AST | None) -> bool:
        return node in self.flow.holders or node in self.flow.containers

    def add(self, sources: Iterable[ast.AST]) -> None:
        pending = list(sources)
        while pending:
            for node in pending:
                self.flow.add(node, (0,) if self._has_indices(node) else ())
            new = list(self.flow.reached[self._done :])
            self._done += len(new)
            pending = [u for _, u in self._uses(new) if u not in self and self._passes_on(u)]

    def _has_indices(self, node: ast.AST) -> bool:
        """Whether it is the pair of values and indices that ``max(dim)`` gives, taken apart."""
        if not (isinstance(node, ast.Call) and self.ops.name(node) in precision.WITH_INDICES):
            return False
        parent = self.program.parent(node)
        targets = parent.targets if isinstance(parent, ast.Assign) else []
        is_unpacked = any(len(items(target)) == 2 for target in targets)
        return is_unpacked or (isinstance(parent, ast.Subscript) and is_constant(parent.slice, 1))

    def uses(self) -> Iterator[tuple[ast.expr, ast.expr]]:
        """Each such expression that is an operand, with its call or its operator."""
        return self._uses(list(self.flow.reached))

    def _uses(self, nodes: Iterable[ast.expr]) -> Iterator[tuple[ast.expr, ast.expr]]:
        program = self.program
        for node in nodes:
            parent = program.parent(node)
            if call := program.call_around(node):
                yield node, call
            elif isinstance(parent, ast.BinOp):
                yield node, parent
            elif isinstance(parent, ast.Attribute) and (call := program.call_of(parent)):
                yield node, call

    def needs_autocast(self, node: ast.expr, use: ast.expr) -> bool:
        """False only if the use is known to take a float16 operand as well outside autocast."""
        if self.ops.name(use) in precision.CAST_BY_AUTOCAST or self.ops.models.callee(use):
            return True
        if not isinstance(use, ast.Call) or self._is_loss(node):
            return False
        if self.ops.effects.is_unknown(use):
            is_record = not (self.ops.is_used(use) or self.calls.library(use))  # As by a logger.
            return node is not receiver(use) and not is_record
        return self._is_opaque(use) and bool(self.calls.find(use, self.ops.is_cast))

    def _is_opaque(self, call: ast.Call) -> bool:
        """Whether it runs code of the project that its arguments cannot be followed into."""
        return self._is_anyones(call) or any(
            isinstance(code, ast.Lambda)
            or code.name in ("forward", "__call__")
            or len(self.calls.bind(call, code)) < len(arguments(call))
            for code in self.calls.may_run(call)
        )

    def needs_float32(self, node: ast.expr, use: ast.expr) -> bool:
        """Whether apex widened this operand, and autocast would not."""
        name, is_first = self.ops.name(use), self.ops.operands(use)[:1] == [node]
        if name in ("cpu", "numpy"):
            return is_first and not (self._becomes_number(use) or self._is_loss(root(node)))
        return is_first and name in precision.FLOAT_UNDER_APEX

    def _becomes_number(self, node: ast.AST) -> bool:
        while isinstance(parent := self.program.parent(node), ast.Attribute):
            if parent.attr not in precision.RESHAPES:
                return parent.attr in precision.NEVER_HALF - {"numpy"}
            node = self.program.call_of(parent) or parent
        return False

    def _passes_on(self, use: ast.expr) -> bool:
        """Whether the result is float16 too. The flow itself goes through plain functions."""
        if not isinstance(use, ast.Call):
            return self.ops.name(use) != "pow"
        if name := self.ops.name(use):
            is_cast = name in ("to", "type") and any(map(self._is_other_dtype, arguments(use)))
            return not (name in _GIVE_FLOAT32 or is_cast or name in ("append", "extend"))
        callee = self.ops.models.callee(use)
        if callee is Callee.WEIGHTLESS:
            made = self.calls.origins.of(use.func)
            names = (self.calls.library(o) for o in made if isinstance(o, ast.Call))
            return not all("loss" in name.lower() for name in names)
        library = self.calls.library(use)
        is_module = self._is_opaque(use)
        is_builtin = library in ("builtins.abs", "builtins.max", "builtins.min", "builtins.sum")
        return bool(callee) or is_module or is_builtin or self.ops.effects.is_unknown(use)

    def _is_other_dtype(self, node: ast.expr) -> bool:
        name = self.program.qualified(node)
        return name.startswith("torch.") and name not in precision.HALF_DTYPES

    def _derived(self, node: ast.expr) -> ast.expr | None:
        parent = self.program.parent(node)
        if isinstance(parent, ast.Attribute) and not self.program.call_of(parent):
            return parent if is_load(parent) and parent.attr not in precision.NEVER_HALF else None
        if isinstance(parent, ast.Subscript) and parent.value is node and is_load(parent):
            return parent
        is_sign = isinstance(parent, ast.UnaryOp) and not isinstance(parent.op, ast.Not)
        return parent if is_sign and isinstance(parent, ast.expr) else None


def halved_by_hand(ops: Operations) -> Iterator[ast.expr]:
    """Where the code itself makes float16 data. Halving a whole module does not count."""
    program = ops.program
    dtypes = Flow(ops.calls)
    for node in (*program.attributes("float16"), *program.attributes("half")):
        if program.qualified(node) in precision.HALF_DTYPES:
            dtypes.add(node)
    for module in program.mentioning("float16"):
        for text in module.nodes(ast.Constant):
            if (
                is_constant(text, "float16")
                and last_name(program.call_around(text)) != "add_argument"
            ):
                dtypes.add(text)
    named = (*program.attributes("half"), *program.attributes("HalfTensor"))
    made = [*map(program.call_of, named), *map(program.call_around, dtypes.exits)]
    for call in filter(None, made):
        owner = receiver(call)
        is_module = ops.models.owns(owner) or (owner and ops.calls.classes(owner))
        if not (is_module or last_name(call) in ("autocast", "finfo", "initialize", "print")):
            yield call


def oversized_fills(
    ops: Operations, routines: Iterable[Routine]
) -> Iterator[tuple[ast.expr, ast.expr, float]]:
    """Each tensor that is filled with a number that float16 cannot hold, with that number."""
    program = ops.program
    for node in (node for routine in dict.fromkeys(routines) for node in ops.calls.body(routine)):
        tensor: ast.expr | None
        if isinstance(node, ast.Subscript) and is_store(node):
            tensor, value = node.value, program.assigned(node)
            if not (value and is_literal(value)):
                continue
        elif isinstance(node, ast.Call) and last_name(node) in precision.FILLS:
            is_function = bool(program.qualified(node.func))
            tensor = argument(node, "input", 0) if is_function else receiver(node)
            index = precision.FILLS[last_name(node)] + is_function
            value = argument(node, "value", index) or argument(node, "fill_value")
        else:
            continue
        size = max(numbers(program, value) if value else [], key=abs, default=0)
        is_cast = isinstance(node, ast.Call) and argument(node, "dtype")
        if tensor and value and abs(size) > precision.HALF_MAX and not is_cast:
            yield tensor, value, size
