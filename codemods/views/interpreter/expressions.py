"""Evaluate an expression to everything that it may be."""

from __future__ import annotations

import ast
from functools import reduce

from codemods.program.scopes import Comprehension, children
from codemods.torch_api import inplace
from codemods.views.data import Data, now
from codemods.views.interpreter import calls, conditions, names, objects
from codemods.views.interpreter.run import Run
from codemods.views.interpreter.targets import assign
from codemods.views.operations import containers, tensors
from codemods.views.state import join
from codemods.views.values import (
    NONE,
    NUMBER,
    OTHER,
    TEXT,
    Closure,
    Frame,
    Items,
    Plain,
    Values,
    data_in,
    union,
    unknown,
)

_CONSTANTS = {int: NUMBER, float: NUMBER, str: TEXT, bytes: TEXT, type(None): NONE}


def evaluate(run: Run, frame: Frame, node: ast.expr) -> Values:
    match node:
        case ast.Name(name):
            values = run.local(frame, name)
            return (names.resolve(run, frame, node) or unknown()) if values is None else values
        case ast.Attribute(owner, name):
            found = names.resolve(run, frame, node)
            return found or objects.attribute(run, node, run.evaluate(frame, owner), name)
        case ast.Call():
            return calls.evaluate(run, frame, node)
        case ast.Constant(bool(truth)):
            return (Plain(float, truth),)
        case ast.Constant(constant):
            return (NUMBER if constant is ... else _CONSTANTS.get(type(constant), OTHER),)
        case ast.Subscript():
            return _subscript(run, frame, node)
        case ast.Compare():
            return _comparison(run, frame, node)
        case ast.BinOp(left, op, right):
            # In `a + f(a)`, the left operand shows what the call wrote.
            first = None if isinstance(left, ast.Name) else run.evaluate(frame, left)
            second = run.evaluate(frame, right)
            first = run.evaluate(frame, left) if first is None else first
            return _binary(run, inplace.OPERATORS[type(op)][0], first, second)
        case ast.UnaryOp(ast.UAdd(), operand):
            return run.evaluate(frame, operand)
        case ast.UnaryOp(ast.USub(), operand):
            return tensors.arithmetic(run, "neg", run.evaluate(frame, operand), (NUMBER,))
        case ast.UnaryOp():
            return _comparison(run, frame, node)
        case ast.BoolOp(_, operands):
            return union(*(run.evaluate(frame, operand) for operand in operands))
        case ast.IfExp():
            return _conditional(run, frame, node)
        case ast.Tuple(elements):
            return (_display(run, frame, elements),)
        case ast.List(elements) | ast.Set(elements):
            return (containers.as_type(_display(run, frame, elements), list),)
        case ast.Dict():
            return (_dict(run, frame, node),)
        case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
            items = _comprehend(run, Frame(node, frame), node, node.generators)
            return (containers.as_type(items, dict if isinstance(node, ast.DictComp) else list),)
        case ast.Lambda():
            frame.captured = True
            return (Closure(node, frame),)
        case ast.NamedExpr(target, value):
            values = run.evaluate(frame, value)
            while isinstance(frame.node, Comprehension) and frame.parent:
                frame = frame.parent
            assign(run, frame, target, values, value)
            return values
        case ast.Yield(ast.expr() as value) | ast.YieldFrom(value):
            return _yield(run, frame, node, value)
        case ast.Await(value) | ast.Starred(value):
            return run.evaluate(frame, value)
    run.use(_children(run, frame, node), tracked=False)
    return ({ast.JoinedStr: TEXT, ast.Slice: NUMBER}.get(type(node), OTHER),)


def _children(run: Run, frame: Frame, node: ast.expr) -> Values:
    return union(*[run.evaluate(frame, c) for c in children(node) if isinstance(c, ast.expr)])


