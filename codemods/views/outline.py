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
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from codemods.files.source import Source
from codemods.program.module import Module
from codemods.program.scopes import Function, bound_name
from codemods.program.syntax import flatten

_Definition: TypeAlias = Function | ast.ClassDef
_DEF = re.compile(r"def[\s\\]")


class Nesting(NamedTuple):
    #: The class whose method the function is.
    cls: ast.ClassDef | None
    #: The function that it is defined in.
    outer: Function | None

    def entering(self, node: _Definition) -> Nesting:
        return Nesting(node, self.outer) if isinstance(node, ast.ClassDef) else Nesting(None, node)


class Outline:
    """Looks into a function only to answer a question, since in a sketch that means parsing it."""

    def __init__(self, tree: ast.Module, source: Source) -> None:
        self._tree, self._source = tree, source
        self.names = bindings(tree.body)
        self._inner: dict[ast.AST, list[_Definition]] = {}
        self._texts: dict[Function, str] = {}
        self._assigned: dict[Function, set[str]] = {}

    def around(self, line: int) -> list[Function]:
        """The functions that hold a line, outermost first."""
        return [function for function, _ in self._down_to(line)]

    def nesting(self, function: Function) -> Nesting:
        return dict(self._down_to(function.lineno))[function]

    def defines(self, name: str) -> bool:
        """Whether any function of the file has this name."""
        return name in self._after_def and any(f.name == name for f in self.functions)

    def any_assigns(self, functions: Iterable[Function], attribute: str) -> bool:
        """Whether one of the functions assigns an attribute of this name, on any object."""
        for function in functions:
            _, *rests = self._text(function).split(attribute)
            if rests and not all(rest.startswith((".", "(", "[")) for rest in rests):
                if function not in self._assigned:
                    self._assigned[function] = _assigned_attributes(function)
                if attribute in self._assigned[function]:
                    return True
        return False

    @cached_property
    def _after_def(self) -> set[str]:
        return set(re.findall(r"def(?=[\s\\]+(\w+))", self._source.text))

    @cached_property
    def functions(self) -> dict[Function, Nesting]:
        return dict(self._below(self._tree, Nesting(None, None)))

    def _down_to(self, line: int) -> Iterator[tuple[Function, Nesting]]:
        node: ast.Module | _Definition = self._tree
        nesting = Nesting(None, None)
        while index := bisect(inner := self._defined_in(node), line, key=attrgetter("lineno")):
            node = inner[index - 1]
            if isinstance(node, Function):
                if line > (node.end_lineno or line):
                    return
                yield node, nesting
            nesting = nesting.entering(node)

    def _below(
        self, outer: ast.Module | _Definition, nesting: Nesting
    ) -> Iterator[tuple[Function, Nesting]]:
        for node in self._defined_in(outer):
            if isinstance(node, Function):
                yield node, nesting
            yield from self._below(node, nesting.entering(node))

    def _defined_in(self, node: ast.Module | _Definition) -> list[_Definition]:
        if node not in self._inner:
            body = [] if isinstance(node, Function) and not self._holds_def(node) else node.body
            self._inner[node] = [s for s in flatten(body) if isinstance(s, _Definition)]
        return self._inner[node]

    def _holds_def(self, function: Function) -> bool:
        return len(_DEF.findall(self._text(function))) > 1

    def _text(self, function: Function) -> str:
        if function not in self._texts:
            lines = self._source.lines[function.lineno - 1 : function.end_lineno]
            self._texts[function] = "".join(lines)
        return self._texts[function]


_outlines: WeakKeyDictionary[Module, Outline] = WeakKeyDictionary()


def outline(module: Module) -> Outline:
    if module not in _outlines:
        _outlines[module] = Outline(module.tree, module.source)
    return _outlines[module]


def bindings(body: list[ast.stmt]) -> dict[str, list[ast.stmt]]:
    """For each name, the imports, definitions and assignments of one scope that bind it."""
    found: dict[str, list[ast.stmt]] = defaultdict(list)
    for statement in flatten(body):
        nodes: Iterable[ast.AST] = [statement]
        if isinstance(statement, ast.Import | ast.ImportFrom):
            nodes = statement.names
        elif isinstance(statement, ast.Assign):
            nodes = statement.targets
            if not all(type(node) is ast.Name for node in nodes):
                nodes = (node for target in statement.targets for node in ast.walk(target))
        elif isinstance(statement, ast.AnnAssign | ast.AugAssign):
            nodes = [statement.target]
        for name in filter(None, map(bound_name, nodes)):
            found[name].append(statement)
    return dict(found)


def _assigned_attributes(function: Function) -> set[str]:
    return {
        target.attr
        for statement in flatten(function.body)
        for group in getattr(statement, "targets", [getattr(statement, "target", None)])
        for target in getattr(group, "elts", [group])
        if isinstance(target, ast.Attribute)
    }
