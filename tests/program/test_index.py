"""The walk that is tuned for speed still sees every node, in its right scope."""

import ast

from codemods.program.scopes import Index

CODE = """
import a.b, c as d
@decorator
def f(p, /, q=default, *rest, r: annotation, **more) -> result:
    global g
    g = {**p, key: [(w := x) for x in first for y in second if not y]}
    match p:
        case [1, *tail] | {"k": None, **others} as whole: pass
    try: del q.x[1:]
    except E as error: return f"{error!r:{width}}" < 1 < 2
class K(base, metaclass=meta):
    field = lambda s=shared: body
"""
SHARED = ast.expr_context | ast.operator | ast.boolop | ast.unaryop | ast.cmpop


def in_order(node):
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, SHARED):
            yield from in_order(child)


def test_every_node_is_found_in_order_with_its_parent():
    tree = ast.parse(CODE)
    index = Index(tree)
    assert list(index.scopes) == list(in_order(tree))
    assert all(child in ast.iter_child_nodes(parent) for child, parent in index.parents.items())
    assert set(index.scopes) - set(index.parents) == {tree}


def test_names_run_and_are_bound_in_their_scopes():
    index = Index(ast.parse(CODE))
    homes = {name.id: type(index.scopes[name].node) for name in index.by_type[ast.Name]}
    outside = ("decorator", "default", "annotation", "result", "base", "meta")
    assert {homes[name] for name in outside} == {ast.Module}
    inside = [homes[name] for name in ("first", "second", "shared", "body")]
    assert inside == [ast.FunctionDef, ast.ListComp, ast.ClassDef, ast.Lambda]
    assert set(index.top.bindings) == {"a", "d", "f", "g", "K"}
    [function] = index.by_type[ast.FunctionDef]
    assert set(index.opened[function].bindings) >= {"p", "rest", "w", "tail", "whole", "error"}