def _comparison(run: Run, frame: Frame, node: ast.UnaryOp | ast.Compare) -> Values:
    values = _children(run, frame, node)
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot):
        return (NUMBER,)
    return tensors.compute(run, "eq", values) if data_in(values) else (NUMBER,)


def _binary(run: Run, operation: str, left: Values, right: Values) -> Values:
    held = [value for value in (*left, *right) if isinstance(value, Items)]
    if not held or any(map(tensors.is_array, (*left, *right))) or TEXT in left:
        return tensors.arithmetic(run, operation, left, right)
    if operation == "add" and held == [*left, *right] and len(held) == 2:
        return (containers.as_type(containers.joined(*held), held[0].type),)
    # The other operand is a count, or a sequence that we know nothing about.
    others = [value for value in (*left, *right) if isinstance(value, Data) and operation == "add"]
    members = union(*map(containers.anywhere, held), others)
    return (containers.as_type(Items(rest=members, ordered=False), held[0].type),)


def _subscript(run: Run, frame: Frame, node: ast.Subscript) -> Values:
    owners, index = run.evaluate(frame, node.value), run.evaluate(frame, node.slice)
    run.use(index, tracked=False)
    found = [containers.index(owners, node.slice)]
    for owner in owners:
        if isinstance(owner, Data):
            found.append(tensors.index(run, owner, node, index))
        elif not isinstance(owner, Items) and owner != NONE:
            found.append((owner,) if isinstance(owner, Plain) else unknown())
    return union(*found) or unknown()


def _conditional(run: Run, frame: Frame, node: ast.IfExp) -> Values:
    found, ends = [], []
    states = conditions.branch(run, frame, node.test)
    for state, arm in zip(states, (node.body, node.orelse), strict=True):
        if state is not None:
            run.state = state
            found.append(run.evaluate(frame, arm))
            ends.append(run.state)
    run.state = reduce(join, ends or [run.state])
    return union(*found)


def _display(run: Run, frame: Frame, elements: list[ast.expr]) -> Items:
    if ast.Starred not in map(type, elements):
        return Items(tuple([run.evaluate(frame, element) for element in elements]))
    items = Items()
    plain: list[Values] = []
    for element in elements:
        values = run.evaluate(frame, element)
        if isinstance(element, ast.Starred):
            spread = containers.iterate(run, values, element.value)
            items = containers.joined(containers.joined(items, Items(tuple(plain))), spread)
            plain = []
        else:
            plain.append(values)
    return containers.joined(items, Items(tuple(plain))) if plain else items


def _dict(run: Run, frame: Frame, node: ast.Dict) -> Items:
    members = tuple(run.evaluate(frame, value) for value in node.values)
    keys = tuple(key.value for key in node.keys if isinstance(key, ast.Constant))
    items = Items(type=dict, ordered=False, identity=now())
    if len(set(keys)) == len(members):
        return items._replace(head=members, keys=keys)
    return items._replace(rest=union(*members))


def _comprehend(
    run: Run, frame: Frame, node: Comprehension, generators: list[ast.comprehension]
) -> Items:
    first, *others = generators
    source = containers.iterate(run, run.evaluate(frame, first.iter), first.iter)

    def result(element: Values) -> Values:
        assign(run, frame, first.target, element, first.target)
        for test in first.ifs:
            run.use(run.evaluate(frame, test), tracked=False)
        if others:
            return containers.anywhere(_comprehend(run, frame, node, others))
        if isinstance(node, ast.DictComp):
            run.use(run.evaluate(frame, node.key), tracked=False)
            return run.evaluate(frame, node.value)
        return run.evaluate(frame, node.elt)

    items = containers.each(run, source, result)
    return containers.shuffled(items) if first.ifs or others else items


def _yield(run: Run, frame: Frame, node: ast.expr, value: ast.expr) -> Values:
    values = run.evaluate(frame, value)
    if isinstance(node, ast.YieldFrom):
        values = containers.elements(run, values, value)
    run.keep(values)
    frame.yielded = union(frame.yielded, values)
    return unknown()
