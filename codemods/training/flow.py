"""Where a value comes from, which function a call runs, and who calls a function."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Sequence
from typing import TypeAlias

from codemods.edits import Code
from codemods.program.exports import importers
from codemods.program.module import Module
from codemods.program.names import Definition, definitions
from codemods.program.scopes import Function

Loop: TypeAlias = ast.For | ast.AsyncFor | ast.While


def last_name(node: ast.AST) -> str:
    """``c`` for ``a.b.c``, ``c`` and ``a.c[0]``; empty for other expressions."""
    while isinstance(node, ast.Subscript):
        node = node.value
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def keyword(call: ast.Call, name: str, position: int | None = None) -> ast.expr | None:
    """The argument that a call gives for a parameter."""
    if position is not None and position < len(call.args):
        return call.args[position]
    return next((item.value for item in call.keywords if item.arg == name), None)


def arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(item.value for item in call.keywords)]


def rebuilt_call(
    call: ast.Call,
    func: str,
    *,
    first: Sequence[str] = (),
    names: Sequence[str] = (),
    drop: Collection[str] = (),
    last: Sequence[str] = (),
) -> Code:
    """``call`` on one line, with other arguments around its own. ``names`` label the positional."""
    keywords = [item for item in call.keywords if item.arg not in drop]
    labels = [f"{names[index]}=" if names else "" for index in range(len(call.args))]
    labels += [f"{item.arg}=" if item.arg else "**" for item in keywords]
    slots = [f"{label}{{{index}}}" for index, label in enumerate(labels)]
    parts = (*call.args, *(item.value for item in keywords))
    return Code(f"{func}({', '.join([*first, *slots, *last])})", parts)


def is_false(node: ast.expr | None) -> bool:
    return isinstance(node, ast.Constant) and not node.value


def mentions(module: Module, names: Collection[str]) -> Iterator[ast.Name | ast.Attribute]:
    """Every read of one of ``names``, also under an alias. No other file is opened."""
    aliases = (a.asname for a in module.nodes(ast.alias) if a.asname and a.name in names)
    for spelling in dict.fromkeys([*names, *aliases]):
        for node in module.named(spelling):
            if isinstance(node.ctx, ast.Load) and (spelling in names or isinstance(node, ast.Name)):
                yield node


def stores(module: Module, node: ast.expr) -> list[ast.AST]:
    """What binds a variable, or an attribute that is spelled the same, in this file."""
    if isinstance(node, ast.Name):
        return module.bindings(node.id, node)
    if not isinstance(node, ast.Attribute):
        return []
    named = (a for a in module.named(node.attr) if isinstance(a, ast.Attribute))
    stored = (a for a in named if isinstance(a.ctx, ast.Store))
    return [a for a in stored if module.text(a) == module.text(node)]


def assigned(module: Module, target: ast.AST) -> ast.expr | None:
    """The right-hand side, if ``target`` is the whole left of a plain assignment."""
    parent = module.parent(target)
    return parent.value if isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr) else None


def values(module: Module, node: ast.expr) -> list[ast.expr]:
    """What the file assigns to a variable or an attribute, with both arms of ``a if c else b``."""
    pending = [assigned(module, target) for target in stores(module, node)]
    found = []
    while pending:
        value = pending.pop()
        if isinstance(value, ast.IfExp):
            pending += [value.body, value.orelse]
        elif value is not None:
            found.append(value)
    return found


def targets(module: Module, value: ast.expr) -> list[ast.expr]:
    """What ``value`` is assigned to, also as ``value.cuda()`` or an arm of a conditional."""
    parent = module.parent(value)
    while True:
        if isinstance(parent, ast.Attribute) and parent.attr in ("cuda", "to"):
            parent = module.parent(module.call_of(parent) or parent)
        elif isinstance(parent, ast.IfExp):
            parent = module.parent(parent)
        elif isinstance(parent, ast.Assign):
            return parent.targets
        else:
            return [parent.target] if isinstance(parent, ast.AnnAssign) else []


def loops(module: Module, node: ast.AST) -> list[Loop]:
    """The loops around a node within its function, innermost first."""
    return [outer for outer in surroundings(module, node) if isinstance(outer, Loop)]


def surroundings(module: Module, node: ast.AST) -> Iterator[ast.AST]:
    """The nodes around ``node`` that run with it: all up to its ``def``."""
    for outer in module.ancestors(node):
        if isinstance(outer, Function):
            return
        yield outer


def enclosing_class(module: Module, node: ast.AST) -> ast.ClassDef | None:
    return next((a for a in module.ancestors(node) if isinstance(a, ast.ClassDef)), None)


def callee(module: Module, call: ast.Call, *, other_files: bool) -> Definition | None:
    """The one function of the project that a call runs, if that is plain to see."""
    func = call.func
    if isinstance(func, ast.Attribute) and last_name(func.value) == "self":
        owner = enclosing_class(module, call)
        found = _method(Definition(module, owner), func.attr, other_files) if owner else []
    elif other_files:
        found = definitions(module, func)
    else:
        bindings = module.bindings(func.id, func) if isinstance(func, ast.Name) else []
        found = [Definition(module, node) for node in bindings]
    return found[0] if len(found) == 1 and isinstance(found[0].node, Function) else None


def _method(owner: Definition, name: str, other_files: bool) -> list[Definition]:
    classes = [owner]
    for current in classes:
        module, node = current.module, current.node
        if not isinstance(node, ast.ClassDef):
            continue
        if members := module.index.opened[node].bindings.get(name):
            return [Definition(module, member) for member in members]
        for base in node.bases:
            own = [Definition(module, b) for b in module.bindings(last_name(base), node)]
            classes += [
                d for d in (definitions(module, base) if other_files else own) if d not in classes
            ]
    return []


def parameters(function: Function, call: ast.Call) -> dict[str, ast.expr]:
    """The argument that a call passes for each parameter."""
    names = [arg.arg for arg in (*function.args.posonlyargs, *function.args.args)]
    if names[:1] == ["self"]:
        del names[0]
    by_name = {item.arg: item.value for item in call.keywords if item.arg}
    return dict(zip(names, call.args, strict=False)) | by_name


def calls_named(module: Module, name: str) -> list[ast.Call]:
    return [call for call in module.nodes(ast.Call) if last_name(call.func) == name]


def callers(module: Module, node: Function | ast.ClassDef) -> Iterator[tuple[Module, ast.Call]]:
    """The calls of a function or class, nearest first. A method is followed in its file only."""
    for call in calls_named(module, node.name):
        yield module, call
    if module.parent(node) is not module.tree:
        return
    for other in importers(module.project, module.path, node.name):
        for call in calls_named(other, node.name):
            if any(found.node is node for found in definitions(other, call.func)):
                yield other, call
