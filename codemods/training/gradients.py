"""Code whose result depends on the size of the parameters' gradients."""

from __future__ import annotations

import ast
import re

from codemods.program.module import Module
from codemods.training.flow import last_name, mentions, stores, targets, values

_CLIPS = re.compile(r"clip\w*grad|grad\w*clip", re.IGNORECASE)
# Training frameworks unscale before they clip.
_FRAMEWORK = re.compile(r"accelerat|fabric|optim|engine|strategy|plugin|trainer|scaler")
_SAME_VALUES = frozenset(
    {"abs", "clone", "cpu", "data", "detach", "double", "flatten", "float", "numpy", "reshape"}
    | {"to", "view"}
)
_MEASURES = frozenset(
    {"add_histogram", "clamp", "clamp_", "clip", "clip_", "max", "mean", "norm", "pow", "square"}
    | {"std", "vector_norm"}
)


def looks_like_clip(module: Module, call: ast.Call) -> bool:
    """For a callee that we cannot read: its name says so, or it is a partial of torch's clip."""
    func = call.func
    if isinstance(func, ast.Attribute) and _FRAMEWORK.search(last_name(func.value).lower()):
        return False
    if _CLIPS.search(last_name(func)):
        return True
    return "clip" in last_name(func) and any(
        "clip_grad_" in module.text(value) for value in values(module, func)
    )


def is_measured(module: Module, grad: ast.Attribute) -> bool:
    """Whether ``p.grad`` of a parameter goes into a norm or the like.

    The gradient of an input is none of the optimizer's, so ``unscale_`` would not change it. A
    test for None or inf, a sum over processes and a division by a constant work at any scale.
    """
    if not _is_parameter(module, grad.value):
        return False
    node: ast.AST = grad
    while isinstance(parent := module.parent(node), ast.Attribute) and parent.attr in _SAME_VALUES:
        node = module.call_of(parent) or parent
    if isinstance(parent, ast.BinOp):
        measured = isinstance(parent.op, ast.Pow)
    else:
        measured = last_name(getattr(parent, "func", parent) or node) in _MEASURES
    return measured and not _is_normalised(module.function(grad) or module.tree)


def _is_parameter(module: Module, node: ast.expr) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr in ("weight", "bias")
    for target in stores(module, node):
        kinds = ast.For | ast.comprehension | ast.stmt
        binder = next(outer for outer in module.ancestors(target) if isinstance(outer, kinds))
        if isinstance(binder, ast.For | ast.comprehension) and "param" in module.text(binder.iter):
            return True
    return False


def _is_normalised(scope: ast.AST) -> bool:
    """In ``grad / norm`` the scale cancels out, as in adversarial training."""
    return any(
        isinstance(node, ast.BinOp)
        and isinstance(node.op, ast.Div)
        and any(last_name(part) == "grad" for part in ast.walk(node.left))
        and any("norm" in last_name(part) for part in ast.walk(node.right))
        for node in ast.walk(scope)
    )


def corrections(module: Module) -> list[ast.expr]:
    """Reads of the loss scale that go into a product, a quotient or a call: unscaling by hand.

    Other reads compare the scale, to see whether a step was skipped, or log it.
    """
    found: list[ast.expr] = []
    for node in mentions(module, ("get_scale", "_get_scale_async", "_scale")):
        read = module.call_of(node) or node
        names = {last_name(target) for target in targets(module, read)}
        if any(_is_factor(module, use) for use in (read, *mentions(module, names))):
            found.append(read)
    return found


def _is_factor(module: Module, node: ast.expr) -> bool:
    for outer in module.ancestors(node):
        if isinstance(outer, ast.BinOp | ast.AugAssign):
            return isinstance(outer.op, ast.Mult | ast.Div | ast.Pow)
        name = last_name(outer.func) if isinstance(outer, ast.Call) else ""
        if re.search(r"^(?:_foreach_)?(?:div|mul)|reciprocal|clip|grad|norm", name):
            return True
    return False
