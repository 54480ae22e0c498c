"""Which parameters an optimizer holds."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from codemods.program.calls import Calls
from codemods.program.origins import DISPLAYS, Added, Instance, Item, Origin
from codemods.program.program import closure
from codemods.program.syntax import (
    argument,
    arguments,
    is_constant,
    is_load,
    last_name,
    position,
    receiver,
    root,
    same,
)
from codemods.torch_api import libraries
from codemods.training.precision.models import Models

#: Methods that change which parameters a module, or a list, holds.
_EDITS = frozenset(
    "add_module append extend insert pop register_parameter remove resize_token_embeddings".split()
)


def parameters_of(optimizer: ast.expr, models: Models) -> list[Origin]:
    """Where the parameters of an optimizer come from. A model stands for its own."""
    calls, origins = models.calls, models.origins
    found: list[Origin] = []
    for made in _constructors(optimizer, calls):
        if not isinstance(made, ast.Call):
            return [made]
        given = [value for value in arguments(made) if value in models]
        values = given or [argument(made, "params", 0) or made]
        found += [origin for value in values for origin in origins.of(value)] or [made]
    for call in filter(
        None, map(calls.program.call_of, calls.program.attributes("add_param_group"))
    ):
        found += (origin for value in arguments(call) for origin in origins.of(value))
    return _leaves(found, calls)


def holds_only(optimizer: ast.expr, model: ast.expr, models: Models) -> bool:
    """Whether all the parameters of an optimizer belong to one model."""
    made = set(models.origins.of(model))

    def belongs(origin: Origin) -> bool:
        if not (isinstance(origin, ast.Call) and last_name(origin) in libraries.PARAMETER_METHODS):
            return is_one_model and origin in made
        owner = receiver(origin)
        if owner and models.program.instance_of(root(owner)) and same(owner, model):
            return True
        while isinstance(owner, ast.Attribute | ast.Subscript) and owner not in models:
            owner = owner.value
        return (
            is_one_model
            and owner is not None
            and owner in models
            and made.issuperset(models.origins.of(owner))
        )

    found = parameters_of(optimizer, models)
    # One factory may make several models, which then have the same origins.
    alike = (node for node in models.given if not made.isdisjoint(models.origins.of(node)))
    is_one_model = len({ast.unparse(node) for node in alike}) == 1
    return bool(found) and all(map(belongs, found))


def holds_exactly(optimizer: ast.expr, call: ast.expr, models: Models) -> bool:
    """Whether ``call`` is ``model.parameters()``, and the optimizer holds just those.

    If it held fewer, the rest would count towards a norm with gradients that are still scaled.
    """
    model = receiver(call) if isinstance(call, ast.Call) else None
    if model is None or last_name(call) != "parameters" or not holds_only(optimizer, model, models):
        return False
    return not _groups_are_edited(models.calls) and all(
        isinstance(made, ast.Call)
        and _lists_everything(argument(made, "params", 0), models)
        and not _may_change_after(made, models)
        for made in _constructors(optimizer, models.calls)
    )


def _groups_are_edited(calls: Calls) -> bool:
    """Whether code changes the ``"params"`` of one of an optimizer's groups."""
    program = calls.program
    entries = (
        n for module in program.mentioning("param_groups") for n in module.nodes(ast.Subscript)
    )
    return any(
        isinstance(group, Item) and last_name(group.node) == "param_groups"
        for entry in entries
        if is_constant(entry.slice, "params")
        and (not is_load(entry) or last_name(program.parent(entry)) in _EDITS)
        for group in calls.origins.of(entry.value)
    )


def _may_change_after(constructor: ast.Call, models: Models) -> bool:
    """Whether a model may gain or replace a layer once its optimizer is made."""
    program = models.program
    makers = (o.node if isinstance(o, Instance) else o for o in models.made)
    builders = {program.routine(node) for node in makers if isinstance(node, ast.Call)}

    def may_follow(node: ast.expr) -> bool:
        if (routine := program.routine(node)) is program.routine(constructor):
            return position(node) > position(constructor)
        return routine not in builders

    for node in models.flow.holders:
        while isinstance(parent := program.parent(node), ast.Attribute | ast.Subscript):
            node = parent
        is_edit = last_name(node) in _EDITS or isinstance(program.assigned(node), ast.Call)
        if is_edit and node not in models and may_follow(node):
            return True
    return False


