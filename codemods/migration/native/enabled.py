"""Write the ``enabled=`` of a scaler or a block: true in just the runs that use mixed precision."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from codemods.program import binding, syntax
from codemods.program.calls import Calls
from codemods.program.conditions import simplified
from codemods.program.constants import declared_options
from codemods.program.program import Program
from codemods.program.syntax import (
    is_constant,
    is_literal,
    is_load,
    is_pure,
    last_name,
    parts,
    position,
    root,
)
from codemods.training.precision.amp_runs import AmpRuns
from codemods.training.precision.setups import Setup

_OPTIONS = ("init_scale", "loss_scale")


@dataclass(frozen=True)
class Term:
    """One condition of several that must all hold, or one option that goes with them."""

    node: ast.expr
    kind: Literal["true", "false", "not O0", "init_scale", "loss_scale"] = "true"
    #: GradScaler hands its flag back as it got it, and autocast takes nothing but a bool.
    is_bool: bool = True

    @property
    def is_option(self) -> bool:
        return self.kind in _OPTIONS


OFF = (Term(ast.Constant(False)),)


def terms_of_setup(setup: Setup, calls: Calls) -> Iterator[Term]:
    if setup.enabled is not None:
        yield from terms_of_test(setup.enabled, True, calls, {})
    if setup.level is not None:
        yield Term(setup.level, "not O0")


def terms_of_test(
    test: ast.expr, holds: bool, calls: Calls, answers: Mapping[ast.expr, bool]
) -> Iterator[Term]:
    if holds and isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        for value in test.values:
            yield from terms_of_test(value, True, calls, answers)
    elif not is_constant(new := simplified(test, answers), holds):
        yield Term(new, "true" if holds else "false", not holds or _is_bool(test, calls))


def _is_bool(node: ast.AST, calls: Calls) -> bool:
    if isinstance(node, ast.BoolOp):
        return all(_is_bool(value, calls) for value in node.values)
    if isinstance(node, ast.Call):
        return last_name(node) in ("bool", "hasattr", "is_available", "isinstance")
    if isinstance(node, ast.Name | ast.Attribute):
        ends = calls.sources(node)
        if ends == [node]:
            return isinstance(node, ast.Attribute) and _is_flag(node.attr, calls)
        return all(not isinstance(end, ast.BoolOp) and _is_bool(end, calls) for end in ends)
    is_not = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
    return is_not or isinstance(node, ast.Compare) or is_constant(node, True, False)


def _is_flag(name: str, calls: Calls) -> bool:
    """Whether only argparse sets this attribute, and only ever to a bool."""
    program = calls.program
    options = [{k.arg: k.value for k in call.keywords} for call in declared_options(program, name)]
    stores = (a for a in program.attributes(name) if isinstance(a.ctx, ast.Store))
    return (
        bool(options)
        and all(is_constant(o.get("action"), "store_true", "store_false") for o in options)
        and all(is_constant(o.get("default", ast.Constant(False)), True, False) for o in options)
        and all(is_constant(calls.program.assigned(store), True, False) for store in stores)
    )


def restated(term: Term, at: ast.stmt, runs: AmpRuns) -> Term | None:
    """The same condition in the words of another place, if that has them."""
    words: dict[int, ast.expr] = {}
    for name in (node for node in parts(term.node) if isinstance(node, ast.Name)):
        if not (pair := next(_synonyms(name, at, runs), None)):
            return None
        settled = {
            id(n): ast.Constant(runs.answers[n]) for n in parts(pair[1]) if n in runs.answers
        }
        words[id(pair[0])] = copy.deepcopy(pair[1], settled)
    return replace(term, node=copy.deepcopy(term.node, words))


def _synonyms(name: ast.Name, at: ast.stmt, runs: AmpRuns) -> Iterator[tuple[ast.expr, ast.expr]]:
    """A start of ``name.a.b``, with an expression that means the same at a statement."""
    program, key = runs.program, runs.conditions.key
    bindings = [program.module(node).bindings(name.id, node) for node in (name, at)]
    here, there = ({program.qualified(node) or node for node in side} for side in bindings)
    if here == there:
        yield name, name
    for parameter in (node for node in bindings[0] if isinstance(node, ast.arg) and len(here) == 1):
        passing = (c for c in syntax.calls(at) if program.routine(name) in runs.calls.targets(c))
        values = (binding.passed(program, parameter, call) for call in passing)
        yield from (
            (name, v)
            for v in values
            if v and is_pure(v) and (program.contains(at, v) or is_literal(v))
        )
    own = [node for node in runs.calls.body(program.routine(at)) if _is_bound(node, at, program)]
    node: ast.AST | None = name
    while isinstance(node, ast.Name | ast.Attribute):
        alike = (n for n in own if isinstance(n, ast.Name) or last_name(n) == last_name(node))
        yield from ((node, other) for other in alike if key(other) == key(node))
        node = program.parent(node)


def _is_bound(node: ast.expr, at: ast.stmt, program: Program) -> bool:
    """Whether it is a variable, or an attribute of one, that has its one value by then."""
    is_read = isinstance(node, ast.Name | ast.Attribute) and is_load(node)
    if not is_read or len(bindings := program.definitions(root(node))) != 1:
        return False
    routine, [store] = program.routine(at), bindings
    if isinstance(store, ast.arg):
        return store in getattr(getattr(routine, "args", None), "args", ())
    is_earlier = program.statement(store) in routine.body and position(store) < position(at)
    return is_earlier or program.routine(store) is not routine


def render(terms: Sequence[Term], quote: str) -> str | None:
    """The code of the conditions together, or None if they always hold."""
    conditions = (_expression(term) for term in terms if not term.is_option)
    values = {ast.dump(value): value for value in conditions}
    nodes = [value for value in values.values() if not is_constant(value, True)]
    if any(is_constant(node, False) for node in nodes):
        return "False"
    if not nodes:
        return None
    is_loose = [len(nodes) > 1 and isinstance(node, ast.BoolOp | ast.IfExp) for node in nodes]
    texts = (unparse(node, quote) for node in nodes)
    return " and ".join(f"({t})" if loose else t for t, loose in zip(texts, is_loose, strict=True))


def unparse(node: ast.expr, quote: str) -> str:
    text = ast.unparse(node)
    return text if '"' in text or "\\" in text else text.replace("'", quote)


def _expression(term: Term) -> ast.expr:
    node = term.node
    if term.kind == "not O0":
        return _is_not_o0(node)
    if isinstance(node, ast.Constant):
        return ast.Constant(bool(node.value) != (term.kind == "false"))
    if term.kind == "false":
        return ast.UnaryOp(ast.Not(), node)
    return node if term.is_bool else ast.Call(ast.Name("bool", ast.Load()), [node], [])


def _is_not_o0(level: ast.expr) -> ast.expr:
    match level:
        case ast.Constant(value):
            return ast.Constant(value != "O0")
        case ast.IfExp(test, ast.Constant(body), ast.Constant(orelse)):
            if (body == "O0") == (orelse == "O0"):
                return ast.Constant(body != "O0")
            is_bool = isinstance(test, ast.Compare)
            return _expression(Term(test, "false" if body == "O0" else "true", is_bool))
    return ast.Compare(level, [ast.NotEq()], [ast.Constant("O0")])
