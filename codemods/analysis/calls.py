"""Which of the project's functions a call runs, and where a value came from."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator

from codemods.analysis.program import Program, methods
from codemods.analysis.scopes import Function
from codemods.analysis.syntax import expressions, flatten, last_name, receiver

# Tensors, modules and containers have these too, so the name alone points to no project class.
_COMMON_METHODS = frozenset(
    """add append backward close copy cpu cuda eval extend float format forward get half info items
    join keys load load_state_dict mean parameters pop read reset split state_dict step sum to train
    update values write zero_grad""".split()
)
# Far enough for helpers of helpers, without reading every library that a project vendors.
_DEPTH = 5


class Calls:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._targets: dict[ast.Call, list[Function]] = {}
        self._callers: dict[Function, list[ast.Call]] = {}
        #: Calls that were matched to methods by nothing but their name.
        self.guessed: set[ast.Call] = set()

    def targets(self, call: ast.Call) -> list[Function]:
        """The functions of the project that a call may run; ``__init__`` for a class."""
        if call not in self._targets:
            self._targets[call] = []  # Finding a receiver's class can lead back to this call.
            self._targets[call] = list(dict.fromkeys(self._find_targets(call)))
        return self._targets[call]

    def _find_targets(self, call: ast.Call) -> Iterator[Function]:
        program, name, owner = self.program, last_name(call), receiver(call)
        named = program.definitions(call.func)
        for node in named:
            if isinstance(node, Function):
                yield node
            elif isinstance(node, ast.ClassDef):
                yield from methods(program.lineage(node), "__init__")[:1]
        if named or owner is None or program.qualified(call.func):
            return
        if isinstance(owner, ast.Call) and last_name(owner) == "super":
            if cls := program.class_of(program.routine(call)):
                yield from methods(program.lineage(cls)[1:], name)[:1]
        elif cls := program.instance_of(owner):
            yield from methods(program.lineage(cls), name)[:1]
            yield from methods(program.descendants(cls), name)
        elif candidates := self._methods_named(name):
            if classes := self.classes(owner):
                yield from (m for cls in classes for m in methods(program.lineage(cls), name)[:1])
            elif name not in _COMMON_METHODS:
                self.guessed.add(call)
                yield from candidates

    def _methods_named(self, name: str) -> list[Function]:
        modules = self.program.mentioning(f"def {name}(")
        return methods((cls for module in modules for cls in module.nodes(ast.ClassDef)), name)

    def classes(self, node: ast.expr) -> list[ast.ClassDef]:
        """The project's classes that a value is known to be made from."""
        made = (source.func for source in self.sources(node) if isinstance(source, ast.Call))
        found = (cls for func in made for cls in self.program.definitions(func))
        return [cls for cls in found if isinstance(cls, ast.ClassDef)]

    def callers(self, function: Function) -> list[ast.Call]:
        if function not in self._callers:
            self._callers[function] = []
            found = filter(None, map(self.program.call_of, self._mentions(function)))
            self._callers[function] = [call for call in found if function in self.targets(call)]
        return self._callers[function]

    def is_handed_out(self, function: Function) -> bool:
        """Whether code that we cannot see may call it, as a callback or through a decorator."""
        plain = {"classmethod", "staticmethod", "no_grad", "enable_grad"}
        if not plain.issuperset(map(last_name, function.decorator_list)):
            return True
        program = self.program
        for node in self._mentions(function):
            if program.call_of(node) or isinstance(program.parent(node), ast.ClassDef):
                continue
            if not isinstance(node, ast.Attribute) or program.instance_of(node.value):
                call = program.call_around(node)
                if call is None or last_name(call) not in ("super", "isinstance"):
                    return True
        return False

    def _mentions(self, function: Function) -> list[ast.expr]:
        program = self.program
        cls = program.parent(function)
        if not isinstance(cls, ast.ClassDef):
            return program.references(function)
        if function.name != "__init__":
            return [n for n in program.attributes(function.name) if isinstance(n.ctx, ast.Load)]
        classes = [cls, *program.descendants(cls)]
        inherited = (node for kin in classes for node in ast.walk(kin))
        return [
            *(node for kin in classes for node in program.references(kin)),
            *(n for n in inherited if isinstance(n, ast.Attribute) and n.attr == "__init__"),
        ]

    def bind(self, call: ast.Call, function: Function) -> dict[ast.arg, ast.expr]:
        """The argument of each parameter, leaving out defaults and whatever follows a ``*``."""
        spec = function.args
        positional = [*spec.posonlyargs, *spec.args]
        owner = receiver(call)
        on_class = owner and any(
            isinstance(node, ast.ClassDef) for node in self.program.definitions(owner)
        )
        is_class_method = "classmethod" in map(last_name, function.decorator_list)
        if self.program.class_of(function) and (is_class_method or not on_class):
            positional = positional[1:]
        bound = {}
        for parameter, value in zip(positional, call.args, strict=False):
            if isinstance(value, ast.Starred):
                break
            bound[parameter] = value
        by_name = {parameter.arg: parameter for parameter in (*spec.args, *spec.kwonlyargs)}
        return bound | {by_name[k.arg]: k.value for k in call.keywords if k.arg in by_name}

    def passed(self, parameter: ast.arg, call: ast.Call) -> ast.expr | None:
        """What one call gives a parameter, be it the default. None if a splat hides it."""
        function = self.program.routine(parameter)
        assert isinstance(function, Function)
        if value := self.bind(call, function).get(parameter):
            return value
        if any(isinstance(a, ast.Starred) for a in call.args) or not all(
            k.arg for k in call.keywords
        ):
            return None
        spec = function.args
        positional = reversed([*spec.posonlyargs, *spec.args])
        defaults: dict[ast.arg, ast.expr | None]
        defaults = dict(zip(positional, reversed(spec.defaults), strict=False))
        return (defaults | dict(zip(spec.kwonlyargs, spec.kw_defaults, strict=True))).get(parameter)

    def sources(self, node: ast.expr) -> list[ast.AST]:
        """Follow a value back through variables, ``self`` and parameters, to where that ends.

        An end is an expression that makes a value, or a binding whose value cannot be seen.
        """
        ends = []
        seen: set[ast.AST] = {node}
        pending: list[ast.AST] = [node]
        while pending:
            current = pending.pop()
            earlier = self._one_back(current)
            if earlier is None:
                ends.append(current)
            for value in earlier or ():
                if value not in seen:
                    seen.add(value)
                    pending.append(value)
        return ends

    def _one_back(self, node: ast.AST) -> list[ast.AST] | None:
        program = self.program
        if isinstance(node, ast.IfExp):
            return [node.body, node.orelse]
        if isinstance(node, ast.arg):
            function = program.module(node).scope(node).node
            callers = self.callers(function) if isinstance(function, Function) else []
            return [value for call in callers if (value := self.passed(node, call))] or None
        if not isinstance(node, ast.Name | ast.Attribute):
            return None
        if isinstance(node.ctx, ast.Store):
            value = self.assigned(node)
            return [value] if value else None
        if isinstance(node, ast.Attribute) and (cls := program.instance_of(node.value)):
            family = program.family(cls)
            stores = (a for a in program.attributes(node.attr) if isinstance(a.ctx, ast.Store))
            return [a for a in stores if program.instance_of(a.value) in family] or None
        return program.definitions(node) or None

    def assigned(self, target: ast.AST) -> ast.expr | None:
        """The expression that an assignment gives to one target, if it is written out."""
        parent = self.program.parent(target)
        if isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr):
            return parent.value
        if isinstance(parent, ast.Tuple | ast.List) and isinstance(target, ast.expr):
            value = self.assigned(parent)
            if isinstance(value, ast.Tuple | ast.List) and len(value.elts) == len(parent.elts):
                return value.elts[parent.elts.index(target)]
        return None

    def find(self, call: ast.Call, test: Callable[[ast.expr], bool]) -> ast.expr | None:
        """The first expression that passes ``test`` in the functions that a call leads to."""
        seen = level = self.targets(call)
        for _ in range(_DEPTH):
            nodes = [n for f in level for s in flatten(f.body) for n in expressions(s)]
            if found := next(filter(test, nodes), None):
                return found
            deeper = (f for n in nodes if isinstance(n, ast.Call) for f in self.targets(n))
            level = [function for function in dict.fromkeys(deeper) if function not in seen]
            seen = [*seen, *level]
        return None

    def does(self, statement: ast.stmt, test: Callable[[ast.expr], bool]) -> ast.expr | None:
        """The first expression of a statement that passes ``test``, or calls code that does."""
        for node in expressions(statement):
            if test(node) or (isinstance(node, ast.Call) and self.find(node, test)):
                return node
        return None