def holds_all_of(tensors: ast.expr, optimizer: ast.expr, models: Models) -> bool:
    """Whether every tensor in a value that can get a gradient belongs to the optimizer."""
    calls, origins = models.calls, models.origins
    made = _constructors(optimizer, calls)
    lists = [argument(c, "params", 0) if isinstance(c, ast.Call) else None for c in made]
    found: set[Origin] = {o.node if isinstance(o, Item) else o for o in origins.of(tensors)}
    if isinstance(tensors, ast.Attribute) and len(found) > 1:
        found.discard(tensors)  # It only stands for the owner's unknown class.
    if all(params and found <= {*origins.of(params), *origins.items(params)} for params in lists):
        return bool(found)
    owners = [receiver(o) if isinstance(o, ast.Call) else None for o in _leaves(found, calls)]
    return all(_lists_everything(_unfiltered(params, calls), models) for params in lists) and all(
        _is_within(owner, lists, models) for owner in owners
    )


def _is_within(module: ast.expr | None, lists: list[ast.expr | None], models: Models) -> bool:
    """Whether a module is the one whose parameters each of the lists holds."""
    made = set(models.origins.of(module)) if module else set()
    whole = (
        o for params in lists if params for o in _leaves(models.origins.of(params), models.calls)
    )
    owners = [receiver(o) if isinstance(o, ast.Call) else None for o in whole]
    return bool(made) and all(owner and made <= set(models.origins.of(owner)) for owner in owners)


def _leaves(start: Iterable[Origin], calls: Calls) -> list[Origin]:
    reached = closure(start, lambda origin: _members(origin, calls) or ())
    return [origin for origin in reached if _members(origin, calls) is None]


def _unfiltered(params: ast.expr | None, calls: Calls) -> ast.expr | None:
    """The parameters that a list keeps those of which require a gradient."""
    match calls.sources(params) if params else None:
        case [ast.Call(ast.Name("list"), [inner])]:
            return _unfiltered(inner, calls)
        case [
            ast.Call(ast.Name("filter"), [ast.Lambda(body=test), inner])
            | ast.ListComp(generators=[ast.comprehension(iter=inner, ifs=[test])])
        ] if last_name(test) == "requires_grad":
            return inner
    return params


def _constructors(optimizer: ast.expr, calls: Calls) -> list[Origin]:
    made = (o for o in calls.origins.of(optimizer) if not isinstance(o, ast.Constant | Added))
    return [origin.node if isinstance(origin, Instance) else origin for origin in made]


def _members(origin: Origin, calls: Calls) -> list[Origin] | None:
    """The parameters in a list, a group or a sum of lists. None if it is none of those."""
    origins = calls.origins
    match origin:
        case ast.Dict(keys):  # A copy of some options gets its parameters by an assignment.
            return origins.items(origin, "params") if any(keys) else []
        case ast.Call(keywords=keywords) if calls.library(origin) == "builtins.dict":
            return [o for k in keywords if k.arg == "params" for o in origins.of(k.value)]
        case ast.Call(args=values) if calls.library(origin) == "itertools.chain":
            return [o for value in values for o in origins.of(value)]
        case ast.BinOp(left, ast.Add(), right):
            return [*origins.of(left), *origins.of(right)]
        case ast.AugAssign(value=value) | Added(ast.Call(args=[*_, value])):
            return origins.of(value)
        case Added(ast.Subscript(slice=key) as target):
            is_option = isinstance(key, ast.Constant) and key.value != "params"
            return [] if is_option else origins.of(target)
        case Item(node):
            return [node]
    return origins.items(origin) if isinstance(origin, DISPLAYS | ast.GeneratorExp) else None


def _lists_everything(params: ast.expr | None, models: Models) -> bool:
    """``model.parameters()``, or two groups that split ``named_parameters()`` by one test."""
    program = models.program
    if params is None or len(sources := models.calls.sources(params)) != 1:
        return False
    uses = (use for node in program.definitions(params) for use in program.references(node))
    if any(not program.call_around(use) for use in uses):
        return False  # The list may have been edited.
    [source] = sources
    if isinstance(source, ast.Call):
        return last_name(source) == "parameters" and receiver(source) in models
    groups = source.elts if isinstance(source, ast.List) else []
    tests = [test for group in groups if (test := _selection(group, models))]
    return len(groups) == len(tests) == 2 and any(
        isinstance(a, ast.UnaryOp) and isinstance(a.op, ast.Not) and same(a.operand, b)
        for a, b in (tests, tests[::-1])
    )


def _selection(group: ast.expr, models: Models) -> ast.expr | None:
    """The test of ``{"params": [p for name, p in model.named_parameters() if test]}``."""
    pairs = zip(group.keys, group.values, strict=True) if isinstance(group, ast.Dict) else ()
    match next((value for key, value in pairs if is_constant(key, "params")), None):
        case ast.ListComp(generators=[ast.comprehension(iter=listed, ifs=[test])]):
            is_all = all(
                isinstance(source, ast.Call)
                and last_name(source) == "named_parameters"
                and receiver(source) in models
                for source in models.origins.of(listed)
            )
            return test if is_all else None
    return None
