"""Whether a tensor is float16 under autocast, and the value of a numeric constant."""

from __future__ import annotations

import ast
import re

from codemods.analysis.module import Module
from codemods.analysis.names import definitions
from codemods.analysis.native.flow import assigned, keyword, last_name, stores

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
                first = self.trace(left)
                return self.trace(right) if first is None else first
            case ast.BinOp(left, ast.Add() | ast.Sub(), right):
                both = self.trace(left), self.trace(right)
                return False if False in both else both[0] or both[1]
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


def number(module: Module, node: ast.expr, depth: int = 0) -> float | None:
    """The value of a literal, of ``-2 ** 32 + 1``, or of a name that is bound once to one."""
    if depth > 8:
        return None
    match node:
        case ast.Constant(int() | float() as value) if abs(value) < 1e300:
            return float(value)
        case ast.UnaryOp(ast.USub(), operand):
            inner = number(module, operand, depth + 1)
            return None if inner is None else -inner
        case ast.Call(ast.Name("float"), [argument]):
            return number(module, argument, depth + 1)
        case ast.BinOp(ast.Constant(int(base)), ast.Pow(), ast.Constant(int(power))):
            return float(base) ** power if base in (2, 10) and power < 300 else None
        case ast.BinOp(left, ast.Add() | ast.Sub() as op, ast.Constant(1)):
            inner = number(module, left, depth + 1)
            return None if inner is None else inner + (1 if isinstance(op, ast.Add) else -1)
        case ast.Name() | ast.Attribute():
            return _named_number(module, node, depth)
    return None


def _named_number(module: Module, node: ast.expr, depth: int) -> float | None:
    bound = [(module, store) for store in stores(module, node)]
    if last_name(node).isupper():  # Only a constant by convention is looked up in other files.
        bound = [(found.module, found.node) for found in definitions(module, node)] or bound
    value = assigned(*bound[0]) if len(bound) == 1 else None
    return number(bound[0][0], value, depth + 1) if value else None
