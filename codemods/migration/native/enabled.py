"""Write the ``enabled=`` of a scaler or a block: true in just the runs that use mixed precision."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from codemods.migration.obstacle import NotPlain
from codemods.program import binding
from codemods.program.calls import Calls
from codemods.program.conditions import simplified
from codemods.program.constants import declared_options
from codemods.program.scopes import Function
from codemods.program.syntax import is_constant, is_pure, is_store, last_name, parts, position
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


def in_caller(term: Term, function: Function, call: ast.Call, runs: AmpRuns) -> Term:
    """The same condition in the words of one caller."""
    node = _translated(term.node, function, call, runs.calls)
    if node is None:
        raise NotPlain(
            call,
            f"the scaler belongs here, but it depends on `{ast.unparse(term.node)}`, which is "
            f"only known inside `{function.name}`",
        )
    settled = {
        id(part): ast.Constant(runs.answers[part]) for part in parts(node) if part in runs.answers
    }
    return replace(term, node=copy.deepcopy(node, settled) if settled else node)


def _translated(
    node: ast.expr, function: Function, call: ast.Call, calls: Calls
) -> ast.expr | None:
    stored = {n.attr for n in parts(function) if isinstance(n, ast.Attribute) and is_store(n)}
    words: dict[int, ast.expr] = {}
    for part in parts(node):
        if isinstance(part, ast.Attribute) and part.attr in stored:
            return None
        if isinstance(part, ast.Name):
            word = _word_for(part, function, call, calls)
            if word is None or not is_pure(word):
                return None
            words[id(part)] = word
    return copy.deepcopy(node, words)


def _word_for(name: ast.Name, function: Function, call: ast.Call, calls: Calls) -> ast.expr | None:
    program = calls.program
    match program.module(function).index.opened[function].bindings.get(name.id, []):
        case []:
            return name if means_the_same(name.id, function, call, calls) else None
        case [ast.arg() as parameter]:
            value = binding.passed(calls.program, parameter, call)
            is_default = value is not None and not program.contains(call, value)
            return None if is_default and not isinstance(value, ast.Constant) else value
        case [ast.Name() as target] if value := calls.program.assigned(target):
            is_earlier = position(target) < position(name) and not program.contains(value, name)
            return _translated(value, function, call, calls) if is_earlier else None
    return None


def means_the_same(name: str, here: ast.AST, there: ast.AST, calls: Calls) -> bool:
    program = calls.program
    bindings = [program.module(node).bindings(name, node) for node in (here, there)]
    meanings = [{program.qualified(binding) or binding for binding in side} for side in bindings]
    return meanings[0] == meanings[1]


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
