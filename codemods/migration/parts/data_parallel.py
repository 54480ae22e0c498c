"""Whether torch's ``DistributedDataParallel`` can stand for apex's.

apex averages whatever gradients a backward pass makes. torch decides at the end of each forward
pass which gradients to wait for, so it needs one forward pass, through the wrapper, for each
backward pass. With that, ``delay_allreduce`` only decides when the ranks communicate.
"""

from __future__ import annotations

import ast
from collections.abc import Collection

from codemods.findings import Options
from codemods.migration.parts.arguments import (
    Replacement,
    direct_call,
    options_to_drop,
    refuse_amp,
)
from codemods.migration.parts.uses import Use, uses_in
from codemods.program.calls import Calls
from codemods.program.program import Program, Routine
from codemods.program.syntax import (
    Loop,
    argument,
    calls_under,
    flatten,
    is_constant,
    is_pure,
    last_name,
    position,
    receiver,
)
from codemods.program.values import Flow
from codemods.torch_api import libraries, objects
from codemods.training.effects import NO_GRAD
from codemods.training.obstacle import Obstacle
from codemods.training.program_walk import ProgramWalk, States

_NAME = "nn.parallel.DistributedDataParallel"
#: These change the timing or the rounding of the average, and not its value.
_TUNING = ("allreduce_always_fp32", "delay_allreduce", "gradient_predivide_factor", "message_size")
_APEX_ONLY = """allreduce_buffers allreduce_fallback allreduce_params disable_allreduce
    enable_allreduce needs_refresh _disable_allreduce""".split()


def replacement(use: Use, calls: Calls, options: Options) -> Replacement:
    program = calls.program
    if _is_beside_torch_class(program, use):
        return Replacement(_NAME)
    call = direct_call(use)
    tuning = tuple(k.arg for k in call.keywords if k.arg and k.arg in _TUNING)
    dropped = options_to_drop(call, 1, ("module", *tuning), {"gradient_average": (True,)})
    for item in call.keywords:
        if item.arg in tuning and not _only_computes(item.value, calls):
            raise Obstacle(item.value, f"`{item.arg}` would go, and its value may have an effect")
    refuse_amp(program)
    for other in uses_in(program, use.name):
        if not (other.call or _is_beside_torch_class(program, other)):
            raise Obstacle(other.node, "code here can tell apex's wrapper from torch's")
    _check_features(program)
    _check_passes(call, calls)
    added = ("broadcast_buffers=False", "find_unused_parameters=True")
    return Replacement(_NAME, (*dropped, *tuning), added)


def _is_beside_torch_class(program: Program, use: Use) -> bool:
    """In a tuple for ``isinstance``."""
    parent = program.parent(use.node)
    return isinstance(parent, ast.Tuple) and any(
        name.startswith("torch.") and name.endswith(".DistributedDataParallel")
        for name in map(program.qualified, parent.elts)
    )


def _only_computes(value: ast.expr, calls: Calls) -> bool:
    def has_effect(node: ast.expr) -> bool:
        if not isinstance(node, ast.Call) or is_pure(node) or calls.targets(node):
            return False
        return not calls.library(node).startswith(
            ("torch.distributed.get_", "torch.distributed.is_")
        )

    return not any(calls.find(n, has_effect) for n in ast.walk(value) if isinstance(n, ast.Call))


def _check_features(program: Program) -> None:
    for node in (node for name in _APEX_ONLY for node in program.attributes(name)):
        raise Obstacle(node, f"torch's wrapper has no `{node.attr}`")
    for module in program.mentioning("checkpoint"):
        for call in module.nodes(ast.Call):
            is_torch = program.qualified(call.func).startswith("torch.utils.checkpoint.")
            is_on = is_torch or last_name(call) == "gradient_checkpointing_enable"
            if is_on and not is_constant(argument(call, "use_reentrant"), False):
                raise Obstacle(call, "torch's wrapper fails on reentrant checkpointing")


def _check_passes(wrapping: ast.Call, calls: Calls) -> None:
    program = calls.program
    wrapper = _follow([wrapping], calls)
    reads = (program.parent(holder) for holder in wrapper)
    inner = _follow(
        [n for n in reads if isinstance(n, ast.Attribute) and n.attr == "module"], calls
    )
    given = calls.sources(argument(wrapping, "module", 0) or wrapping)
    inner |= _follow(given, calls) - wrapper

    forwards = {call for holder in wrapper if (call := _forward(program, holder))}
    bypasses = {call for holder in inner if (call := _bypass(holder, calls))}
    backwards = list(filter(None, map(program.call_of, program.named("backward"))))
    for call in backwards:
        retains = argument(call, "retain_graph")
        if retains and not is_constant(retains, False, None):
            raise Obstacle(call, "torch's wrapper averages only one backward pass of a graph")
    walk = _Passes(calls, wrapper, forwards, bypasses, backwards)
    walk.run(wrapping)
    if not walk.reached:
        raise Obstacle(wrapping, "no training pass through this wrapper was found")
    if len(walk.reached) > 1 and not backwards:
        raise Obstacle(wrapping, "it runs in several places, and no backward pass was found")


