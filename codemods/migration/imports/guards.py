"""The code that stands around an import of apex in case it is not installed."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from codemods.edits import Replace, Unwrap
from codemods.migration.imports.mentions import speaks_of_apex
from codemods.migration.patch import Patch
from codemods.program.program import Program
from codemods.program.scopes import Try
from codemods.program.syntax import (
    arguments,
    calls_under,
    flatten,
    is_constant,
    is_pure,
    is_store,
    last_name,
    parts,
)

_IMPORT_ERRORS = frozenset({"ImportError", "ModuleNotFoundError"})
_CATCHES = _IMPORT_ERRORS | {"Exception", "BaseException"}
_EXITS = ("builtins.exit", "builtins.quit", "os._exit", "sys.exit")
_IMPORTERS = ("builtins.__import__", "importlib.import_module")
_SHELLS = ("os.system", "os.popen", "os.chdir", "pip.", "subprocess.")
_PATHS = ("builtins.str", "os.getcwd", "os.path.", "pathlib.Path", "site.addsitedir", "sys.path.")
#: Functions and methods of the standard library that show a message.
_MESSAGES = _CATCHES | set(
    "critical debug error exception info print print_exc warn warning write".split()
)


class Guard(NamedTuple):
    """A ``try`` that catches a failed import, or a ``with suppress(ImportError)``."""

    node: Try | ast.With
    handlers: tuple[ast.ExceptHandler, ...]

    @property
    def fallback(self) -> list[ast.stmt]:
        """What runs when the import fails."""
        return [statement for handler in self.handlers for statement in handler.body]

    @property
    def imports(self) -> list[ast.alias]:
        statements = flatten(self.node.body)
        return [
            a for s in statements if isinstance(s, ast.Import | ast.ImportFrom) for a in s.names
        ]


def guard_of(program: Program, node: ast.AST) -> Guard | None:
    """The guard around an import."""
    for outer in program.ancestors(node):
        if isinstance(outer, Try) and node in outer.body:
            if handlers := tuple(h for h in outer.handlers if not h.type or _catches(h.type)):
                return Guard(outer, handlers)
        elif isinstance(outer, ast.With) and any(map(_suppresses, outer.items)):
            return Guard(outer, ())
        node = outer
    return None


def guards_of(program: Program, imports: Iterable[ast.alias]) -> list[Guard]:
    return list(dict.fromkeys(filter(None, (guard_of(program, alias) for alias in imports))))


def _catches(node: ast.expr) -> bool:
    return any(last_name(part) in _CATCHES for part in parts(node))


def _suppresses(item: ast.withitem) -> bool:
    return last_name(item.context_expr) == "suppress" and _catches(item.context_expr)


def stops(program: Program, block: list[ast.stmt]) -> bool:
    """Whether a block ends in an exception or an exit."""
    match block[-1:]:
        case [ast.Raise() | ast.Assert(ast.Constant(False))]:
            return True
        case [ast.Expr(ast.Call(func))]:
            return program.qualified(func) in _EXITS
    return False


def flags_of(program: Program, guard: Guard) -> list[ast.Name]:
    """The assignments in which a guard records whether its import worked."""
    arms = [*guard.node.body, *getattr(guard.node, "orelse", []), *guard.fallback]
    targets = (n for s in arms if isinstance(s, ast.Assign) for t in s.targets for n in parts(t))
    return [
        target
        for target in targets
        if isinstance(target, ast.Name)
        and is_store(target)
        and is_constant(program.assigned(target), True, False, 0, 1)
    ]


def other_work(program: Program, block: Iterable[ast.stmt]) -> ast.Call | None:
    """A call, in code for a missing apex, that neither reports that nor installs apex."""
    calls = (s.value for s in flatten(block) if isinstance(s, ast.Expr))
    return next(
        (c for c in calls if isinstance(c, ast.Call) and not _is_about_apex(program, c)), None
    )


def command_in(program: Program, block: Iterable[ast.stmt]) -> ast.Call | None:
    """A shell command that does not install apex."""
    commands = (call for call in calls_under(block) if _is_command(program, call))
    return next((call for call in commands if not _is_about_apex(program, call)), None)


def _is_command(program: Program, call: ast.Call) -> bool:
    is_magic = program.module(call).source.command(call.lineno) is not None
    return is_magic or program.qualified(call.func).startswith(_SHELLS)


def _is_about_apex(program: Program, call: ast.Call) -> bool:
    if (source := program.module(call).source).command(call.lineno) is not None:
        return source.installs_apex(call.lineno)
    texts = (n.value for a in arguments(call) for n in parts(a) if isinstance(n, ast.Constant))
    if any(isinstance(text, str) and speaks_of_apex(text) for text in texts):
        return True
    return last_name(call) in _MESSAGES or program.qualified(call.func) in _EXITS


def is_needed(program: Program, guard: Guard, imports: Collection[ast.alias]) -> bool:
    """Whether it has something left to catch once ``imports`` cannot fail."""
    node = guard.node
    if any(alias not in imports for alias in guard.imports):
        return True
    if isinstance(node, ast.With) and len(node.items) > 1:
        return True
    if isinstance(node, Try) and node.finalbody:
        return True
    if any(program.qualified(call.func) in _IMPORTERS for call in calls_under(node.body)):
        return True
    types = [handler.type for handler in node.handlers] if isinstance(node, Try) else [None]
    names = {last_name(part) for kind in types if kind for part in parts(kind)} - {""}
    only_imports = all(types) and names <= _IMPORT_ERRORS
    return not (only_imports or all(_cannot_fail(program, s) for s in node.body))


def _cannot_fail(program: Program, statement: ast.stmt) -> bool:
    match statement:
        case ast.Assign(value=ast.Constant() | ast.Name()) | ast.Return(ast.Constant()):
            return True
        case ast.Expr(ast.Call(func) as call):
            is_message = last_name(call) in _MESSAGES and all(map(is_pure, arguments(call)))
            names = (program.qualified(inner.func) for inner in calls_under([statement]))
            extends_path = all(name.startswith(_PATHS) for name in names)
            return is_message or extends_path or ".amp.register_" in program.qualified(func)
    return isinstance(statement, ast.Import | ast.ImportFrom | ast.Global | ast.Pass)


def remove(guard: Guard, patch: Patch) -> None:
    """Put the body of a guard in its place."""
    node, program = guard.node, patch.program
    is_empty = all(map(patch.is_gone, node.body)) and not getattr(node, "orelse", None)
    if is_empty and not _has_remarks(program, guard):
        patch.remove(node)
    else:
        patch.add(Unwrap(node))


def _has_remarks(program: Program, guard: Guard) -> bool:
    """Whether its body has comments other than those that silence a linter about the import."""
    node = guard.node
    lines = range(node.lineno + 1, (node.body[-1].end_lineno or 0) + 1)
    own = {statement.lineno for statement in node.body}
    comments = (
        text.strip("# ")
        for (line, _), text in program.module(node).comments.items()
        if line in lines and line not in own
    )
    return any(not c.startswith(("noinspection", "pylint", "noqa", "type:")) for c in comments)


def keeps_for_other_work(guard: Guard, patch: Patch) -> bool:
    """Whether a guard must stay as it is. If so, this also tells the user."""
    call = other_work(patch.program, guard.fallback)
    if call:
        patch.unsolved(
            guard.imports[0],
            "this import of apex was left in, because its handler does other work; move what you "
            "still need out of the handler, and delete the `try`",
        )
    return call is not None


def adapt_to_shim(guard: Guard, imports: Collection[ast.alias], patch: Patch) -> None:
    """Drop a guard that only words the error, or else make its messages ask for amp-shim."""
    program = patch.program
    if stops(program, guard.fallback) and not is_needed(program, guard, imports):
        patch.add(Unwrap(guard.node))
        return
    for text in _messages(guard):
        quote = program.module(text).text(text)[-1]
        patch.add(Replace(text, f"{quote}amp-shim is not installed{quote}"))


def _messages(guard: Guard) -> Iterator[ast.Constant]:
    for call in calls_under(guard.fallback):
        if last_name(call) in _MESSAGES and len(call.args) == 1:
            text = call.args[0]
            if isinstance(text, ast.Constant) and speaks_of_apex(str(text.value)):
                yield text


def drop_stand_ins(guard: Guard, name: str, patch: Patch) -> None:
    """Remove the ``amp = None`` of a handler that outlives the import of amp."""
    program = patch.program
    for statement in guard.fallback:
        stores = [node for node in parts(statement) if is_store(node)]
        names = [node for node in stores if isinstance(node, ast.Name)]
        if not isinstance(statement, ast.Assign) or name not in map(last_name, names):
            continue
        kept = {node.id: program.assigned(node) for node in names if node.id != name}
        lines = [f"{target} = {ast.unparse(value)}" for target, value in kept.items() if value]
        if not kept:
            patch.remove(statement)
        elif len(lines) == len(kept):
            patch.add(Replace(statement, "\n".join(lines)))
