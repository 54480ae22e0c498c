"""Read a call of ``amp.initialize``, and refuse the options that torch.amp does not have."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence

from codemods.edits import Code, Replace
from codemods.migration.patch import Patch
from codemods.program.calls import Calls
from codemods.program.constants import number, possible_values
from codemods.program.program import Program
from codemods.program.syntax import is_constant, is_literal, is_pure, items, parts, same
from codemods.training.loop import LEVELS, Setup
from codemods.training.obstacle import Obstacle

_PARAMETERS = """models optimizers enabled opt_level cast_model_type patch_torch_functions
keep_batchnorm_fp32 master_weights loss_scale cast_model_outputs num_losses verbosity
min_loss_scale max_loss_scale""".split()
#: The values with which an option asks for nothing that autocast and GradScaler do not do.
_HARMLESS: dict[str, tuple[object, ...]] = {
    "cast_model_type": (None,),
    "patch_torch_functions": (None,),
    "master_weights": (None,),
    "cast_model_outputs": (None,),
}
#: The levels that set an option to True by themselves.
_TRUE_AT = {"patch_torch_functions": "O1", "master_weights": "O2"}


def named_arguments(call: ast.Call, parameters: Sequence[str]) -> dict[str, ast.expr]:
    named = dict(zip(parameters, call.args, strict=False))
    named |= {keyword.arg or "**": keyword.value for keyword in call.keywords}
    if any(isinstance(a, ast.Starred) for a in call.args) or not set(named) <= set(parameters):
        raise Obstacle(call, "the arguments are only known at run time", "write them out")
    return named


def read_setup(call: ast.Call, calls: Calls) -> Setup:
    named = named_arguments(call, _PARAMETERS)
    level = named.get("opt_level")
    levels = _levels(level, calls)
    optimizers = None if is_constant(named.get("optimizers"), None) else named.get("optimizers")
    if "O3" in levels and levels != LEVELS and optimizers:
        raise Obstacle(call, "O3 trains weights in float16, which autocast does not do")
    if "models" not in named:
        raise Obstacle(call, "`initialize` is given no model")
    for option, harmless in _HARMLESS.items():
        harmless += (True,) * (levels == {_TRUE_AT.get(option)})
        if (value := named.get(option)) and not _is_one_of(value, harmless, calls):
            raise Obstacle(value, f"torch.amp has no equivalent of this `{option}`")
    for option, value in named.items():
        if option not in ("models", "optimizers") and not is_pure(value):
            raise Obstacle(value, f"`{option}` comes from a call", "put it in a variable")
    scale = named.get("loss_scale")
    if scale and (optimizers is None or _is_one_of(scale, (None, "dynamic"), calls)):
        scale = None
    bounds = _bound(named.get("min_loss_scale"), calls), _bound(named.get("max_loss_scale"), calls)
    models, enabled = named["models"], named.get("enabled")
    halves = levels == {"O3"} and not named.keys() & {"enabled", "keep_batchnorm_fp32"}
    return Setup(call, models, optimizers, enabled, level, levels, scale, None, bounds, halves)


def _bound(value: ast.expr | None, calls: Calls) -> float | None:
    if value is None or _is_one_of(value, [None], calls):
        return None
    is_fixed = is_literal(value) or len(set(possible_values(calls.program, value))) == 1
    if not is_fixed or (size := number(calls.program, value)) is None:
        raise Obstacle(value, "this bound on the loss scale is only known at run time")
    return size


def _is_one_of(value: ast.expr, allowed: Sequence[object], calls: Calls) -> bool:
    ends = possible_values(calls.program, value)
    return all(isinstance(end, ast.AST) and is_constant(end, *allowed) for end in ends)


def _levels(level: ast.expr | None, calls: Calls) -> frozenset[str]:
    ends = possible_values(calls.program, level) if level else [ast.Constant("O1")]
    known = [end.value for end in ends if isinstance(end, ast.Constant) and end.value in LEVELS]
    return frozenset(map(str, known)) if len(known) == len(ends) else LEVELS


def remove_setup(setup: Setup, wrappers: Mapping[ast.expr, Code], patch: Patch) -> bool:
    """Put in what ``initialize`` returns, its arguments. Returns whether its statement goes.

    ``wrappers`` hold the call that each model is now passed through, if any.
    """
    program = patch.program
    statement = program.statement(setup.call)
    given = [setup.models, setup.optimizers] if setup.optimizers else [setup.models]
    result = ast.Tuple(given, ast.Load()) if setup.optimizers else setup.models
    patch.add(*(Replace(model, code) for model, code in wrappers.items()))
    match statement:
        case ast.Expr(value=setup.call):
            listed = (item for value in given for item in items(value))
            nodes = [item for item in listed if item in wrappers or not is_pure(item)]
            lines = [f"{{{index}}}" for index in range(len(nodes))]
        case ast.Assign(targets=[target], value=setup.call) if _fits(target, setup):
            pairs = [
                (name, value)
                for name, value in _pairs(target, result)
                if any(item in wrappers for item in items(value)) or _matters(name, value, program)
            ]
            nodes = [node for pair in pairs for node in pair]
            lines = _assignments(pairs)
        case _:
            template = "{0}, {1}" if setup.optimizers else "{0}"
            patch.add(Replace(setup.call, Code(template, tuple(given))))
            return False
    if nodes:
        patch.add(Replace(statement, Code("\n".join(lines), tuple(nodes))))
    else:
        patch.remove(statement)
    return not nodes


def _fits(target: ast.expr, setup: Setup) -> bool:
    """Whether a target takes the models and the optimizers apart, if there are both."""
    is_pair = len(items(target)) == 2 and not any(isinstance(t, ast.Starred) for t in items(target))
    return is_pair or setup.optimizers is None


def _pairs(target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    targets, values = items(target), items(value)
    is_starred = any(isinstance(node, ast.Starred) for node in (*targets, *values))
    if targets == [target] or values == [value] or len(targets) != len(values) or is_starred:
        yield target, value
    else:
        for pair in zip(targets, values, strict=True):
            yield from _pairs(*pair)


def _matters(target: ast.expr, value: ast.expr, program: Program) -> bool:
    is_local = isinstance(target, ast.Name) and program.module(target).function(target)
    is_unused = is_local and not program.references(target) and is_pure(value)
    return not (same(target, value) or is_unused)


def _assignments(pairs: Sequence[tuple[ast.expr, ast.expr]]) -> list[str]:
    """Templates over each target and then its value: a line each, unless that would clobber."""
    targets, values = ([f"{{{i}}}" for i in range(side, 2 * len(pairs), 2)] for side in (0, 1))
    assigned = {ast.unparse(target) for target, _ in pairs}
    if any(ast.unparse(node) in assigned for _, value in pairs[1:] for node in parts(value)):
        return [f"{', '.join(targets)} = {', '.join(values)}"]
    return [f"{target} = {value}" for target, value in zip(targets, values, strict=True)]
