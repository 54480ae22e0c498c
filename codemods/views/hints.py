"""What annotations and the other uses of a variable show of its type."""

from __future__ import annotations

import ast
import math
from contextlib import suppress

from codemods.program.program import Program
from codemods.program.syntax import is_store, items, last_name, position, same
from codemods.torch_api import inplace, results
from codemods.views.data import Data, Kind, Leaf, Storage
from codemods.views.values import NUMBER, OTHER, TEXT, Value

_TYPE_TESTS = ("isinstance", "is_tensor", "type")
_TENSORS = ("Tensor", "FloatTensor", "HalfTensor", "DoubleTensor", "Parameter")
_INTEGER_TENSORS = ("LongTensor", "IntTensor", "ByteTensor", "BoolTensor")


def declared(annotation: ast.expr | None) -> Value:
    """The value of a parameter of which only the annotation is known."""
    name = _type_name(annotation)
    if name in ("int", "float", "bool"):
        return NUMBER
    if name in ("str", "bytes"):
        return TEXT
    if name in _INTEGER_TENSORS:
        return OTHER
    if name == "ndarray":
        return Data(Storage(shared=True), Kind.NUMPY)
    kind = Kind.TENSOR if name in _TENSORS else Kind.UNKNOWN
    leaf = Leaf.YES if name == "Parameter" else Leaf.NO
    return Data(Storage(shared=True, from_arguments=True), kind, leaf=leaf)


def _type_name(annotation: ast.expr | None) -> str:
    """The one type that an annotation allows besides None."""
    match annotation:
        case ast.Constant(str(text)):
            with suppress(SyntaxError, ValueError):
                return _type_name(ast.parse(text, mode="eval").body)
        case ast.Subscript(generic, inner) if last_name(generic) == "Optional":
            return _type_name(inner)
        case ast.BinOp(inner, _, ast.Constant(None)) | ast.BinOp(ast.Constant(None), _, inner):
            return _type_name(inner)
    return last_name(annotation)


def kind_by_use(program: Program, node: ast.expr) -> Kind:
    """What the other uses of a variable, between two assignments, say of its type."""
    return program.cached(_kind_by_use, node) if isinstance(node, ast.Name) else Kind.UNKNOWN


def _kind_by_use(program: Program, node: ast.Name) -> Kind:
    module = program.module(node)
    function = module.function(node)
    names = [n for n in module.named(node.id) if isinstance(n, ast.Name)] if function else []
    uses = [
        (position(module.statement(name)), name, module.parent(name))
        for name in names
        if function and module.contains(function, name)
    ]
    if any(isinstance(p, ast.Call) and last_name(p) in _TYPE_TESTS for *_, p in uses):
        return Kind.UNKNOWN  # The function takes more than one type.
    here = position(module.statement(node))
    stores = [at for at, name, p in uses if is_store(name) and not isinstance(p, ast.AugAssign)]
    first = max((at for at in stores if at < here), default=(0, 0))
    last = min((at for at in stores if at >= here), default=(math.inf, 0))
    kinds = (_kind_of_use(program, name, p) for at, name, p in uses if first < at <= last)
    return max(kinds, default=Kind.UNKNOWN)


def _kind_of_use(program: Program, name: ast.Name, parent: ast.AST | None) -> Kind:
    if isinstance(parent, ast.Attribute):
        if parent.attr == "size":  # An attribute of arrays and images too.
            return Kind.ARRAY
        if parent.attr in results.TENSOR_METHODS or inplace.written_by(parent.attr):
            return Kind.TENSOR
        return Kind.ARRAY if parent.attr in results.ARRAY_METHODS else Kind.UNKNOWN
    if isinstance(parent, ast.Call) and parent.args[:1] == [name]:
        takes_tensor = last_name(parent) in results.NEW_TENSOR - results.TAKES_SEQUENCE
        if takes_tensor and program.qualified(parent.func).startswith("torch."):
            return Kind.TENSOR
    return Kind.UNKNOWN


def is_layer(program: Program, node: ast.expr) -> bool:
    """Whether its function tests it against a class of ``torch.nn``, or gives it a parameter."""
    module = program.module(node)
    for other in module.named(last_name(node)):
        if not (same(other, node) and module.function(other) is module.function(node)):
            continue
        parent = module.parent(other)
        match parent, parent and module.parent(parent):
            case ast.Call(ast.Name("isinstance"), [_, classes]), _:
                if all(program.qualified(c).startswith("torch.nn.") for c in items(classes)):
                    return True
            case ast.Attribute(), ast.Assign(value=value) if last_name(value) == "Parameter":
                return True
    return False


def is_text(node: ast.expr) -> bool:
    return isinstance(node, ast.JoinedStr) or (
        isinstance(node, ast.Constant) and isinstance(node.value, str | bytes)
    )