def _follow(start: Collection[ast.AST], calls: Calls) -> set[ast.expr]:
    def moved(node: ast.expr) -> ast.expr | None:
        method = calls.program.parent(node)
        is_fluent = isinstance(method, ast.Attribute) and method.attr in objects.FLUENT_METHODS
        return calls.program.call_of(method) if method and is_fluent else None

    flow = Flow(calls, moved)
    for node in start:
        flow.add(node)
    return set(flow.holders)


def _forward(program: Program, model: ast.expr) -> ast.Call | None:
    parent = program.parent(model)
    is_method = isinstance(parent, ast.Attribute) and parent.attr == "forward"
    return program.call_of(parent if parent and is_method else model)


def _bypass(model: ast.expr, calls: Calls) -> ast.Call | None:
    """A call of the wrapped model, or of something in it, that may be part of training."""
    program = calls.program
    while isinstance(parent := program.parent(model), ast.Attribute | ast.Subscript):
        model = parent
    call = program.call_of(model)
    if call is None or (receiver(call) and last_name(call) in libraries.HARMLESS_METHODS):
        return None
    is_used = not isinstance(program.parent(call), ast.Expr)
    return call if is_used or calls.find(call, _is_backward) else None


def _is_backward(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and last_name(node) == "backward"


class _Passes(ProgramWalk[int]):
    """Counts the forward passes that a backward pass may go through: 0, 1, or 2 for more."""

    _NONE = frozenset({0})

    def __init__(
        self,
        calls: Calls,
        wrapper: Collection[ast.expr],
        forwards: Collection[ast.Call],
        bypasses: Collection[ast.Call],
        backwards: Collection[ast.Call],
    ) -> None:
        events = {*forwards, *bypasses, *backwards}
        super().__init__(calls, calls.above(sorted(events, key=position)))
        self._wrapper, self._forwards, self._bypasses = wrapper, forwards, bypasses
        self._is_event = events.__contains__
        self.reached: set[ast.expr] = set()
        #: The calls that were passed over because they run without gradients.
        self._skipped: list[ast.expr] = []

    def run(self, wrapping: ast.Call) -> None:
        self.routines = list(dict.fromkeys([*self.calls.above([wrapping]), *self.routines]))
        for routine in self.routines:
            if isinstance(routine, ast.Module):
                self.call(routine, self._NONE)
        for routine in self.callbacks():
            if getattr(routine, "name", "") not in ("__call__", "forward"):
                self.call(routine, self._NONE)
        evaluating = self.calls.below(self._skipped)
        for routine in self.callbacks():
            if routine not in evaluating:
                self.call(routine, self._NONE)

    def call(self, routine: Routine, states: States[int]) -> States[int] | None:
        if any(last_name(mode) in NO_GRAD for mode in getattr(routine, "decorator_list", [])):
            self._skipped += calls_under(routine.body)
            return states
        return super().call(routine, states)

    def statement(self, statement: ast.stmt, before: States[int]) -> States[int] | None:
        if any(last_name(item.context_expr) in NO_GRAD for item in getattr(statement, "items", [])):
            self._skipped += calls_under([statement])
            return before
        return super().statement(statement, before)

    def next_iteration(self, loop: Loop, state: States[int]) -> States[int]:
        """A training loop that skips a batch drops its graph."""
        trains = any(self.calls.does(s, _is_backward) for s in flatten(loop.body))
        return self._NONE if trains else state

    def entered(self, node: ast.expr) -> list[Routine]:
        if not isinstance(node, ast.Call) or node in self._forwards or node in self._bypasses:
            return []
        leads_on = not _is_backward(node) and self.calls.find(node, self._is_event)
        return [*self.calls.targets(node)] if leads_on else []

    def expression(self, node: ast.expr, states: States[int]) -> States[int]:
        if node in self._bypasses:
            raise Obstacle(node, "this runs the model past the wrapper, which torch's cannot see")
        if node in self._forwards:
            self.reached.add(node)
            return frozenset(min(count + 1, 2) for count in states)
        if _is_backward(node):
            if 2 in states:
                reason = "this may follow several forward passes; torch's wrapper tracks the last"
                raise Obstacle(node, reason)
            return self._NONE
        owner = receiver(node) if isinstance(node, ast.Call) else None
        starts_anew = last_name(node) in ("train", "eval") and owner in self._wrapper
        return self._NONE if starts_anew else states
