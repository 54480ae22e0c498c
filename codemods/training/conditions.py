"""The tests that must hold for a piece of code to run, and whether two pieces can both run."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from codemods.program.module import Module
from codemods.training.flow import surroundings

#: The text of a test that we do not look into, and its outcome.
Fact: TypeAlias = tuple[str, bool]
#: Alternatives, each a set of facts that hold together.
Clause: TypeAlias = frozenset[frozenset[Fact]]

# Past these, a test is taken as a whole or left out, so that the work stays linear.
_MAX_CASES = 64
_MAX_TERMS = 100


class Condition(NamedTuple):
    """Clauses that all hold. Tests with the same text are taken to have the same outcome."""

    clauses: frozenset[Clause] = frozenset()

    @classmethod
    def of(cls, test: str) -> Condition:
        return cls(frozenset({_single(test, True)}))

    def __and__(self, other: Condition) -> Condition:
        return Condition(self.clauses | other.clauses)

    @property
    def facts(self) -> set[Fact]:
        return {fact for clause in self.clauses for case in clause for fact in case}

    def is_possible(self) -> bool:
        cases: Clause = frozenset({frozenset()})
        for clause in sorted(self.clauses, key=lambda c: (len(c), sorted(map(sorted, c)))):
            if len(cases) * len(clause) <= _MAX_CASES:
                cases = _both(cases, clause)
        return bool(cases)

    def renamed(self, rename: Callable[[str], str]) -> Condition:
        return Condition(
            frozenset(
                frozenset(frozenset((rename(t), holds) for t, holds in case) for case in clause)
                for clause in self.clauses
            )
        )


def condition(module: Module, node: ast.AST) -> Condition:
    """What has to hold, within its function, for ``node`` to run."""
    return Condition(frozenset(_clause(module, *test) for test in tests(module, node)))


def tests(module: Module, node: ast.AST) -> Iterator[tuple[ast.expr, bool]]:
    """The tests on the way to ``node``, each with the outcome that leads there."""
    path = [node, *surroundings(module, node)]
    for inner in path:
        outer = module.parent(inner)
        if isinstance(outer, ast.If | ast.IfExp) and inner is not outer.test:
            body = outer.body if isinstance(outer, ast.If) else [outer.body]
            yield outer.test, inner in body
        if isinstance(inner, ast.stmt):
            block = module.block(inner)
            for earlier in block[: block.index(inner)]:
                if isinstance(earlier, ast.If) and _leaves(earlier.body) != _leaves(earlier.orelse):
                    yield earlier.test, _leaves(earlier.orelse)


def _leaves(block: list[ast.stmt]) -> bool:
    return bool(block) and isinstance(block[-1], ast.Return | ast.Raise | ast.Continue | ast.Break)


def _clause(module: Module, test: ast.expr, holds: bool) -> Clause:
    if sum(1 for _ in ast.walk(test)) > _MAX_TERMS:
        return _single(module.text(test), holds)
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _clause(module, test.operand, not holds)
    if not isinstance(test, ast.BoolOp):
        return _single(*_fact(ast.unparse(test), holds))
    first, *rest = (_clause(module, value, holds) for value in test.values)
    for clause in rest:
        first = _both(first, clause) if isinstance(test.op, ast.And) == holds else first | clause
        if len(first) > _MAX_CASES:
            return _single(ast.unparse(test), holds)
    return first


def _fact(test: str, holds: bool) -> Fact:
    """One spelling for ``x``, ``x is not None`` and ``x.is_enabled()``, and for ``==``, ``!=``."""
    if match := re.fullmatch(r"(.+) (?:is|==) (?:None|False)", test):
        return match[1], not holds
    if match := re.fullmatch(r"(.+)(?: (?:is not|!=) None|\.is_enabled\(\))", test):
        return match[1], holds
    return (test.replace(" != ", " == "), not holds) if test.count(" != ") == 1 else (test, holds)


def _single(test: str, holds: bool) -> Clause:
    return frozenset({frozenset({(test, holds)})})


def _both(left: Clause, right: Clause) -> Clause:
    return frozenset(
        a | b for a in left for b in right if not any((test, not holds) in a for test, holds in b)
    )
