"""Find the layers whose ``inplace`` flag is turned on after they are made."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.program.module import Module
from codemods.program.program import Program, closure
from codemods.program.syntax import is_constant, is_store, items


def switched_on(program: Program, module: Module) -> set[str]:
    """The classes of ``torch.nn`` (``Module`` for all) and the attributes that get the flag."""
    project = program.project
    files = filter(None, map(project.try_module, project.containing(".inplace")))
    flags = [
        n for file in files for n in file.named("inplace") if is_store(n) and program.add(file)
    ]
    found = {
        layer
        for flag in flags
        if isinstance(flag, ast.Attribute) and is_constant(program.assigned(flag), True)
        for layer in _layers(program, flag.value)
        if program.module(flag).path in program.paths and _runs_on(program, flag, module)
    }
    off = (flag for flag in flags if found and is_constant(program.assigned(flag), False))
    return set() if any(program.module(flag).path in program.paths for flag in off) else found


def _runs_on(program: Program, flag: ast.AST, module: Module) -> bool:
    """Whether the assignment is run from the file that makes the layer, or from an importer."""
    routine = program.routine(flag)
    uses = [flag] if isinstance(routine, ast.Module) else program.named(routine.name)
    users = closure([module.path], program.project.importers_of)
    return any(program.module(use).path in users for use in uses)


def _layers(program: Program, owner: ast.expr) -> Iterator[str]:
    if isinstance(owner, ast.Attribute):
        yield owner.attr
        return
    # A variable stands for many layers in a loop over a model, or in a function for `apply`.
    bindings = program.definitions(owner)
    loops = (loop for loop in program.loops(owner) if isinstance(loop, ast.For))
    is_element = any(program.contains(loop.target, node) for loop in loops for node in bindings)
    if not (is_element or any(isinstance(node, ast.arg) for node in bindings)):
        return
    arms = (outer for outer in program.ancestors(owner) if isinstance(outer, ast.If))
    for arm in arms:
        if any(program.contains(statement, owner) for statement in arm.body):
            yield from _classes(program, arm.test)


def _classes(program: Program, test: ast.expr) -> Iterator[str]:
    """The classes of layer that pass a test."""
    match test:
        case ast.BoolOp(ast.Or(), parts):
            yield from (name for part in parts for name in _classes(program, part))
        case ast.Call(ast.Name("hasattr"), [_, ast.Constant("inplace")]):
            yield "Module"
        case ast.Call(ast.Name("isinstance"), [_, classes]) | ast.Compare(
            _, [ast.In() | ast.Is() | ast.Eq()], [classes]
        ):
            values = [classes, *map(program.assigned, program.definitions(classes))]
            names = (program.qualified(cls) for value in values for cls in items(value))
            yield from (name.rpartition(".")[2] for name in names if name.startswith("torch.nn."))
