"""Which torch operation an expression is, and whether autocast bears on it."""

from __future__ import annotations

import ast
from functools import cache

from codemods.program.syntax import arguments, last_name, receiver, same
from codemods.torch_api import libraries, precision
from codemods.training.precision.effects import Effects
from codemods.training.precision.models import Callee

_OPERATORS = {ast.MatMult: "matmul", ast.Pow: "pow"}


class Operations:
    def __init__(self, effects: Effects) -> None:
        self.effects, self.models = effects, effects.models
        self.calls, self.program = effects.calls, effects.program
        self.name = cache(self._name)

    def _name(self, node: ast.AST | None) -> str:
        """The torch function, or the method of what may be a tensor. Empty for anything else."""
        if isinstance(node, ast.BinOp):
            return _OPERATORS.get(type(node.op), "")
        if not isinstance(node, ast.Call) or self.models.callee(node):
            return ""
        for callee in self.calls.outside(node):
            if isinstance(callee, str) and callee.startswith("torch."):
                return callee.rpartition(".")[2]
            if callee is node.func and isinstance(callee, ast.Attribute):
                return callee.attr
        return ""

    def operands(self, node: ast.expr) -> list[ast.expr]:
        if isinstance(node, ast.BinOp):
            return [node.left, node.right]
        if not isinstance(node, ast.Call):
            return []
        owner = None if self.calls.library(node) else receiver(node)
        return [*filter(None, [owner]), *arguments(node)]

    def runs_model(self, node: ast.expr) -> bool:
        callee = self.models.callee(node)
        if isinstance(node, ast.Call) and self._rebuilds_model(node):
            return False
        if callee is Callee.PART and isinstance(node, ast.Call):
            return self.is_used(node) or self.models.is_module(node.func)
        return callee is Callee.MODEL or self._lends_model(node)

    def runs_module(self, node: ast.expr) -> bool:
        return self.runs_model(node) or self.models.callee(node) is Callee.MODULE

    def _lends_model(self, node: ast.expr) -> bool:
        """Whether unknown code computes something with a model that it is given."""
        if not (isinstance(node, ast.Call) and arguments(node) and self.is_used(node)):
            return False
        if not (self.effects.is_unknown(node) or self.name(node) in precision.MODULE_RUNNERS):
            return False
        is_given = any(value in self.models for value in arguments(node))
        return is_given and not libraries.is_class(last_name(node))

    def _rebuilds_model(self, node: ast.Call) -> bool:
        """Like ``model = load(model, path)``."""
        parent = self.program.parent(node)
        targets = parent.targets if isinstance(parent, ast.Assign) else []
        values = (v for v in (*arguments(node), receiver(node)) if v and last_name(v))
        return any(
            last_name(target) == last_name(value) and same(target, value) and value in self.models
            for value in values
            for target in targets
        )

    def may_lower(self, node: ast.expr) -> bool:
        """Whether apex may have run it, or something inside it, in float16."""
        if self.name(node) in precision.LOWERED or self.runs_module(node):
            return True
        if not (isinstance(node, ast.Call) and arguments(node) and self.is_used(node)):
            return False
        if self._rebuilds_model(node):
            return False
        is_method = receiver(node) is not None and not self.calls.library(node)
        return self.models.callee(node) is Callee.VALUE or (
            is_method and self.effects.is_unknown(node) and self.effects.lends_parameters(node)
        )

    def may_run_model(self, node: ast.expr) -> bool:
        """False only for what is known to run neither a model nor a product."""
        if self.name(node) in precision.LOWERED or self.runs_module(node):
            return True
        if not isinstance(node, ast.Call) or self._rebuilds_model(node):
            return False
        is_value = isinstance(node.func, ast.Call | ast.Subscript) or self.models.callee(node)
        return self.is_used(node) and (bool(is_value) or self.effects.is_unknown(node))

    def is_cast(self, node: ast.expr) -> bool:
        """Whether autocast is seen to bear on it."""
        return self.name(node) in precision.CAST_BY_AUTOCAST or self.may_lower(node)

    def may_need_autocast(self, node: ast.expr) -> bool:
        """False only for what is known to do the same outside autocast, whatever it is given."""
        return self.is_cast(node) or self.effects.is_unknown(node) or self.may_run_model(node)

    def is_used(self, node: ast.expr) -> bool:
        return not isinstance(self.program.parent(node), ast.Expr)
