"""Assignments that a scope does not show: ``config.level = x``, ``setattr``, ``exec`` and such."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from codemods.program.module import Module
from codemods.program.program import Program, methods
from codemods.program.scopes import bound_name
from codemods.program.syntax import is_store, last_name, position, receiver, same
from codemods.torch_api import libraries


class Write(NamedTuple):
    node: ast.AST
    #: The object that is written to, or the file for its own globals.
    owner: ast.expr | ast.ClassDef | ast.Module
    #: The value or the target of an assignment. None if the value is out of sight.
    value: ast.expr | None = None
    #: The name that is written, as a string. None if it may be any.
    key: ast.expr | None = None

    @property
    def is_named(self) -> bool:
        """Whether the code spells out the name that is written."""
        return isinstance(self.key, ast.Constant)


def to_binding(
    program: Program, defined: ast.AST, origins: Callable[[ast.AST], Iterable[object]]
) -> Iterator[Write]:
    """Those to a name that the top of a file, or the body of a class, binds."""
    name, module = bound_name(defined) or "", program.module(defined)
    scope = module.scope(defined).owner(name)
    if scope is None or not isinstance(scope.node, ast.Module | ast.ClassDef):
        return

    def reaches(write: Write) -> bool:
        if scope.is_class:
            return scope.node in origins(write.owner)
        owners = () if program.instance_of(write.owner) else origins(write.owner)
        return any(_is_file(program, owner, module, write) for owner in owners)

    # A name that is computed is taken for a variable's, and not a function's or a class's.
    is_variable = isinstance(defined, ast.Name)
    possible = (w for w in program.cached(_to_name, name) if w.is_named or is_variable)
    yield from filter(reaches, possible)
    for star in scope.bindings.get("*", []) if is_variable else ():
        if position(star) > position(defined) and _may_be_settings(program.qualified(star)):
            yield Write(defined, module.tree)


def _is_file(program: Program, origin: object, module: Module, write: Write) -> bool:
    if isinstance(origin, ast.Name | ast.Attribute):
        return module.path in program.resolve(origin)
    is_own_entry = origin == "sys.modules" and program.module(write.node) is module
    return origin is module.tree or is_own_entry


def _may_be_settings(missing: str) -> bool:
    """Whether a module outside the project may be a file of the user's that is not checked in."""
    return bool(missing) and "." not in missing.lstrip(".") and not libraries.is_known(missing)


def of_constructor(lineage: Sequence[ast.ClassDef]) -> Iterator[Write]:
    """The constructor of a dataclass, or the like, sets each field."""
    for cls in lineage:
        if cls.decorator_list or not methods(lineage, "__init__"):
            for field in (s.target for s in cls.body if isinstance(s, ast.AnnAssign)):
                yield Write(field, cls, key=ast.Constant(last_name(field)))


def sets(program: Program, write: Write, cls: ast.ClassDef, name: str) -> bool:
    """Whether a write to an instance may set one attribute. A computed name is no method's."""
    if not _may_spell(write.key, name):
        return False
    if write.is_named:
        return True
    is_method = name in libraries.MODULE_METHODS or bool(methods(program.lineage(cls), name))
    return not (is_method or _is_overwritten(program, write, name))


def _is_overwritten(program: Program, write: Write, name: str) -> bool:
    """Whether a plain assignment to the same attribute follows it in its block."""
    statement = program.statement(write.node)
    later = (s for s in program.block(statement) if position(s) > position(statement))
    targets = (t for s in later if isinstance(s, ast.Assign) for t in s.targets)
    return any(
        isinstance(t, ast.Attribute) and t.attr == name and same(t.value, write.owner)
        for t in targets
    )


def _to_name(program: Program, name: str) -> list[Write]:
    """All that may set an attribute or a global of this name, on whatever object."""
    stores = filter(is_store, program.attributes(name))
    found = [Write(store, store.value, store, ast.Constant(name)) for store in stores]
    return found + [write for write in program.cached(by_string) if _may_spell(write.key, name)]


def _may_spell(key: ast.expr | None, name: str) -> bool:
    match key:
        case ast.Constant(value):
            return value == name
        case ast.JoinedStr(pieces):
            return all(str(p.value) in name for p in pieces if isinstance(p, ast.Constant))
        case ast.BinOp(ast.Constant(str(text)), ast.Add() | ast.Mod()):
            return name.startswith(text.partition("%")[0])
        case ast.BinOp(ast.BinOp() as start, ast.Add()):
            return _may_spell(start, name)
        case ast.Call(ast.Attribute(ast.Constant(str(text)), "format")):
            return name.startswith(text.partition("{")[0])
    return True


def by_string(program: Program) -> list[Write]:
    """Every write that takes the name as a string, or through a dict of variables."""
    words = ("__dict__", "exec", "globals", "locals", "setattr", "vars")
    return [
        write
        for word in words
        for module in program.mentioning(word)
        for node in module.named(word)
        for write in _writes_at(module, module.call_of(node) or node)
    ]


def _writes_at(module: Module, node: ast.expr) -> Iterator[Write]:
    is_at_top = module.function(node) is None
    match node:
        case ast.Call(ast.Name("setattr"), [owner, key, value]):
            yield Write(node, owner, value, key)
        case ast.Call(ast.Name("exec"), [_]) if is_at_top:
            yield Write(node, module.tree)
        case ast.Attribute(owner, "__dict__") | ast.Call(ast.Name("vars"), [owner]):
            yield from _writes_through(module, node, owner)
        case ast.Call(ast.Name(name), []) if name == "globals" or is_at_top:
            yield from _writes_through(module, node, module.tree)


def _writes_through(
    module: Module, variables: ast.expr, owner: ast.expr | ast.Module
) -> Iterator[Write]:
    """``variables`` is the dict that holds those of ``owner``."""
    parent = module.parent(variables)
    if isinstance(parent, ast.Subscript) and is_store(parent):
        yield Write(parent, owner, key=parent.slice)
    elif is_store(variables) or last_name(parent) in ("exec", "update"):
        is_copied = isinstance(parent, ast.Call) and receiver(parent) is not None
        yield from () if is_copied else [Write(variables, owner)]
