"""Remove what a rewrite left without a purpose. What had none before is the author's business."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from codemods.edits import Unwrap
from codemods.findings import Fix
from codemods.migration.imports import folding, probes
from codemods.migration.imports.guards import guard_of
from codemods.migration.patch import Patch
from codemods.program.exports import is_used_outside
from codemods.program.module import Module
from codemods.program.notebooks import sharing_variables
from codemods.program.program import Program
from codemods.program.scopes import Function, Scope, Try, bound_name
from codemods.program.syntax import calls_under, is_constant, is_pure, is_store, last_name


class Removal(NamedTuple):
    node: ast.AST
    fix: Fix


class _Variable(NamedTuple):
    """A name of the rewritten file, with the nodes that bind it now and that bound it before."""

    name: str
    bindings: list[ast.AST]
    earlier: list[ast.AST]


def removals(before: Module, after: Module, program: Program) -> Iterator[Removal]:
    for variable in _variables(before, after):
        patch = Patch(program)
        if _fold_constant(variable, before, patch):
            summary = f"removed `{variable.name}`, which can have only one value now"
        elif _remove_unused(variable, before, patch):
            summary = f"removed `{variable.name}`, which nothing uses now"
        else:
            continue
        yield Removal(variable.bindings[-1], patch.finish(summary))
    pointless = {ast.dump(branch.test) for branch in before.nodes(ast.If) if _is_pointless(branch)}
    for branch in after.nodes(ast.If):
        if _is_pointless(branch) and ast.dump(branch.test) not in pointless:
            patch = Patch(program)
            if _is_empty(branch.body):
                patch.remove(branch)
            else:
                patch.add(Unwrap(branch))
            yield Removal(branch, patch.finish("removed a test that makes no difference now"))


def _is_pointless(branch: ast.If) -> bool:
    if _is_empty(branch.body) and _is_empty(branch.orelse):
        return is_pure(branch.test)
    if len(branch.body) != len(branch.orelse) or not is_pure(branch.test):
        return False
    return list(map(ast.dump, branch.body)) == list(map(ast.dump, branch.orelse))


def _is_empty(block: list[ast.stmt]) -> bool:
    return all(isinstance(statement, ast.Pass) for statement in block)


def _variables(before: Module, after: Module) -> Iterator[_Variable]:
    earlier = _scopes(before)
    for path, scope in _scopes(after).items():
        for name, bindings in scope.bindings.items() if path in earlier else ():
            if name != "*" and name in earlier[path].bindings:
                yield _Variable(name, bindings, earlier[path].bindings[name])


def _scopes(module: Module) -> dict[tuple[str, ...], Scope]:
    """The module and its functions, by the names that lead to them."""
    found = {}
    for node, scope in module.index.opened.items():
        if isinstance(node, ast.Module | Function):
            around = (node, *module.ancestors(node))
            path = tuple(n.name for n in around if isinstance(n, Function | ast.ClassDef))
            while path in found:
                path += ("",)
            found[path] = scope
    return found


def _fold_constant(variable: _Variable, before: Module, patch: Patch) -> bool:
    """A flag that has become a constant, or a function that now returns one."""
    program, last = patch.program, variable.bindings[-1]
    if isinstance(last, ast.FunctionDef):
        value = _new_result(variable)
    else:
        value = _new_value(variable, before, program)
    if value is None:
        return False
    tests = [_test_at(program, read, variable) for read in program.references(last)]
    targets = program.project.targets
    ours = [test for test in tests if test and program.module(test).path in targets]
    folding.fold(dict.fromkeys(ours, value), patch)
    if len(ours) == len(tests) and not _is_public(program, variable):
        for node in (*variable.bindings, *_imports_of(program, variable)):
            patch.remove(node if isinstance(node, ast.alias) else program.statement(node))
    return bool(patch.edits)


def _test_at(program: Program, read: ast.expr, variable: _Variable) -> ast.expr | None:
    """The expression that has the constant's value, unless its file also binds the name."""
    if program.qualified(read) or not set(program.definitions(read)) <= set(variable.bindings):
        return None
    return program.call_of(read) if isinstance(variable.bindings[-1], Function) else read


def _new_value(variable: _Variable, before: Module, program: Program) -> bool | None:
    if not all(_is_plain_target(program.module(node), node) for node in variable.bindings):
        return None
    if any(_is_in_guard(program.module(n), program.statement(n)) for n in variable.bindings):
        return None
    earlier = [before.statement(node) for node in variable.earlier]
    by_hand = [
        statement
        for statement in earlier
        if is_constant(getattr(statement, "value", None), True, False)
        and not _is_in_guard(before, statement)
    ]
    if len(by_hand) == len(earlier) == len(variable.bindings):
        return None
    value = probes.constant_value(program, variable.bindings)
    is_kept = any(is_constant(getattr(statement, "value", None), value) for statement in by_hand)
    return None if is_kept and probes.is_setting(variable.name) else value


