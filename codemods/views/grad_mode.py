"""Where the code turns gradients off."""

from __future__ import annotations

import ast
from collections.abc import Callable

from codemods.program.module import Module
from codemods.program.program import Program
from codemods.program.scopes import Function
from codemods.program.syntax import arguments, is_constant, last_name

CALLED_BY_TORCH = ("forward", "__call__")


def of_context(
    program: Program,
    node: ast.expr,
    is_off: Callable[[ast.expr], bool] = lambda flag: is_constant(flag, False),
) -> bool | None:
    """Whether a context manager or a decorator turns gradients on or off; None for neither."""
    func = node.func if isinstance(node, ast.Call) else node
    name = program.qualified(func).rpartition(".")[2] or last_name(func)
    if name in ("no_grad", "once_differentiable", "enable_grad"):
        return name == "enable_grad"
    is_op = name in ("custom_op", "impl") and program.qualified(func).startswith("torch.")
    if is_op or any(".ops.aten." in program.qualified(a) for a in getattr(node, "args", ())):
        return False  # The kernel of an operator runs below autograd.
    if name not in ("inference_mode", "set_grad_enabled"):
        return None
    off = isinstance(node, ast.Call) and any(map(is_off, arguments(node)[:1]))
    return not off if name == "set_grad_enabled" else off


def of_function(program: Program, function: ast.AST | None) -> bool | None:
    """The same for the whole of a function."""
    if not isinstance(function, Function):
        return None
    for decorator in function.decorator_list:
        if (mode := of_context(program, decorator)) is not None:
            return mode
    cls = program.parent(function)
    is_hook = function.name in ("forward", "backward", "setup_context", "jvp")
    return False if is_hook and is_autograd_function(program, cls) else None


def of_block(program: Program, node: ast.AST) -> bool | None:
    """The same for the innermost ``with`` around a node that says either."""
    blocks = (outer for outer in program.ancestors(node) if isinstance(outer, ast.With))
    modes = (of_context(program, item.context_expr) for block in blocks for item in block.items)
    return next((mode for mode in modes if mode is not None), None)


def is_off_for_file(program: Program, module: Module) -> bool:
    calls = (s.value for s in module.tree.body if isinstance(s, ast.Expr))
    return any(last_name(c) == "set_grad_enabled" and not of_context(program, c) for c in calls)


def is_off_for_callers(program: Program, routine: ast.AST, seen: tuple[ast.AST, ...] = ()) -> bool:
    """Whether its own file mentions a function only with gradients off."""
    if not isinstance(routine, Function) or routine in seen:
        return False
    if (mode := of_function(program, routine)) is not None:
        return not mode and bool(seen)

    def is_off(use: ast.expr) -> bool:
        if (mode := of_block(program, use)) is not None:
            return not mode
        return is_off_for_callers(program, program.routine(use), (*seen, routine))

    uses = program.module(routine).named(routine.name)
    return routine.name not in CALLED_BY_TORCH and bool(uses) and all(map(is_off, uses))


def is_autograd_function(program: Program, cls: ast.AST | None) -> bool:
    bases = program.library_bases(cls) if isinstance(cls, ast.ClassDef) else []
    return any(name.endswith((".Function", ".InplaceFunction")) for name in bases)
