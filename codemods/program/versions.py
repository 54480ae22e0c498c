"""Whether code provides for more than one version of a library."""

from __future__ import annotations

import ast

from codemods.program.conditions import guards
from codemods.program.program import Program, closure
from codemods.program.scopes import Function, Try
from codemods.program.syntax import last_name, parts

_CAUGHT = {"AttributeError", "ImportError", "ModuleNotFoundError", "TypeError"}
_BROAD = {"", "BaseException", "Exception", "RuntimeError"}
_WORDS = ("version", "hasattr", "signature", "torch_1", "torch_0", "torch_m", "pytorch")


def is_guarded(program: Program, node: ast.AST) -> bool:
    """Whether it stands in a ``try`` that has a fallback, or under a test of a version."""
    inner = node
    for outer in program.ancestors(node):
        if isinstance(outer, Try) and inner not in (*outer.orelse, *outer.finalbody):
            kinds = [h.type for h in outer.handlers if not isinstance(h.body[-1], ast.Raise)]
            caught = {
                last_name(name) for kind in kinds for name in (parts(kind) if kind else [kind])
            }
            # A broad handler around a whole run is no fallback for one of its lines.
            if caught & _CAUGHT or (caught & _BROAD and len(outer.body) <= 5):
                return True
        inner = outer
    routine = program.routine(node)
    tests = [test for test, _ in guards(program, node)]
    tests += [outer for outer in program.ancestors(node) if isinstance(outer, ast.BoolOp)]
    tests += [test for test, _ in guards(program, routine)] if isinstance(routine, Function) else []

    def inputs(test: ast.expr) -> list[ast.expr]:
        bindings = (d for part in parts(test) for d in program.definitions(part))
        statements = (program.statement(d) for d in bindings if isinstance(d, ast.Name))
        return [statement.value for statement in statements if isinstance(statement, ast.Assign)]

    names = (last_name(part).lower() for test in closure(tests, inputs) for part in parts(test))
    return any(word in name for name in names for word in _WORDS)
