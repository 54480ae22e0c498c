"""Code whose result depends on the size of the parameters' gradients."""

from __future__ import annotations

import ast
import math

from codemods.program.calls import Calls
from codemods.program.module import Module
from codemods.program.origins import Item, Origin, Row
from codemods.program.program import Program, closure
from codemods.program.syntax import is_constant, last_name, parts, position, receiver, same
from codemods.program.values import Flow
from codemods.torch_api import libraries, names, precision

_SAME_VALUES = precision.RESHAPES | names("abs cpu double float numpy")
_MEASURES = names(
    """_foreach_norm add_histogram clamp clamp_ clip clip_ get_total_norm max mean norm pow square
    std vector_norm"""
)
_FACTORS = ("div", "mul", "reciprocal", "clip", "clamp", "grad", "norm")


def is_clip(calls: Calls, call: ast.Call) -> bool:
    """Whether it is a library's clip, also through a variable, a partial or a lambda."""
    found = [callee for callee in calls.outside(call) if isinstance(callee, str)]
    lambdas = (code for code in calls.may_run(call) if isinstance(code, ast.Lambda))
    found += [calls.program.qualified(node) for code in lambdas for node in calls.body(code)]
    return any(libraries.is_clip(n) or (n.startswith("timm.") and "clip_grad" in n) for n in found)


def is_measured(calls: Calls, grad: ast.Attribute) -> bool:
    """Whether ``p.grad`` of a parameter goes into a norm or the like.

    The gradient of an input is none of the optimizer's, so ``unscale_`` would not change it. A
    test for None or inf, a sum over processes and a division by a constant work at any scale.
    """
    program = calls.program
    start: list[ast.AST] = [grad]
    uses = closure(start, lambda node: _onward(program, grad, node))
    if not any(_is_measure(program.parent(node)) for node in uses):
        return False
    return _is_parameter(calls, grad.value) and not _is_normalised(program.routine(grad))


def _is_measure(node: ast.AST | None) -> bool:
    if isinstance(node, ast.BinOp):
        is_square = isinstance(node.op, ast.Mult) and same(node.left, node.right)
        return is_square or isinstance(node.op, ast.Pow)
    is_total = last_name(node) == "sum" and last_name(getattr(node, "value", None)) == "abs"
    return is_total or last_name(node) in _MEASURES


def _onward(program: Program, grad: ast.AST, node: ast.AST) -> list[ast.AST]:
    """The expressions that hold the same numbers, before the scaler can have changed them."""
    match parent := program.parent(node):
        case ast.Attribute(attr=method) if method in _SAME_VALUES:
            return [program.call_of(parent) or parent]
        case ast.ListComp() | ast.GeneratorExp() | ast.List():
            return [parent]
        case ast.Call() if last_name(parent) in ("abs", "cat", "flatten", "list", "stack"):
            return [parent]
        case ast.Call(ast.Attribute(ast.Name() as holder, "append")):
            variables = program.definitions(holder)
        case ast.Assign([ast.Name() as name]) | ast.For(name) | ast.comprehension(name):
            variables = [name] if isinstance(name, ast.Name) else []
        case _:
            return []
    module, routine, start = program.module(grad), program.routine(grad), program.statement(grad)
    changes = (position(n) for word in ("step", "unscale_") for n in module.named(word))
    end = min((at for at in changes if at > position(start)), default=(math.inf, 0))
    reads = (read for variable in variables for read in program.references(variable))
    local = (read for read in reads if program.routine(read) is routine)
    return [read for read in local if position(start) <= position(read) < end]


def _is_parameter(calls: Calls, node: ast.expr) -> bool:
    def container(origin: Origin) -> list[Origin]:
        if isinstance(origin, ast.Call) and last_name(origin) == "items":
            return calls.origins.of(receiver(origin) or origin)
        return [origin.node] if isinstance(origin, Item | Row) else []

    reached = closure([node, *calls.origins.of(node)], container)
    found = {
        last_name(origin) for origin in reached if isinstance(origin, ast.Attribute | ast.Call)
    }
    return not found.isdisjoint(names("bias named_parameters param_groups parameters weight"))


def _is_normalised(routine: ast.AST) -> bool:
    """In ``grad / norm`` the scale cancels out, as in adversarial training."""
    return any(
        isinstance(node, ast.BinOp)
        and isinstance(node.op, ast.Div)
        and "grad" in map(last_name, parts(node.left))
        and not isinstance(node.right, ast.Constant)
        and not any(last_name(part) in _MEASURES for part in parts(node.left))
        for node in ast.walk(routine)
    )


def are_set_by_hand(program: Program, module: Module) -> bool:
    values = filter(None, map(program.assigned, module.named("grad")))
    return not all(is_constant(value, None) for value in values)


def corrects_for_scale(program: Program, module: Module) -> bool:
    """Whether the loss scale goes into a product, a quotient or a clip: unscaling by hand.

    Other reads compare the scale, to see whether a step was skipped, or log it.
    """

    def derive(node: ast.expr) -> ast.expr | None:
        parent = program.parent(node)
        call = program.call_of(parent) if isinstance(parent, ast.Attribute) else parent
        return call if isinstance(call, ast.Call) and last_name(call) in ("float", "item") else None

    flow = Flow(program.cached(Calls), derive)
    for name in ("get_scale", "_get_scale_async", "_scale"):
        for node in module.named(name):
            flow.add(module.call_of(node) or node)
    for outer in (outer for node in flow.holders for outer in program.ancestors(node)):
        if isinstance(getattr(outer, "op", None), ast.Mult | ast.Div | ast.Pow):
            return True
        if isinstance(outer, ast.Call) and any(word in last_name(outer) for word in _FACTORS):
            return True
    return False
