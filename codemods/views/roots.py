"""The functions that runs start from: how to start one, and who calls it."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from typing import TypeAlias

from codemods.program.module import Module
from codemods.program.scopes import Function
from codemods.views import conditions, functions, objects
from codemods.views.hints import last_name
from codemods.views.outline import outline
from codemods.views.run import Context, CuriousError, Run, TooLongError
from codemods.views.state import Frame
from codemods.views.values import Class, Closure, Instance, Values, data_in, union

#: A function, or None for the top level of a file.
Root: TypeAlias = Function | None

_CALLED_BY_TORCH = ("forward", "__call__")
_MODE_OFF = ("no_grad", "inference_mode", "set_grad_enabled", "Function", "library")
_OFF_FOR_FILE = re.compile(r"\ntorch\.[\w.]*set_grad_enabled\(False\)")


def run(context: Context, module: Module, root: Root, *, constructs: bool) -> tuple[Run, Values]:
    """Execute a root for a caller of which nothing is known. Also gives what it returns."""
    run = Run(context, constructs=constructs)
    try:
        return run, _top_level(run, module) if root is None else _function(run, module, root)
    except (CuriousError, TooLongError, RecursionError):
        for write in run.writes:
            write.seen = True  # By the code that we did not get to.
        return run, ()


def around(module: Module, offsets: Iterable[int]) -> list[Root]:
    """The roots that hold places in a file's text."""
    found: list[Root] = []
    line, position = 1, 0
    for offset in sorted(offsets):
        passed = module.source.text[position:offset]
        line += passed.count("\n") + passed.count("\r") - passed.count("\r\n")
        position = offset
        found += outline(module).around(line) or [None]
    return list(dict.fromkeys(found))


def callers(module: Module, function: Function) -> list[Root]:
    """The roots of its own file that may call a function, going by names."""
    cls = outline(module).nesting(function).cls
    if cls is not None and function.name == "__init__":
        return [method for method in cls.body if isinstance(method, Function)]
    if cls is None or function.name not in _CALLED_BY_TORCH:
        return around(module, _mentions(module, function.name))
    # An object is made in one method and called in another.
    found, nestings = around(module, _mentions(module, cls.name)), outline(module).functions
    owners = {nestings[root].cls for root in found if root and root.name == "__init__"} - {cls}
    owners |= {
        nesting.cls
        for nesting in nestings.values()
        if nesting.cls and cls.name in map(last_name, nesting.cls.bases)
    }
    return [*found, *(f for f, nesting in nestings.items() if nesting.cls in owners - {None})]


def runs_without_gradients(context: Context, root: Root, under_way: tuple[Root, ...] = ()) -> bool:
    """Whether a function of the context's file is mentioned there only with gradients off."""
    if root is None or root in under_way:
        return False
    module, run = context.module, Run(context)
    if not any(word in module.source.text for word in _MODE_OFF):
        return False
    if (mode := functions.grad_mode(run, _closure(run, module, root))) is not None:
        return not mode and bool(under_way)
    uses = module.named(root.name)

    def is_off(use: ast.expr) -> bool:
        function = module.function(use)
        for outer in module.ancestors(use):
            for item in outer.items if isinstance(outer, ast.With) else ():
                mode = conditions.grad_mode(run, Frame(module, outer), item.context_expr)
                if mode is not None:
                    return not mode
        return runs_without_gradients(context, function, (*under_way, root))

    return root.name not in _CALLED_BY_TORCH and bool(uses) and all(map(is_off, uses))


def _top_level(run: Run, module: Module) -> Values:
    frame = Frame(module, module.tree)
    run.stack.append(frame)
    run.execute(frame, module.tree.body)
    # Whoever imports the file can read its variables.
    left = (values for (owner, _), values in run.state.variables.items() if owner is frame)
    run.memory.use(data_in(union(*left)), tracked=False)
    return ()


def _function(run: Run, module: Module, function: Function) -> Values:
    callee, outer = _closure(run, module, function), outline(module).nesting(function).outer
    if outer and functions.grad_mode(run, _closure(run, module, outer)) is False:
        run.state.grad_on = False
    if _OFF_FOR_FILE.search(module.source.text):
        run.state.grad_on = False
    result = functions.enter(run, callee, None)
    run.memory.use(result, tracked=False)
    return result


def _closure(run: Run, module: Module, function: Function) -> Closure:
    node = outline(module).nesting(function).cls
    if node is None:
        return Closure(module, function)
    cls = Class(module, node)
    instance = run.context.instances.setdefault(cls, Instance(cls))
    if function.name == "__init__":
        instance = Instance(cls)
        instance.attributes = {}
    method = Closure(module, function, cls=cls)
    (bound,) = objects.bind((method,), instance)
    return bound if isinstance(bound, Closure) else method


def _mentions(module: Module, name: str) -> list[int]:
    pattern = rf"{name}\b(?<!\w{name})(?<!def {name})(?<!class {name})"
    return [match.start() for match in re.finditer(pattern, module.source.text)]
