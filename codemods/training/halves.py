"""Whether a tensor is float16 under autocast."""

from __future__ import annotations

import ast
import re

from codemods.program.module import Module
from codemods.training.flow import assigned, keyword, last_name, stores, values

_CAST_DOWN = re.compile(r"(?:b|add|baddb)?mm|matmul|einsum|linear|conv\dd|half")
# Autocast runs these in float32, or they make a tensor of the default type.
_WIDE = re.compile(
    r"float|double|long|int|bool|byte|(?:log_)?softmax|exp|log|pow|sum|cumsum|norm|normalize|cdist"
    r"|layer_norm|cosine_similarity|zeros|ones|empty|full|eye|arange|randn?|tensor|\w*Tensor"
)
_SAME_TYPE = re.compile(
    r"(?:view|reshape|expand)(?:_as)?|permute|transpose|t|T|contiguous|clone|detach|data|flatten"
    r"|(?:un)?squeeze|repeat|masked_fill_?|(?:div|mul|add|sub)_?|tanh|relu|leaky_relu|sigmoid"
    r"|dropout|triu|tril|gather|new(?:_zeros|_ones|_empty)?|(?:zeros|ones|empty)_like|cuda"
)
_SCORES = re.compile(r"score|logit|att(?:n|ention|$|_)|energ|align|(?:^|_)sim|dots?(?:$|_)")
_NO_SCORES = re.compile(r"mask|bias|beam|prob")
_MAX_STEPS = 30


def is_half(module: Module, tensor: ast.expr) -> bool:
    """Whether the tensor comes from a product or a layer, or by its name holds such scores."""
    return _Tracer(module).trace(tensor) is True


class _Tracer:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.steps = 0

    def trace(self, node: ast.expr) -> bool | None:
        """True for float16, False for another type, None for no telling."""
        self.steps += 1
        if self.steps > _MAX_STEPS:
            return None
        match node:
            case ast.BinOp(op=ast.MatMult()):
                return True
            case ast.BinOp(left, ast.Mult() | ast.Div(), right):  # The other is mostly a number.
                if any("Tensor(" in ast.unparse(v) for v in (right, *values(self.module, right))):
                    return False
                first = self.trace(left)
                return self.trace(right) if first is None else first
            case ast.BinOp(left, ast.Add() | ast.Sub(), right):
                # A bias or a mask is float32, and so is any sum with it.
                terms = {self.trace(n) for n in (left, right) if not isinstance(n, ast.Constant)}
                return terms.pop() if len(terms) == 1 else False
            case ast.Subscript(value) | ast.UnaryOp(operand=value):
                return self.trace(value)
            case ast.Attribute(value, name) if _SAME_TYPE.fullmatch(name):
                return self.trace(value)
            case ast.Name():
                return self._variable(node)
            case ast.Call():
                return self._result(node)
        return None

    def _variable(self, node: ast.Name) -> bool | None:
        line = self.module.statement(node).lineno
        earlier = [s for s in stores(self.module, node) if getattr(s, "lineno", 0) < line]
        value = next(filter(None, (assigned(self.module, s) for s in reversed(earlier))), None)
        known = self.trace(value) if value else None
        if known is None and _SCORES.search(node.id) and not _NO_SCORES.search(node.id):
            return True
        return known

    def _result(self, call: ast.Call) -> bool | None:
        name = last_name(call.func)
        dtype = keyword(call, "dtype", 0 if name in ("to", "type") else None)
        if dtype is not None and re.fullmatch(r"b?float\d*|half|double|long", last_name(dtype)):
            return last_name(dtype) in ("float16", "half")
        if _CAST_DOWN.fullmatch(name) or self._is_linear_layer(call.func):
            return True
        if _WIDE.fullmatch(name):
            return False
        if name == "type_as" and call.args:
            return self.trace(call.args[0])
        if isinstance(call.func, ast.Attribute) and (_SAME_TYPE.fullmatch(name) or name == "to"):
            is_function = last_name(call.func.value) in ("torch", "F", "functional", "self")
            return self.trace(call.args[0] if is_function and call.args else call.func.value)
        return None

    def _is_linear_layer(self, node: ast.expr) -> bool:
        built = (assigned(self.module, store) for store in stores(self.module, node))
        names = (last_name(value.func) for value in built if isinstance(value, ast.Call))
        return any(re.fullmatch(r"Linear|Conv\dd", name) for name in names)
