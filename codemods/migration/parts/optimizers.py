"""Whether torch's optimizers can stand for apex's ``FusedAdam`` and ``FusedSGD``."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import Append
from codemods.findings import Options
from codemods.migration.parts.arguments import (
    Replacement,
    direct_call,
    options_to_drop,
    refuse_amp,
)
from codemods.migration.parts.uses import Use, uses_in
from codemods.program.calls import Calls
from codemods.program.program import Program
from codemods.program.syntax import argument, arguments, is_constant, items, last_name, receiver
from codemods.program.values import Flow
from codemods.torch_api import libraries
from codemods.training.obstacle import Obstacle

_HALF_TYPES = ("torch.bfloat16", "torch.float16", "torch.half", "torch.cuda.HalfTensor")
_STEP_COUNT = (
    "torch counts steps for each parameter, apex for each group; the bias correction differs for "
    "a parameter that goes without a gradient in some steps"
)


def adam(use: Use, calls: Calls, options: Options) -> Replacement:
    program, call = calls.program, direct_call(use)
    neutral = {
        "adam_w_mode": (True, False),
        "amsgrad": (False,),
        "bias_correction": (True,),
        "set_grad_none": (True,),
    }
    dropped = options_to_drop(call, 2, ("params", "lr", "betas", "eps", "weight_decay"), neutral)
    betas = argument(call, "betas")
    for source in calls.sources(betas) if betas else ():
        values = items(source) if isinstance(source, ast.Tuple | ast.List) else [None]
        if not all(isinstance(getattr(value, "value", None), float) for value in values):
            raise Obstacle(call, "torch refuses `betas` that are not both floats, as these may be")
    for method in _methods(use, calls):
        if last_name(method) == "load_state_dict":
            raise Obstacle(method, "torch's Adam cannot resume from a checkpoint of apex's")
    for module in program.mentioning("bias_correction"):
        for key in module.nodes(ast.Constant):
            if is_constant(key, "bias_correction"):
                raise Obstacle(key, "torch's Adam has no such option for a parameter group")
    for module in program.mentioning("param_groups"):
        for item in module.nodes(ast.Subscript):
            if is_constant(item.slice, "step"):
                raise Obstacle(item, "torch's Adam keeps no `step` in its parameter groups")
    if is_constant(argument(call, "adam_w_mode"), False):
        return Replacement("optim.Adam", dropped, caveat=_STEP_COUNT)
    added = () if argument(call, "weight_decay") else ("weight_decay=0.0",)
    return Replacement("optim.AdamW", dropped, added, caveat=_STEP_COUNT)


def sgd(use: Use, calls: Calls, options: Options) -> Replacement:
    """By default apex zeroes gradients, so momentum and decay go on for an unused parameter."""
    program, call = calls.program, direct_call(use)
    shared = ("params", "lr", "momentum", "dampening", "weight_decay", "nesterov")
    either = (True, False)
    neutral = {
        "materialize_master_grads": either,
        "set_grad_none": either,
        "wd_after_momentum": (False,),
    }
    dropped = options_to_drop(call, 6, shared, neutral)
    clears = [m for m in _methods(use, calls) if last_name(m) == "zero_grad" and not arguments(m)]
    if is_constant(argument(call, "set_grad_none"), True):
        return Replacement("optim.SGD", dropped)
    for clear in clears:
        made = calls.origins.of(receiver(clear) or clear)
        is_alone = all(origin is call or isinstance(origin, ast.Constant) for origin in made)
        if not is_alone or program.module(clear).path not in program.project.targets:
            reason = (
                "apex's SGD leaves zeros here and torch's None, and it may be another optimizer"
            )
            raise Obstacle(clear, reason)
    zeros = tuple(Append(clear, "set_to_none=False") for clear in clears)
    return Replacement("optim.SGD", dropped, elsewhere=zeros)


def _methods(use: Use, calls: Calls) -> list[ast.Call]:
    """The calls of an optimizer's methods, once it is shown that we see all that matters."""
    program, flow = calls.program, Flow(calls)
    refuse_amp(program)
    for other in uses_in(program, use.name):
        if other.call is None:
            raise Obstacle(other.node, "code here can tell apex's optimizer from torch's")
    for node in _half_weights(calls):
        raise Obstacle(node, "for half weights apex computes in float32, and torch does not")
    flow.add(direct_call(use))
    for node in flow.exits:
        if not _only_schedules(program, program.call_around(node)):
            raise Obstacle(node, "the optimizer leaves the code that can be traced here")
    methods = (program.parent(holder) for holder in flow.holders)
    return [c for m in methods if isinstance(m, ast.Attribute) and (c := program.call_of(m))]


def _only_schedules(program: Program, call: ast.Call | None) -> bool:
    """Whether a call that is given the optimizer neither loads its state nor clears gradients."""
    if call is None:
        return False
    if owner := receiver(call):
        made = program.cached(Calls).origins.of(owner)
        if made and all(isinstance(o, ast.Call) and _is_scaler(program, o) for o in made):
            return True
    name = program.qualified(call.func)
    return libraries.only_keeps(name) and "checkpoint" not in name.lower()


def _is_scaler(program: Program, call: ast.Call) -> bool:
    name = program.qualified(call.func)
    return name.startswith("torch.") and name.endswith(".GradScaler")


def _half_weights(calls: Calls) -> Iterator[ast.AST]:
    program = calls.program
    for name in ("half", "bfloat16"):
        yield from filter(None, map(program.call_of, program.attributes(name)))
    for name in ("half", "bfloat16", "float16", "HalfTensor"):
        for node in program.named(name):
            call = program.call_around(node)
            is_autocast = call is not None and program.qualified(call.func).endswith(".autocast")
            is_test = isinstance(program.parent(node), ast.Compare)
            if program.qualified(node) in _HALF_TYPES and not (is_autocast or is_test):
                yield node
    for name in ("network_to_half", "convert_network", "convert_module", "FP16Model", "tofp16"):
        yield from (use.node for use in uses_in(program, name))
    for module in program.mentioning("torch_dtype"):
        yield from (item for item in module.nodes(ast.keyword) if item.arg == "torch_dtype")
