"""Read a call of ``amp.initialize``, and refuse the options that torch.amp does not have."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from codemods.edits import Code, Replace
from codemods.migration.amp.levels import CAST_WEIGHTS, read_level
from codemods.migration.native.spelling import Spelling
from codemods.migration.obstacle import Obstacle
from codemods.migration.patch import Patch
from codemods.program.calls import Calls
from codemods.program.constants import possible_values
from codemods.program.program import Program
from codemods.program.scopes import Comprehension
from codemods.program.syntax import is_constant, is_pure, items, parts, same
from codemods.training.precision.setups import Setup

_PARAMETERS = """models optimizers enabled opt_level cast_model_type patch_torch_functions
keep_batchnorm_fp32 master_weights loss_scale cast_model_outputs num_losses verbosity
min_loss_scale max_loss_scale""".split()
#: The options that say how the weights are cast. With ``--opt-level O1`` they mean nothing.
_OF_WEIGHTS = ("cast_model_type", "master_weights")
_OF_SCALE = {"loss_scale": (None, "dynamic"), "min_loss_scale": (None,), "max_loss_scale": ()}
_CONDITIONAL = ast.IfExp | ast.BoolOp | ast.Lambda | Comprehension


def named_arguments(call: ast.Call, parameters: Sequence[str]) -> dict[str, ast.expr]:
    named = dict(zip(parameters, call.args, strict=False))
    named |= {keyword.arg or "**": keyword.value for keyword in call.keywords}
    if any(isinstance(a, ast.Starred) for a in call.args) or not set(named) <= set(parameters):
        raise Obstacle(call, "the arguments are only known at run time", "write them out")
    return named


def read_setup(call: ast.Call, spelling: Spelling) -> Setup:
    """All but the level, which ``with_level`` adds."""
    named, program = named_arguments(call, _PARAMETERS), spelling.patch.program
    calls = program.cached(Calls)
    if "models" not in named:
        raise Obstacle(call, "`initialize` is given no model")
    if any(isinstance(outer, _CONDITIONAL) for outer in program.ancestors(call)):
        raise Obstacle(call, "`initialize` is part of a larger expression", "give it a statement")
    unknown = {"cast_model_outputs": (None,), "patch_torch_functions": (None, True)}
    unknown |= dict.fromkeys(() if spelling.options.opt_level else _OF_WEIGHTS, (None,))
    for option, value in named.items():
        if option in unknown and not _is_one_of(value, unknown[option], calls):
            remedy = "use --opt-level O1" if option in _OF_WEIGHTS else "remove it"
            raise Obstacle(value, f"torch.amp has no equivalent of this `{option}`", remedy)
        if option not in ("models", "optimizers") and not is_pure(value):
            raise Obstacle(value, f"`{option}` comes from a call", "put it in a variable")
    optimizers = None if is_constant(named.get("optimizers"), None) else named.get("optimizers")
    scaling = {
        option: named[option]
        for option, defaults in _OF_SCALE.items()
        if optimizers and option in named and not _is_one_of(named[option], defaults, calls)
    }
    enabled, level, count = map(named.get, ("enabled", "opt_level", "num_losses"))
    return Setup(call, named["models"], optimizers, enabled, level, scaling, count)


def only_halves(setup: Setup) -> bool:
    """Whether it only turns the weights of a model that predicts into float16, to save memory."""
    named = named_arguments(setup.call, _PARAMETERS)
    is_bare = named.keys() <= {"models", "opt_level", "verbosity"}
    return is_bare and is_constant(setup.level, "O3")


def with_level(setup: Setup, spelling: Spelling) -> Setup:
    if setup.optimizers is None and is_constant(setup.level, *CAST_WEIGHTS):
        raise Obstacle(
            setup.call, "this model predicts with float16 weights", 'write opt_level="O1"'
        )
    return replace(setup, level=read_level(setup.level, setup.call, spelling))


def _is_one_of(value: ast.expr, allowed: Sequence[object], calls: Calls) -> bool:
    ends = possible_values(calls.program, value)
    return all(isinstance(end, ast.AST) and is_constant(end, *allowed) for end in ends)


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
