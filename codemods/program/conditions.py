"""The tests that lead to a node, and what one test says about another."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

from codemods.program import binding
from codemods.program.calls import Calls
from codemods.program.program import Program
from codemods.program.scopes import Function
from codemods.program.syntax import is_constant, is_pure, is_store, parts, same

#: A test, and whether it holds.
Condition: TypeAlias = tuple[ast.expr, bool]
#: The outcome of each test, by its key.
Facts: TypeAlias = Mapping[str, bool]


def branches(program: Program, node: ast.AST) -> Iterator[tuple[ast.If | ast.IfExp, bool]]:
    """The ``if``s around a node, innermost first, each with whether the node is in its body."""
    for parent in program.ancestors(node):
        if isinstance(parent, ast.If | ast.IfExp) and node is not parent.test:
            body = parent.body if isinstance(parent, ast.If) else [parent.body]
            yield parent, node in body
        node = parent


def are_exclusive(program: Program, first: ast.AST, second: ast.AST) -> bool:
    """Whether two nodes stand in opposite arms of one ``if``."""
    arms = set(branches(program, first))
    return any((branch, not holds) in arms for branch, holds in branches(program, second))


def guards(program: Program, node: ast.AST) -> Iterator[Condition]:
    """What has to hold within its routine for a node to run, early exits included."""
    yield from ((branch.test, holds) for branch, holds in branches(program, node))
    for outer in (node, *program.ancestors(node)):
        block = program.block(outer) if isinstance(outer, ast.stmt) else []
        for earlier in block:
            if earlier is outer:
                break
            if isinstance(earlier, ast.If) and _leaves(earlier.body) != _leaves(earlier.orelse):
                yield earlier.test, _leaves(earlier.orelse)


def _leaves(block: list[ast.stmt]) -> bool:
    return bool(block) and isinstance(block[-1], ast.Return | ast.Raise | ast.Continue | ast.Break)


def positive(test: ast.expr, holds: bool = True) -> Condition:
    """The same condition with no ``not`` in front."""
    while isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        test, holds = test.operand, not holds
    return test, holds


def conjuncts(test: ast.expr, holds: bool) -> Iterator[Condition]:
    """The simplest conditions that all follow from one."""
    test, holds = positive(test, holds)
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == holds:
        for value in test.values:
            yield from conjuncts(value, holds)
    else:
        yield test, holds


def combine(op: ast.boolop, answers: Iterable[bool | None]) -> bool | None:
    """The answer for an ``and`` or an ``or``, from those for its operands."""
    values, decisive = set(answers), isinstance(op, ast.Or)
    if decisive in values:
        return decisive
    return None if None in values else not decisive


def simplified(node: ast.expr, answers: Mapping[ast.expr, bool]) -> ast.expr:
    """A condition with the known answers put in, and what they decide taken out."""
    if node in answers:
        return ast.Constant(answers[node])
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        inner = simplified(node.operand, answers)
        if isinstance(inner, ast.Constant):
            return ast.Constant(not inner.value)
        return node if inner is node.operand else ast.UnaryOp(ast.Not(), inner)
    if not isinstance(node, ast.BoolOp):
        return node
    values = [simplified(value, answers) for value in node.values]
    if values == node.values:
        return node
    decisive = isinstance(node.op, ast.Or)
    kept = [value for value in values if not is_constant(value, not decisive)]
    if any(is_constant(value, decisive) for value in kept) and all(map(is_pure, kept)):
        return ast.Constant(decisive)
    return ast.BoolOp(node.op, kept) if len(kept) > 1 else (kept or [ast.Constant(not decisive)])[0]


class Conditions:
    """Compares tests across functions. Get it with ``program.cached(Conditions)``."""

    def __init__(self, program: Program) -> None:
        self.program, self.calls = program, program.cached(Calls)
        self._keys: dict[ast.AST, str] = {}

    def facts(self, conditions: Iterable[Condition]) -> dict[str, bool]:
        simple = (c for condition in conditions for c in conjuncts(*condition) if is_pure(c[0]))
        return {self.key(test): holds != _is_negative(test) for test, holds in simple}

    def truth(
        self, test: ast.expr, facts: Facts, answers: Mapping[ast.expr, bool] | None = None
    ) -> bool | None:
        """What the facts, and the answers for single nodes, say of a test. None if nothing."""
        if answers and test in answers:
            return answers[test]
        if isinstance(test, ast.Constant):
            return bool(test.value)
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            inner = self.truth(test.operand, facts, answers)
            return None if inner is None else not inner
        if isinstance(test, ast.BoolOp):
            whole = combine(test.op, (self.truth(value, facts, answers) for value in test.values))
            if whole is not None:
                return whole
        if not facts or not is_pure(test):
            return None
        key = self.key(test)
        known = facts.get(key)
        if known is None and " == '" in key:  # A value cannot equal two different strings.
            subject = key.partition(" == '")[0] + " == '"
            if any(holds and fact.startswith(subject) for fact, holds in facts.items()):
                known = False
        return None if known is None else known != _is_negative(test)

    def stores(self, test: ast.expr) -> list[ast.AST]:
        """The places that assign to a variable or an attribute that a test reads."""
        program = self.program
        found: list[ast.AST] = []
        for node in parts(test):
            if isinstance(node, ast.Name | ast.Attribute):
                found += (write.node for write in self.calls.origins.writes(node))
            if isinstance(node, ast.Name):
                found += program.definitions(node)
            elif isinstance(node, ast.Attribute) and not program.qualified(node):
                found += filter(is_store, program.attributes(node.attr))
            elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
                key = node.slice.value
                found += (a for a in program.attributes("update") if same(a.value, node.value))
                found += [
                    item
                    for module in program.mentioning(str(key))
                    for item in module.nodes(ast.Subscript)
                    if is_store(item) and is_constant(item.slice, key)
                ]
        return found

    def key(self, node: ast.AST) -> str:
        """Equal for two expressions, in any function, that read the same thing.

        Whether it changes in between is for the caller to rule out, with ``stores``.
        """
        if node not in self._keys:
            self._keys[node] = str(id(node))  # Stands while a recursive function is looked into.
            self._keys[node] = self._make_key(node)
        return self._keys[node]

    def _make_key(self, node: ast.AST) -> str:
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq | ast.NotEq):
            return " == ".join(map(self.key, [node.left, *node.comparators]))
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot):
            return " is ".join(map(self.key, [node.left, *node.comparators]))
        if isinstance(node, ast.Constant):
            return repr(node.value)
        if isinstance(node, ast.Attribute):
            return self._key_of_attribute(node)
        if isinstance(node, ast.Name):
            return self._key_of_variable(node)
        return f"{type(node).__name__}({','.join(map(self.key, ast.iter_child_nodes(node)))})"

    def _key_of_attribute(self, node: ast.Attribute) -> str:
        """An attribute that a constructor copies from an option is that option."""
        program = self.program
        if cls := program.instance_of(node.value):
            stores = [
                store
                for store in filter(is_store, program.attributes(node.attr))
                if program.instance_of(store.value) in (None, *program.family(cls))
            ]
            if len(stores) == 1 and self._is_copy(value := program.assigned(stores[0])):
                assert value is not None
                return self.key(value)
        return f"{self.key(node.value)}.{node.attr}"

    def _is_copy(self, value: ast.expr | None) -> bool:
        is_plain = isinstance(value, ast.Name | ast.Attribute)
        return value is not None and is_plain and not self.program.loops(value)

    def _key_of_variable(self, node: ast.Name) -> str:
        program = self.program
        if cls := program.instance_of(node):
            return str(id(program.lineage(cls)[-1]))
        bindings = program.definitions(node)
        if len(bindings) == 1 and isinstance(parameter := bindings[0], ast.arg):
            function = program.module(parameter).scope(parameter).node
            if isinstance(function, Function) and not self.calls.escapes(function):
                calls = self.calls.callers(function)
                values = (binding.passed(program, parameter, call) for call in calls)
                keys = {self.key(value) if value else "" for value in values}
                if len(keys) == 1 and "" not in keys:
                    return keys.pop()
        return str(id(bindings[0])) if bindings else program.qualified(node) or node.id


def _is_negative(test: ast.expr) -> bool:
    return isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.NotEq | ast.IsNot)
