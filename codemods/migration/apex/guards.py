"""The code that stands around an import of apex in case it is not installed."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping

from codemods.edits import Code, Insert, Replace, Unwrap
from codemods.migration.apex.uses import AmpFile, member_of_amp
from codemods.migration.patch import Patch, is_probe
from codemods.program.conditions import simplified
from codemods.program.names import import_path, qualified, within
from codemods.program.scopes import Try, bound_name
from codemods.program.syntax import flatten, is_constant, is_load, last_name

_AMP_SWITCH = re.compile(r"(?i)fp16|half|mixed|(?:\b|_)amp\b.*=")


def guard_of(file: AmpFile, alias: ast.alias) -> Try | None:
    statement = file.module.statement(alias)
    parent = file.module.parent(statement)
    return parent if isinstance(parent, Try) and statement in parent.body else None


def other_imports(file: AmpFile, guard: Try) -> list[ast.alias]:
    found = (a for s in flatten(guard.body) for a in getattr(s, "names", ()))
    return [alias for alias in found if isinstance(alias, ast.alias) and alias not in file.imports]


def flags_of(guard: Try) -> list[ast.Name]:
    """The variables in which a guard records whether its import worked."""
    arms = [guard.body, guard.orelse, *(handler.body for handler in guard.handlers)]
    return [
        target
        for statement in (s for arm in arms for s in arm)
        for target, value in _pairs(statement)
        if is_constant(value, True, False, 0, 1)
    ]


def keep_package(file: AmpFile, patch: Patch) -> None:
    """Turn ``import apex.amp`` into ``import apex`` where the rest of apex is still needed."""
    for alias in file.shared_imports:
        patch.add(Insert(file.module.statement(alias), "import apex"))
        patch.remove(alias)


def note_flags(file: AmpFile, guard: Try, patch: Patch) -> None:
    for flag in flags_of(guard)[:1]:
        if other_imports(file, guard):
            patch.note(
                guard,
                f"`{flag.id}` now depends on the other imports of this `try` alone; "
                "check that no test of it that is left switches mixed precision off",
            )
        else:
            patch.note(
                guard,
                f"`{flag.id}` now always says that amp is there, so what it guards runs in "
                "mixed precision on machines that lacked apex too",
            )


def drop_stand_ins(guard: Try, name: str | None, patch: Patch) -> None:
    """Remove the ``amp = None`` of a handler that outlives the import of amp."""
    for statement in (s for handler in guard.handlers for s in handler.body):
        pairs = list(_pairs(statement))
        kept = [(target, value) for target, value in pairs if target.id != name]
        if len(kept) == len(pairs):
            continue
        if kept:
            lines = (f"{target.id} = {ast.unparse(value)}" for target, value in kept)
            patch.add(Replace(statement, "\n".join(lines)))
        else:
            patch.remove(statement)


def stand_ins(file: AmpFile, alias: ast.alias) -> list[ast.AST]:
    """The other bindings of an imported name, leaving out imports of the same thing."""
    bindings = file.module.bindings(bound_name(alias) or "", alias)
    return [node for node in bindings if not isinstance(node, ast.alias)]


def _pairs(statement: ast.stmt) -> Iterator[tuple[ast.Name, ast.expr]]:
    for target in statement.targets if isinstance(statement, ast.Assign) else ():
        assert isinstance(statement, ast.Assign)
        pairs = [(target, statement.value)]
        if isinstance(target, ast.Tuple) and isinstance(statement.value, ast.Tuple):
            pairs = list(zip(target.elts, statement.value.elts, strict=False))
        yield from ((name, value) for name, value in pairs if isinstance(name, ast.Name))


def probes(file: AmpFile) -> dict[ast.expr, bool]:
    """The tests of whether apex is installed, each with its answer if it is.

    Where the file needs more of apex than amp, only those that guard nothing but amp are ours.
    """
    module = file.module
    found: dict[ast.expr, bool] = {}
    packages = ("apex", "apex.amp", "amp_shim")
    for test in module.nodes(ast.Compare):
        asks = is_constant(test.left, *packages) and last_name(test.comparators[0]) == "modules"
        if asks and isinstance(test.ops[0], ast.In | ast.NotIn):
            found[test] = isinstance(test.ops[0], ast.In)
    for call in module.nodes(ast.Call):
        looks = (
            last_name(call) == "find_spec" and call.args and is_constant(call.args[0], *packages)
        )
        if looks or is_probe(call):
            found.update(presence(file, call) or {call: True})
    found |= _shared_flag_tests(file)
    others = (import_path(module, a) for a in module.nodes(ast.alias) if a not in file.imports)
    if any(within(name, "apex") for name in others):
        return {test: answer for test, answer in found.items() if _is_for_amp(file, test)}
    return found


def _shared_flag_tests(file: AmpFile) -> dict[ast.expr, bool]:
    """A flag that other imports share stays false without them, and must not switch amp off."""
    module = file.module
    found: dict[ast.expr, bool] = {}
    for guard in dict.fromkeys(guard_of(file, alias) for alias in file.imports):
        if guard is None or not other_imports(file, guard):
            continue
        on_failure = (
            pair for handler in guard.handlers for s in handler.body for pair in _pairs(s)
        )
        answers = {flag.id: True for flag in flags_of(guard)}
        answers |= {flag.id: False for flag, value in on_failure if is_constant(value, True)}
        for node in module.nodes(ast.Name):
            is_flag = node.id in answers and any(
                module.contains(guard, binding) for binding in module.bindings(node.id, node)
            )
            if is_flag and is_load(node) and _is_for_amp(file, node):
                found[node] = answers[node.id]
    return found


def _is_for_amp(file: AmpFile, test: ast.expr) -> bool:
    """Whether the statement of a test gives up, or leads to amp and to nothing else of apex."""
    module, statement = file.module, file.module.statement(test)
    names = (
        qualified(module, node)
        for node in ast.walk(statement)
        if not isinstance(module.parent(node), ast.Attribute)
    )
    if any(within(name, "apex") and member_of_amp(name) is None for name in names):
        return False
    is_switch = isinstance(statement, ast.Assign) and _AMP_SWITCH.search(ast.unparse(statement))
    uses_amp = any(
        module.contains(statement, node) for node in (*file.imports, *(u.node for u in file.uses))
    )
    return gives_up(statement) or uses_amp or bool(is_switch)


def presence(file: AmpFile, node: ast.expr) -> dict[ast.expr, bool]:
    """If ``node`` is only tested for being there: that test, and its answer if it is."""
    parent = file.module.parent(node)
    if isinstance(parent, ast.Compare) and len(parent.ops) == 1:
        if is_constant(parent.comparators[0], None):
            return {parent: isinstance(parent.ops[0], ast.IsNot | ast.NotEq)}
        return {}
    return {node: True} if _is_tested(file, node) else {}


def _is_tested(file: AmpFile, node: ast.expr) -> bool:
    parent = file.module.parent(node)
    if isinstance(parent, ast.BoolOp):
        return _is_tested(file, parent)
    return getattr(parent, "test", None) is node or _is_not(parent)


def _is_not(node: ast.AST | None) -> bool:
    return isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)


def gives_up(statement: ast.stmt) -> bool:
    """An ``assert``, or an ``if`` that ends the program."""
    if not isinstance(statement, ast.If):
        return isinstance(statement, ast.Assert)
    last = statement.body[-1]
    exits = isinstance(last, ast.Expr) and last_name(last.value) in ("exit", "error")
    return exits or isinstance(last, ast.Raise)


def settle(file: AmpFile, answers: Mapping[ast.expr, bool], patch: Patch) -> None:
    """Put in the answers, and drop the branches that they rule out."""
    module = file.module
    for test in answers:
        whole = test
        while _is_not(parent := module.parent(whole)) or (
            isinstance(parent, ast.BoolOp) and _is_tested(file, parent)
        ):
            assert isinstance(parent, ast.expr)
            whole = parent
        if parent is None or patch.is_settled(whole) or patch.is_settled(parent):
            continue
        _put(whole, parent, simplified(whole, answers), patch)


def _put(old: ast.expr, parent: ast.AST, new: ast.expr, patch: Patch) -> None:
    is_decided = isinstance(new, ast.Constant) and getattr(parent, "test", None) is old
    holds = is_constant(new, True)
    if is_decided and isinstance(parent, ast.If):
        if holds or parent.orelse:
            patch.add(Unwrap(parent, "body" if holds else "orelse"))
        else:
            patch.remove(parent)
    elif is_decided and isinstance(parent, ast.IfExp):
        patch.add(Replace(parent, Code("{0}", (parent.body if holds else parent.orelse,))))
    elif is_decided and holds and isinstance(parent, ast.Assert):
        patch.remove(parent)
    else:
        patch.add(Replace(old, ast.unparse(new)))
