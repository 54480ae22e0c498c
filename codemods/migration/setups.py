"""Read a call of ``amp.initialize``, and refuse the options that torch.amp does not have."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass

from codemods.analysis.calls import Calls
from codemods.analysis.syntax import is_constant, is_pure
from codemods.edits import Code, Replace
from codemods.migration.obstacle import Obstacle
from codemods.migration.patch import Patch

_PARAMETERS = """models optimizers enabled opt_level cast_model_type patch_torch_functions
keep_batchnorm_fp32 master_weights loss_scale cast_model_outputs num_losses verbosity
min_loss_scale max_loss_scale""".split()
#: The values with which an option asks for nothing that autocast and GradScaler do not do.
_HARMLESS: dict[str, tuple[object, ...]] = {
    "cast_model_type": (None,),
    "patch_torch_functions": (None, True),
    "master_weights": (None, True),
    "loss_scale": (None, "dynamic"),
    "cast_model_outputs": (None,),
    "min_loss_scale": (None,),
    "max_loss_scale": (),
}
LEVELS = frozenset({"O0", "O1", "O2", "O3"})


@dataclass(frozen=True)
class Setup:
    call: ast.Call
    models: ast.expr
    optimizers: ast.expr
    enabled: ast.expr | None
    level: ast.expr | None
    #: The levels that ``level`` may turn out to be.
    levels: frozenset[str]


def named_arguments(call: ast.Call, parameters: Sequence[str]) -> dict[str, ast.expr]:
    named = dict(zip(parameters, call.args, strict=False))
    named |= {keyword.arg or "**": keyword.value for keyword in call.keywords}
    if any(isinstance(a, ast.Starred) for a in call.args) or not set(named) <= set(parameters):
        raise Obstacle(call, "the arguments are only known at run time", "write them out")
    return named


def items(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.List | ast.Tuple) else [node]


def read_setup(call: ast.Call, calls: Calls) -> Setup:
    named = named_arguments(call, _PARAMETERS)
    level = named.get("opt_level")
    levels = _levels(level, calls)
    if "O3" in levels and levels != LEVELS:
        raise Obstacle(call, "O3 keeps the weights in fp16, which autocast does not", "use O1")
    if "models" not in named or is_constant(named.get("optimizers", ast.Constant(None)), None):
        raise Obstacle(
            call,
            "with no optimizer there is no training step to tell where autocast belongs",
            "delete the call and run the model under torch.autocast",
        )
    for option, harmless in _HARMLESS.items():
        value = named.get(option)
        if value and not all(is_constant(end, *harmless) for end in calls.sources(value)):
            raise Obstacle(value, f"torch.amp has no equivalent of this `{option}`", "leave it out")
    for option in ("enabled", "opt_level", "keep_batchnorm_fp32", "num_losses", "verbosity"):
        if option in named and not is_pure(named[option]):
            raise Obstacle(named[option], f"`{option}` comes from a call", "put it in a variable")
    return Setup(call, named["models"], named["optimizers"], named.get("enabled"), level, levels)


def _levels(level: ast.expr | None, calls: Calls) -> frozenset[str]:
    ends = calls.sources(level) if level else [ast.Constant("O1")]
    known = [end.value for end in ends if isinstance(end, ast.Constant) and end.value in LEVELS]
    return frozenset(map(str, known)) if len(known) == len(ends) else LEVELS


def note_level(setup: Setup, patch: Patch) -> None:
    if setup.levels == LEVELS:
        patch.note(
            setup.call,
            "the opt level is only known at run time: O0 stays off, and O2 and O3 now mean "
            "autocast with fp32 weights, like O1",
        )
    elif "O2" in setup.levels:
        patch.note(
            setup.call,
            "O2 became autocast: the weights stay in fp32, and the model returns fp16 outputs",
        )


def leftover(setup: Setup, patch: Patch) -> Code | None:
    """What the statement around the call still has to do. ``initialize`` returns its arguments."""
    statement = patch.program.statement(setup.call)
    values = [setup.models, setup.optimizers]
    if isinstance(statement, ast.Expr) and statement.value is setup.call:
        effects = [item for value in values for item in items(value) if not is_pure(item)]
        return Code("\n".join(f"{{{i}}}" for i in range(len(effects))), tuple(effects))
    if not (isinstance(statement, ast.Assign) and statement.value is setup.call):
        patch.add(Replace(setup.call, Code("{0}, {1}", tuple(values))))
        return None
    target, *more = statement.targets
    if more or len(items(target)) != len(values):
        patch.add(Replace(setup.call, Code("{0}, {1}", tuple(values))))
        return None
    pairs: list[tuple[ast.expr, ast.expr]] = []
    for left, right in zip(items(target), values, strict=True):
        fits = (
            len(items(left)) == len(items(right))
            and items(left) != [left]
            and items(right) != [right]
        )
        pairs += zip(items(left), items(right), strict=True) if fits else [(left, right)]
    pairs = [(left, right) for left, right in pairs if ast.unparse(left) != ast.unparse(right)]
    parts = tuple(node for pair in pairs for node in pair)
    lefts, rights = ([f"{{{i}}}" for i in range(side, len(parts), 2)] for side in (0, 1))
    assigned = {ast.unparse(left) for left, _ in pairs}
    if any(ast.unparse(node) in assigned for _, right in pairs[1:] for node in ast.walk(right)):
        return Code(f"{', '.join(lefts)} = {', '.join(rights)}", parts)
    return Code("\n".join(map(" = ".join, zip(lefts, rights, strict=True))), parts)
