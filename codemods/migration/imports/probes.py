"""The tests of whether apex is installed, each with its answer if it is."""

from __future__ import annotations

import ast
from collections.abc import Collection, Sequence

from codemods.migration.imports import guards
from codemods.migration.imports.catalogue import is_apex
from codemods.migration.imports.folding import is_tested
from codemods.migration.imports.guards import Guard
from codemods.migration.imports.uses import AmpFile, member_of_amp
from codemods.program.calls import Calls
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.program.scopes import bound_name
from codemods.program.syntax import is_constant, is_store, position
from codemods.program.values import Flow

_PACKAGES = ("apex", "apex.amp", "amp_shim")
#: These call none of the program's code, which could read a flag.
_BLIND = ("os.", "sys.path.")
_FINDERS = ("importlib.util.find_spec", "importlib.find_loader", "pkgutil.find_loader")


def in_module(program: Program, module: Module) -> dict[ast.expr, bool]:
    """Those that ask Python or a library, and not the flag of a guard."""
    found: dict[ast.expr, bool] = {}
    for test in module.nodes(ast.Compare):
        match test:
            case ast.Compare(left, [ast.In() | ast.NotIn() as op], [modules]):
                if is_constant(left, *_PACKAGES) and program.qualified(modules) == "sys.modules":
                    found[test] = isinstance(op, ast.In)
    for call in module.nodes(ast.Call):
        if call.args and is_constant(call.args[0], *_PACKAGES):
            if program.qualified(call.func) in _FINDERS:
                found |= presence(program, call) or {call: True}
        elif not call.args and program.qualified(call.func).endswith(".is_apex_available"):
            found[call] = True
    return found


def presence(program: Program, node: ast.expr) -> dict[ast.expr, bool]:
    """If ``node`` is only tested for being there: that test, and its answer if it is."""
    parent = program.parent(node)
    if isinstance(parent, ast.Compare) and len(parent.ops) == 1:
        if is_constant(parent.comparators[0], None):
            return {parent: isinstance(parent.ops[0], ast.IsNot | ast.NotEq)}
        return {}
    return {node: True} if is_tested(program, node) else {}


def for_amp(program: Program, file: AmpFile) -> dict[ast.expr, bool]:
    """Where a file needs more of apex than amp, only those that guard nothing but amp."""
    found = in_module(program, file.module)
    for guard in guards.guards_of(program, file.imports):
        if any(alias not in file.imports for alias in guard.imports):
            # The flag stays false without the other imports, and must not switch amp off.
            tests = flag_tests(program, guard)
            found |= {test: tests[test] for test in tests if _is_for_amp(program, file, test)}
    others = (alias for alias in file.module.nodes(ast.alias) if alias not in file.imports)
    if any(is_apex(program.qualified(alias)) for alias in others):
        return {test: found[test] for test in found if _is_for_amp(program, file, test)}
    return found


def flag_tests(program: Program, guard: Guard) -> dict[ast.expr, bool]:
    """The reads of a guard's flags in its own file, with their values if the import succeeds."""
    module = program.module(guard.node)
    found: dict[ast.expr, bool] = {}
    for flag in guards.flags_of(program, guard):
        bindings = module.bindings(flag.id, flag)
        live = [b for b in bindings if not any(module.contains(h, b) for h in guard.handlers)]
        value = constant_value(program, live, guard)
        if value is None or (is_setting(flag.id) and not module.contains(guard.node, live[-1])):
            continue
        reads = (node for node in program.references(flag) if program.module(node) is module)
        found |= dict.fromkeys(reads, value)
    return found


def is_setting(name: str) -> bool:
    """A variable that is set above a guard may also be there for users to edit."""
    return "apex" not in name.lower()


def constant_value(
    program: Program, bindings: Sequence[ast.AST], guard: Guard | None = None
) -> bool | None:
    """The boolean that a variable has whenever it is read, if ``guard`` catches nothing."""
    values = [program.assigned(binding) for binding in bindings]
    if not values or not all(is_constant(value, True, False) for value in values):
        return None
    module = program.module(bindings[0])
    name = bound_name(bindings[0]) or ""
    if module.scope(bindings[0]).is_class or _is_set_elsewhere(program, bindings[0]):
        return None
    holds = is_constant(values[-1], True)
    if all(is_constant(value, holds) for value in values):
        return holds
    statements = [program.statement(binding) for binding in bindings]
    homes = [guard.node if guard and program.parent(s) is guard.node else s for s in statements]
    if any(home not in program.block(homes[0]) for home in homes):
        return None
    calls = (c for c in module.nodes(ast.Call) if not program.qualified(c.func).startswith(_BLIND))
    readers = [*module.named(name), *calls]
    start, end = position(bindings[0]), position(bindings[-1])
    is_read_between = any(start < position(n) < end and n not in bindings for n in readers)
    return None if is_read_between else holds


def _is_set_elsewhere(program: Program, binding: ast.AST) -> bool:
    """From another file, by a computed name, or by a star import."""
    module, origins = program.module(binding), program.cached(Calls).origins
    if any(map(is_store, program.attributes(bound_name(binding) or ""))):
        return True
    return isinstance(binding, ast.Name) and bool(
        origins.writes(binding)
        or any(program.module(other) is not module for other in program.definitions(binding))
    )


def _is_for_amp(program: Program, file: AmpFile, test: ast.expr) -> bool:
    """Whether a test stops the program, or leads to amp and to nothing else of apex."""
    statement = program.statement(test)
    statements = {statement}
    if isinstance(statement, ast.Assign):
        flow = Flow(program.cached(Calls))
        flow.add(statement.value)
        statements.update(map(program.statement, flow.holders))
    nodes = {node for inner in statements for node in ast.walk(inner)}
    if _uses_other_parts(program, nodes):
        return False
    uses_amp = not nodes.isdisjoint([*file.imports, *(use.node for use in file.uses)])
    return uses_amp or only_stops(program, test)


def _uses_other_parts(program: Program, nodes: Collection[ast.AST]) -> bool:
    named = (node for node in nodes if isinstance(node, ast.Name | ast.Attribute | ast.alias))
    names = (
        program.qualified(n) for n in named if not isinstance(program.parent(n), ast.Attribute)
    )
    return any(is_apex(name) and member_of_amp(name) is None for name in names)


def only_stops(program: Program, test: ast.expr) -> bool:
    """Whether it is the test of an ``assert``, or of an ``if`` that ends the program."""
    statement = program.statement(test)
    if isinstance(statement, ast.If):
        return guards.stops(program, statement.body)
    return isinstance(statement, ast.Assert)