def _is_in_guard(module: Module, statement: ast.stmt) -> bool:
    return isinstance(module.parent(statement), Try | ast.ExceptHandler)


def _new_result(variable: _Variable) -> bool | None:
    [*others, function], earlier = variable.bindings, variable.earlier[-1]
    assert isinstance(function, ast.FunctionDef)
    decorators = set(map(last_name, function.decorator_list))
    if others or any(ast.iter_child_nodes(function.args)) or decorators - {"cache", "lru_cache"}:
        return None
    match function.body[ast.get_docstring(function) is not None :]:
        case [ast.Return(ast.Constant(bool() as value))] if ast.dump(function) != ast.dump(earlier):
            return value
    return None


def _is_plain_target(module: Module, node: ast.AST) -> bool:
    parent = module.parent(node)
    return isinstance(parent, ast.Assign) and parent.targets == [node]


def _imports_of(program: Program, variable: _Variable) -> list[ast.alias]:
    aliases = (a for module in program.mentioning(variable.name) for a in module.nodes(ast.alias))
    named = (alias for alias in aliases if alias.name == variable.name)
    return [alias for alias in named if variable.bindings[-1] in program.definitions(alias)]


def _is_public(program: Program, variable: _Variable) -> bool:
    """Whether code that we cannot change may ask for it."""
    name, homes = variable.name, [variable.bindings[0], *_imports_of(program, variable)]
    if any(m.path not in program.project.targets for m in map(program.module, homes)):
        return True
    if any(program.module(node).path.stem == "__init__" for node in homes):
        return True
    if sharing_variables(program.project, program.module(homes[0]).path):
        return True
    texts = (node for module in program.mentioning(name) for node in module.nodes(ast.Constant))
    declared = (n for s in program.module(homes[0]).nodes(ast.Global) for n in s.names)
    return name in declared or any(is_constant(text, name) for text in texts)


def _remove_unused(variable: _Variable, before: Module, patch: Patch) -> bool:
    program, first = patch.program, variable.bindings[0]
    module = program.module(first)
    is_ours = all(_only_imports_shim(program, node) for node in variable.bindings)
    if first in program.cached(_read_bindings, module):
        return False
    if not (is_ours or variable.earlier[0] in program.cached(_read_bindings, before)):
        return False
    if not (is_ours or all(_can_go(program, node) for node in variable.bindings)):
        return False
    if is_used_outside(program.project, module, first) or _is_looked_up(program, first):
        return False
    for node in variable.bindings:
        patch.remove(node if isinstance(node, ast.alias) else program.statement(node))
    return True


def _only_imports_shim(program: Program, binding: ast.AST) -> bool:
    """An unused import of apex would otherwise make a file need amp-shim for nothing."""
    if not (isinstance(binding, ast.alias) and program.qualified(binding).startswith("amp_shim.")):
        return False
    guard = guard_of(program, binding)
    return guard is None or _is_empty(list(guard.fallback))


def _read_bindings(program: Program, module: Module) -> set[ast.AST]:
    """The nodes that bind a variable which something in the file reads."""
    reads = (
        node
        for node in module.nodes(ast.Name)
        if not is_store(node) or isinstance(module.parent(node), ast.AugAssign)
    )
    variables = {(module.scope(node).owner(node.id), node.id) for node in reads}
    return {b for scope, name in variables if scope for b in scope.bindings.get(name, ())}


def _is_looked_up(program: Program, binding: ast.AST) -> bool:
    """By its name as text: in ``locals()``, or in a shell command of a notebook."""
    module, name = program.module(binding), bound_name(binding) or ""
    routine = program.routine(binding)
    commands = (module.source.command(call.lineno) or "" for call in calls_under(routine.body))
    return any(name in command for command in commands) or program.looks_up_variables(routine)


def _can_go(program: Program, binding: ast.AST) -> bool:
    """Whether a binding does nothing but bind its name."""
    if isinstance(binding, ast.alias):
        return not (guard_of(program, binding) or _runs_project_code(program, binding))
    value = program.assigned(binding)
    return _is_plain_target(program.module(binding), binding) and bool(value and is_pure(value))


def _runs_project_code(program: Program, alias: ast.alias) -> bool:
    """Whether it is the file's only import of a module that does more than define things."""
    module, statement = program.module(alias), program.statement(alias)
    dotted, level = alias.name, 0
    if isinstance(statement, ast.ImportFrom):
        if len(statement.names) > 1:
            return False
        dotted, level = statement.module or alias.name, statement.level
    path = program.project.locate(module.path, dotted, level)
    origin = program.project.try_module(path) if path and path.suffix else None
    return origin is not None and any(
        isinstance(inner, ast.Expr) and isinstance(inner.value, ast.Call)
        for inner in origin.tree.body
    )
