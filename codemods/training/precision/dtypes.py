"""The dtype of a tensor, where every way to it agrees."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from codemods.program import binding
from codemods.program.conditions import guards
from codemods.program.constants import number
from codemods.program.program import Program, methods
from codemods.program.reaching import reaching
from codemods.program.scopes import Function
from codemods.program.syntax import (
    argument,
    arguments,
    flatten,
    is_store,
    last_name,
    parts,
    receiver,
)
from codemods.torch_api import names, precision
from codemods.training.precision.autocast import Autocast, Region
from codemods.training.precision.devices import only_moves

_LOWERED = (precision.LOWERED | {"einsum", "scaled_dot_product_attention"}) - {"prelu"}
_LAYERS = names("Linear Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d")
_ACTIVATIONS = names("Dropout ELU Flatten GELU Identity LeakyReLU ReLU SiLU Sigmoid Tanh")
_SAME = (precision.RESHAPES - {"to"}) | names(
    """abs add_ amax amin clamp div_ dropout empty_like gelu leaky_relu masked_fill masked_fill_
    mean mul_ new new_empty new_ones new_zeros ones_like relu sigmoid silu sqrt sub_ tanh tril triu
    zeros_like"""
)
_FACTORIES = names("FloatTensor empty eye linspace ones rand randn zeros")
_WIDENED = names("cumsum exp layer_norm log log_softmax normalize softmax softplus")
_INDICES = names("LongTensor arange argmax argsort bool isinf isnan long nonzero randperm")
_NUMBERS = names("dim item numel size")
_MAX_DEPTH = 40


class Kind(Enum):
    #: What autocast lowers to, provided that it is on.
    LOWERED = auto()
    HALF = auto()
    FLOAT = auto()
    #: A tensor of booleans or integers.
    INDEX = auto()
    #: A number of Python's.
    NUMBER = auto()


class Dtype(NamedTuple):
    kind: Kind
    #: The operation that gives this kind only under autocast.
    operation: ast.expr | None = None


class Dtypes:
    """Get it with ``program.cached(Dtypes)``."""

    def __init__(self, program: Program) -> None:
        self.program, self.autocast = program, program.cached(Autocast)
        self._known: dict[ast.AST, Dtype | None] = {}
        self._depth = 0

    def of(self, node: ast.AST | None) -> Dtype | None:
        if node is None or self._depth > _MAX_DEPTH:
            return None
        if node not in self._known:
            self._known[node] = None  # Stands while a loop leads back to it.
            self._depth += 1
            self._known[node] = self._infer(node)
            self._depth -= 1
        return self._known[node]

    def kind(self, node: ast.AST | None) -> Kind | None:
        return dtype.kind if (dtype := self.of(node)) else None

    def regions(self, node: ast.AST) -> list[Region]:
        """The regions under which a value is lowered, or widened, as its dtype says."""
        dtype = self.of(node)
        found = self.autocast.regions(dtype.operation) if dtype and dtype.operation else []
        is_widened = dtype is not None and dtype.kind is Kind.FLOAT
        return [
            region for region in found if not (is_widened and (region.is_cpu or region.is_apex))
        ]

    def is_half(self, node: ast.expr) -> bool:
        if self.kind(node) is Kind.LOWERED:
            return any(region.may_be_half for region in self.regions(node))
        return self.kind(node) is Kind.HALF

    def is_float(self, node: ast.expr) -> bool:
        dtype = self.of(node)
        return (
            dtype is not None
            and dtype.kind is Kind.FLOAT
            and bool(not dtype.operation or self.regions(node))
        )

    def is_tested(self, node: ast.AST) -> bool:
        """Whether a node runs only at some precision. Weights stay float32, and do not count."""
        for test, _ in guards(self.program, node):
            words = " ".join(map(last_name, parts(test))).lower()
            is_about = any(word in words for word in ("16", "amp", "autocast", "dtype", "half"))
            if is_about and "parameters" not in words:
                return True
        return False

    def _agreed(self, nodes: Iterable[ast.AST | None]) -> Dtype | None:
        found = []
        for node in nodes:
            if (dtype := self.of(node)) is None:
                return None
            found.append(dtype)
        return found[0] if len({dtype.kind for dtype in found}) == 1 else None

    def _infer(self, node: ast.AST) -> Dtype | None:
        program = self.program
        match node:
            case ast.Constant(int() | float()):
                return Dtype(Kind.NUMBER)
            case ast.arg():
                return self._agreed(self._passed(node))
            case ast.Name() | ast.Attribute() if is_store(node):
                parent = program.parent(node)
                if isinstance(parent, ast.AugAssign) and isinstance(node, ast.Name):
                    return self._agreed(reaching(program, node))
                return self.of(program.assigned(node))
            case ast.Name():
                return self._agreed(reaching(program, node))
            case ast.Attribute(ast.Call() as call, "values") | ast.Subscript(
                ast.Call() as call, ast.Constant(0)
            ) if last_name(call) in ("max", "min") and not program.qualified(call.func):
                return self.of(receiver(call))
            case ast.Attribute(value, name):
                return self.of(value) if name in _SAME else self._agreed(self._stores(node))
            case ast.Subscript(ast.Attribute(attr="shape")):
                return Dtype(Kind.NUMBER)
            case ast.Compare(
                ops=[ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE() | ast.Eq() | ast.NotEq()]
            ):
                return Dtype(Kind.INDEX)
            case ast.Subscript(value) | ast.UnaryOp(operand=value):
                return self.of(value)
            case ast.IfExp(_, body, orelse):
                return self._agreed([body, orelse])
            case ast.BinOp():
                return self._arithmetic(node)
            case ast.Call():
                return self._result(node)
        return None

    def _passed(self, parameter: ast.arg) -> Iterator[ast.expr | None]:
        """What the calls in its own file give it."""
        program, module = self.program, self.program.module(parameter)
        function = module.scope(parameter).node
        if isinstance(function, Function) and function.name not in ("forward", "__init__"):
            for call in filter(None, map(module.call_of, module.named(function.name))):
                cls = program.instance_of(receiver(call))
                if function in (cls.body if cls else program.definitions(call.func)):
                    yield binding.passed(program, parameter, call)

    def _arithmetic(self, node: ast.BinOp) -> Dtype | None:
        if isinstance(node.op, ast.MatMult):
            return Dtype(Kind.LOWERED, node)
        left = self.of(node.left)
        if isinstance(node.op, ast.Pow):  # A root is mostly that of a size.
            is_root = number(self.program, node.right) in (0.5, -0.5)
            return Dtype(Kind.NUMBER) if (left.kind is Kind.NUMBER if left else is_root) else None
        right = self.of(node.right)
        if left and right is None and isinstance(node.op, ast.Div) and left.kind is not Kind.INDEX:
            return left if left.kind is not Kind.NUMBER else None  # A divisor is mostly a number.
        if left is None or right is None:
            return None
        tensors = [side for side in (left, right) if side.kind is not Kind.NUMBER] or [left]
        if left.kind is Kind.INDEX or right.kind is Kind.INDEX:
            return left if isinstance(node.op, ast.BitAnd | ast.BitOr) else None
        return next((side for side in tensors if side.kind is Kind.FLOAT), tensors[0])

    def _result(self, call: ast.Call) -> Dtype | None:
        program, name = self.program, last_name(call)
        library, owner = program.qualified(call.func), receiver(call)
        if library.startswith("math.") or library in (
            "builtins.float",
            "builtins.len",
            "numpy.sqrt",
        ):
            return Dtype(Kind.NUMBER)
        if library and not library.startswith("torch."):
            return None
        is_own = program.instance_of(owner) or last_name(owner) == "super"
        if is_own or program.definitions(call.func):
            return self._project_result(call)
        tensor = next(iter(call.args), None) if library else owner
        name = library.rpartition(".")[2] or name
        if given := argument(call, "dtype", 0 if name == "type" else None):
            return self.named(given)
        if name == "to":
            if only_moves(program, call):
                return self.of(tensor)
            return self.named(call.args[-1]) if call.args else None
        if name in _LOWERED or (name in _WIDENED and tensor):
            return Dtype(Kind.LOWERED if name in _LOWERED else Kind.FLOAT, call)
        if name in ("max", "min") and len(arguments(call)) == bool(library):
            return self.of(tensor)
        if name == "float" or (library and name in _FACTORIES):
            return Dtype(Kind.FLOAT)
        for kind, group in ((Kind.HALF, {"half"}), (Kind.INDEX, _INDICES), (Kind.NUMBER, _NUMBERS)):
            if name in group:
                return Dtype(kind)
        return (
            self.of(tensor)
            if name in _SAME
            else self._agreed(call.args if name == "type_as" else ())
        )

    def named(self, dtype: ast.expr) -> Dtype | None:
        """The dtype that ``torch.float32`` or ``x.dtype`` stands for."""
        if isinstance(dtype, ast.Attribute) and dtype.attr == "dtype":
            return self.of(dtype.value)
        name = self.program.qualified(dtype)
        if name in ("torch.bool", "torch.long", "torch.int64"):
            return Dtype(Kind.INDEX)
        if name in ("torch.float", "torch.float32"):
            return Dtype(Kind.FLOAT)
        return Dtype(Kind.HALF) if name in precision.HALF_DTYPES else None

    def _project_result(self, call: ast.Call) -> Dtype | None:
        """What a function or a layer of the project gives."""
        program, name = self.program, last_name(call)
        cls = program.class_of(program.routine(call))
        if cls and last_name(receiver(call)) == "super":
            is_layer = program.lineage(cls) == [cls] and self._is_lowered(cls.bases[:1])
            return Dtype(Kind.LOWERED, call) if is_layer and name == "forward" else None
        found = program.definitions(call.func) or self._stores(call.func)
        found = found or [*methods(program.lineage(cls) if cls else [], name)[:1]]
        if found and all(isinstance(function, Function) for function in found):
            body = (s for function in found for s in flatten(getattr(function, "body", [])))
            return self._agreed(s.value for s in body if isinstance(s, ast.Return))
        layers = list(map(program.assigned, found))
        if layers and all(self._layer(layer) in _ACTIVATIONS for layer in layers):
            return self._agreed(call.args[:1])
        return Dtype(Kind.LOWERED, call) if self._is_lowered(layers) else None

    def _layer(self, node: ast.expr | None) -> str:
        """The class of torch's that makes the output of a layer, and sets its dtype."""
        while isinstance(node, ast.Call) and last_name(node) in ("cuda", "to"):
            node = receiver(node)
        name = self.program.qualified(getattr(node, "func", node)) if node else ""
        if name == "torch.nn.Sequential" and isinstance(node, ast.Call):
            inner = map(self._layer, reversed(node.args))
            return next((layer for layer in inner if layer not in _ACTIVATIONS), "")
        return name.rpartition(".")[2] if name.startswith("torch.nn.") else ""

    def _is_lowered(self, layers: list[ast.expr | None] | list[ast.expr]) -> bool:
        return bool(layers) and all(self._layer(layer) in _LAYERS for layer in layers)

    def _stores(self, node: ast.expr) -> list[ast.AST]:
        """Where a class and its bases assign to ``self.name``."""
        program = self.program
        cls = program.instance_of(node.value) if isinstance(node, ast.Attribute) else None
        lineage = program.lineage(cls) if cls else []
        modules = dict.fromkeys(map(program.module, lineage))
        stores = (n for module in modules for n in module.named(last_name(node)) if is_store(n))
        return [n for n in stores if program.instance_of(getattr(n, "value", None)) in lineage]
