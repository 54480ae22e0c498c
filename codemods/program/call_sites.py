"""The places that may call a function, as far as their spelling tells."""

from __future__ import annotations

import ast
from functools import cache

from codemods.program.binding import PARTIAL, partial_behind
from codemods.program.program import Program, methods
from codemods.program.scopes import Function
from codemods.program.syntax import is_load, last_name

_PLAIN_DECORATORS = frozenset(
    "abstractmethod classmethod enable_grad inference_mode no_grad staticmethod".split()
)


def is_wrapped(function: Function) -> bool:
    """Whether a decorator may run code of its own around it, or keep it."""
    return not _PLAIN_DECORATORS.issuperset(map(last_name, function.decorator_list))


class CallSites:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.methods = cache(self._list_methods)
        self.mentions = cache(self._list_mentions)
        self.calls = cache(self._list_calls)
        self.uncalled = cache(self._list_uncalled)

    def is_called_implicitly(self, function: Function) -> bool:
        """By Python, by ``nn.Module`` or by a decorator."""
        name = function.name
        is_special = name == "forward" or (name.startswith("__") and name != "__init__")
        return is_wrapped(function) or (is_special and self.program.class_of(function) is not None)

    def _list_methods(self, name: str) -> list[Function]:
        """Every method of that name in the program."""
        modules = self.program.mentioning(name)
        return methods((cls for module in modules for cls in module.nodes(ast.ClassDef)), name)

    def _list_mentions(self, function: Function) -> list[ast.expr]:
        program = self.program
        cls = program.parent(function)
        if not isinstance(cls, ast.ClassDef):
            return program.references(function)
        if function.name != "__init__":
            return [node for node in program.attributes(function.name) if is_load(node)]
        classes = [cls, *program.descendants(cls)]
        inherited = (node for kin in classes for node in ast.walk(kin))
        return [
            *(node for kin in classes for node in program.references(kin)),
            *(n for n in inherited if isinstance(n, ast.Attribute) and n.attr == "__init__"),
        ]

    def _list_calls(self, function: Function) -> list[ast.Call]:
        """The calls of something with its name, and the partials that are made of it."""
        found: list[ast.Call] = []
        for node in self.mentions(function):
            own = self.program.call_of(node) or self._partial(node)
            found += self._calls_of_partial(node) or filter(None, [own])
        return found

    def _calls_of_partial(self, node: ast.expr) -> list[ast.Call]:
        """The calls of a variable that holds a partial of ``node``, if it is only ever called."""
        program, made = self.program, self._partial(node)
        parent = program.parent(made) if made else None
        if not (isinstance(parent, ast.Assign) and isinstance(parent.targets[0], ast.Name)):
            return []
        calls = [program.call_of(use) for use in program.references(parent.targets[0])]
        is_plain = all(call and partial_behind(program, call) is made for call in calls)
        return list(filter(None, calls)) if is_plain and len(parent.targets) == 1 else []

    def _partial(self, node: ast.expr) -> ast.Call | None:
        call = self.program.call_around(node)
        is_partial = call and self.program.qualified(call.func) == PARTIAL
        return call if call and is_partial and call.args[:1] == [node] else None

    def _list_uncalled(self, function: Function) -> list[ast.expr]:
        """The mentions that take it as a value."""
        program = self.program
        return [
            node
            for node in self.mentions(function)
            if not (program.call_of(node) or self._calls_of_partial(node))
            and not isinstance(program.parent(node), ast.ClassDef | ast.arg | ast.Attribute)
            and last_name(program.call_around(node)) not in ("super", "isinstance")
        ]
