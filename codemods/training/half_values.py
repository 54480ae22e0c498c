"""Follow the tensors that may be float16, to the operations for which that matters."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Iterator

from codemods.program.syntax import arguments, is_constant, is_load, items, last_name, receiver
from codemods.program.values import Flow
from codemods.torch_api import precision
from codemods.training.models import Callee
from codemods.training.operations import Operations

_NEED_AUTOCAST = precision.LOWERED | precision.PROMOTED | precision.LOSSES | precision.FLOAT_ON_CUDA
_GIVE_FLOAT32 = (
    precision.NEVER_HALF | precision.LOSSES | precision.FLOAT_ON_CUDA | precision.FLOAT_UNDER_APEX
) | {"cpu"}


class HalfValues:
    """An expression is in it if it may be a float16 tensor, or a container of one."""

    def __init__(
        self, ops: Operations, sources: Iterable[ast.AST] = (), widened: Collection[ast.expr] = ()
    ) -> None:
        self.ops, self.calls, self.program = ops, ops.calls, ops.program
        self.widened = widened
        self.flow = Flow(self.calls, self._derived, is_nested=True, ends=self._ends)
        self.add(sources)

    def _ends(self, node: ast.expr) -> bool:
        """A tensor that is multiplied in place keeps its own dtype."""
        parent = self.program.parent(node)
        is_factor = isinstance(parent, ast.AugAssign) and isinstance(parent.op, ast.Mult | ast.Div)
        return is_factor or node in self.widened

    def __contains__(self, node: ast.AST | None) -> bool:
        return node in self.flow.holders or node in self.flow.containers

    def add(self, sources: Iterable[ast.AST]) -> None:
        pending = list(sources)
        while pending:
            for node in pending:
                self.flow.add(node, (0,) if self._has_indices(node) else ())
            pending = [use for _, use in self.uses() if use not in self and self._passes_on(use)]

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
        program = self.program
        for node in [*self.flow.holders, *self.flow.containers]:
            parent = program.parent(node)
            if call := program.call_around(node):
                yield node, call
            elif isinstance(parent, ast.BinOp):
                yield node, parent
            elif isinstance(parent, ast.Attribute) and (call := program.call_of(parent)):
                yield node, call

    def needs_autocast(self, use: ast.expr) -> bool:
        """Whether it may fail, or lose range, on a float16 operand outside autocast."""
        if self.ops.name(use) in _NEED_AUTOCAST or self.ops.models.callee(use):
            return True
        if not isinstance(use, ast.Call):
            return False
        is_function = bool(self.calls.library(use))
        return self._runs_own_module(use) or (is_function and self.ops.effects.is_unknown(use))

    def _runs_own_module(self, call: ast.Call) -> bool:
        return any(f.name in ("forward", "__call__") for f in self.calls.targets(call))

    def needs_float32(self, node: ast.expr, use: ast.expr, device: str) -> bool:
        """Whether apex widened this operand, and autocast would not."""
        name, is_first = self.ops.name(use), self.ops.operands(use)[:1] == [node]
        if name in ("cpu", "numpy"):
            return is_first and not self._becomes_number(use)
        if device == "cpu" and name in precision.PROMOTED:
            return True
        is_left_by_cpu = device == "cpu" and name in precision.FLOAT_ON_CUDA
        return is_first and (name in precision.FLOAT_UNDER_APEX or is_left_by_cpu)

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
        is_module = self._runs_own_module(use)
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
