"""A file's functions and top-level names, found from its statements alone.

``Module.index`` knows all this and more, but visits every expression, at twice the cost of
parsing. Most files that reach the view rules have no finding, and are spared that.
"""

from __future__ import annotations

import ast
import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

from codemods.analysis.module import Module
from codemods.analysis.scopes import Function, bound_name

_DEF = re.compile(r"def[\s\\]")


class Nesting(NamedTuple):
    #: The class whose method the function is.
    cls: ast.ClassDef | None
    #: The function that it is defined in.
    outer: Function | None


class Outline:
    def __init__(self, tree: ast.Module, lines: list[str]) -> None:
        self._lines = lines
        self.names = bindings(tree.body)
        self.functions: dict[Function, Nesting] = {}
        self._collect(tree.body, Nesting(None, None))
        self._ordered = list(self.functions)

    def around(self, line: int) -> list[Function]:
        """The functions that hold a line, outermost first."""
        index = bisect(self._ordered, line, key=lambda function: function.lineno)
        found, function = [], self._ordered[index - 1] if index else None
        while function is not None:
            if line <= (function.end_lineno or line):
                found.append(function)
            function = self.functions[function].outer
        return found[::-1]

    def _collect(self, body: list[ast.stmt], nesting: Nesting) -> None:
        for statement in statements(body):
            if isinstance(statement, ast.ClassDef):
                self._collect(statement.body, Nesting(statement, nesting.outer))
            elif isinstance(statement, Function):
                self.functions[statement] = nesting
                if _DEF.search("".join(self._lines[statement.lineno : statement.end_lineno])):
                    self._collect(statement.body, Nesting(None, statement))


_outlines: WeakKeyDictionary[Module, Outline] = WeakKeyDictionary()


def outline(module: Module) -> Outline:
    if module not in _outlines:
        _outlines[module] = Outline(module.tree, module.source.lines)
    return _outlines[module]


def statements(body: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements of one scope, in source order."""
    stack = list(body)[::-1]
    while stack:
        statement = stack.pop()
        yield statement
        if type(statement) in _COMPOUND:
            arms = [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
            blocks = [getattr(statement, "body", []), *(arm.body for arm in arms)]
            blocks += [getattr(statement, "orelse", []), getattr(statement, "finalbody", [])]
            for block in reversed(blocks):
                stack += reversed(block)


_COMPOUND = {ast.If, ast.For, ast.While, ast.With, ast.Try, ast.Match}


def bindings(body: list[ast.stmt]) -> dict[str, list[ast.stmt]]:
    """For each name, the imports, definitions and assignments of one scope that bind it."""
    found: dict[str, list[ast.stmt]] = defaultdict(list)
    for statement in statements(body):
        nodes: Iterable[ast.AST] = [statement]
        if isinstance(statement, ast.Import | ast.ImportFrom):
            nodes = statement.names
        elif isinstance(statement, ast.Assign):
            nodes = (node for target in statement.targets for node in ast.walk(target))
        elif isinstance(statement, ast.AnnAssign | ast.AugAssign):
            nodes = [statement.target]
        for name in filter(None, map(bound_name, nodes)):
            found[name].append(statement)
    return dict(found)
