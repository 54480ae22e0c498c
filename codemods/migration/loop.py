"""Choose the form of a training loop, from the statements between a backward pass and its step.

GradScaler allows one order: backward passes, at most one ``unscale_``, the step, ``update``. A
loop gets that plain form only if it has one of the shapes that are listed here. For any other,
``plain_steps`` raises ``NotPlain``, and the loop gets the general form.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from codemods.migration import doubts
from codemods.migration.obstacle import NotPlain
from codemods.program.calls import Test
from codemods.program.conditions import branches
from codemods.program.scopes import Try
from codemods.program.syntax import (
    argument,
    arguments,
    expressions,
    flatten,
    is_store,
    last_name,
    parts,
    position,
    same,
)
from codemods.training.precision.analysis import Training
from codemods.training.precision.casts import is_backward
from codemods.training.precision.iterations import Iterations
from codemods.training.precision.parameters import holds_exactly, holds_only
from codemods.training.precision.setups import Backward
from codemods.training.precision.spans import leading_to

_JUMPS = ast.Break | ast.Continue | ast.Return


@dataclass
class Step:
    """A step of an optimizer, with the backward passes that lead to it."""

    call: ast.Call
    statement: ast.stmt
    backwards: list[Backward] = field(default_factory=list)
    #: The statements and tests between a backward pass and the step, in order.
    between: list[ast.stmt | ast.expr] = field(default_factory=list)
    #: Whether an iteration may end without it, and hand its gradients on to the next.
    is_conditional: bool = False
    #: Whether several backward passes may come before it.
    accumulates: bool = False
    #: The statements before it that run on unscaled gradients.
    unscaled: list[ast.stmt] = field(default_factory=list)
    #: ``unscale_`` is not allowed between two backward passes, so a clip there is corrected.
    clips: list[ast.Call] = field(default_factory=list)


def plain_steps(training: Training, merged: Mapping[ast.AST, bool]) -> list[Step]:
    """``merged`` are the branches, like ``if args.fp16:``, in which only amp's arm is on."""
    doubts.check_program(training)
    loop = _Loop(training, merged)
    steps: dict[ast.Call, Step] = {}
    for backward in training.backwards:
        loop.follow(backward, steps)
    for step in steps.values():
        loop.split(step)
        loop.check_iteration(step)
        loop.check_alone(step)
    if any(step.accumulates for step in steps.values()):
        doubts.check_gradient_uses(training, map(loop.unscaled_code, steps.values()))
    return list(steps.values())


class _Loop:
    def __init__(self, training: Training, merged: Mapping[ast.AST, bool]) -> None:
        self.training, self.merged, self.effects = training, merged, training.effects
        self.program, self.calls, self.runs = training.program, training.calls, training.runs
        self._scaled = {backward.call for backward in training.backwards}

    def _truth(self, branch: ast.If | ast.IfExp) -> bool | None:
        """Which arm runs with mixed precision on."""
        return self.merged.get(branch, self.runs.truth(branch.test))

    def _is_off(self, node: ast.AST) -> bool:
        arms = branches(self.program, node)
        return self.runs.is_off(node) or any(self.merged.get(b, own) != own for b, own in arms)

    def _nodes(self, code: Iterable[ast.stmt | ast.expr]) -> list[ast.expr]:
        """Those that can run with mixed precision on."""
        found: list[ast.expr] = []
        for item in code:
            if isinstance(item, ast.expr):
                found += parts(item)
            else:
                found += (node for inner in flatten([item]) for node in expressions(inner))
        return [node for node in found if not self._is_off(self.program.statement(node))]

    def _refuse(self, nodes: Iterable[ast.expr], test: Test, reason: str) -> None:
        for node in nodes:
            if self.calls.find(node, test):
                raise NotPlain(node, reason)

    # From the backward pass to the step

    def follow(self, backward: Backward, steps: dict[ast.Call, Step]) -> None:
        """Go on down each block, and out of it, until the step is met."""
        statement, repeats = backward.statement, False
        between: list[ast.stmt | ast.expr] = []
        while True:
            block = self.program.block(statement)
            if step := self._descend(block[block.index(statement) + 1 :], backward, between):
                break
            outer = self.program.parent(statement)
            if isinstance(outer, ast.For) and not any(map(_jumps, outer.body + outer.orelse)):
                repeats = True
            elif not self._always_passes(outer, statement, backward):
                raise NotPlain(backward.statement, "no step is sure to follow in this function")
            assert isinstance(outer, ast.stmt)
            statement = outer
        known = steps.setdefault(step.call, step)
        known.accumulates |= repeats or step.is_conditional or bool(known.backwards)
        known.backwards.append(backward)
        known.between = sorted({*known.between, *between}, key=position)

    def _descend(
        self, block: Sequence[ast.stmt], backward: Backward, between: list[ast.stmt | ast.expr]
    ) -> Step | None:
        for statement in block:
            match statement:
                case ast.Expr(ast.Call(ast.Attribute(owner, "step")) as call):
                    if same(owner, backward.optimizer) and not arguments(call):
                        return Step(call, statement)
                case ast.If(test, body, orelse):
                    for arm, other in ((body, orelse), (orelse, body)):
                        is_sure = self._truth(statement) == (arm is body)
                        inner: list[ast.stmt | ast.expr] = [] if is_sure else [test, *other]
                        is_live = arm and not self._is_off(arm[0])
                        if is_live and (step := self._descend(arm, backward, inner)):
                            step.is_conditional |= not is_sure
                            between += inner
                            return step
            between.append(statement)
        return None

    def _always_passes(self, outer: ast.AST | None, inner: ast.stmt, backward: Backward) -> bool:
        """Whether a scaled backward pass has run, and nothing more, whenever ``outer`` ends."""
        if isinstance(outer, ast.With):
            managers = (item.context_expr for item in outer.items)
            return all(last_name(m) == "no_sync" or self._is_library(m) for m in managers)
        if not isinstance(outer, ast.If):
            return False
        if self._truth(outer) == (inner in outer.body):
            return True
        # The other arm, or an earlier statement, has a pass that is followed in its turn.
        others = outer.orelse if inner in outer.body else outer.body
        sure = {*flatten([*others, *leading_to(outer, self.program)])}
        alike = (b for b in self.training.backwards if same(b.optimizer, backward.optimizer))
        return any(other.statement in sure for other in alike)

    def _is_library(self, manager: ast.expr) -> bool:
        return isinstance(manager, ast.Call) and self.calls.library(manager).startswith("torch.")

    def split(self, step: Step) -> None:
        """Any code may follow ``unscale_``. What has to come before it is on a short list."""
        block = self.program.block(step.statement)
        step.is_conditional |= any(map(_jumps, step.between))
        step.accumulates |= step.is_conditional
        own = {backward.call for backward in step.backwards}
        scaled = list(step.between)
        while scaled and isinstance(last := scaled[-1], ast.stmt) and not _jumps(last):
            if step.accumulates and (last not in block or own & {*self._nodes([last])}):
                break
            step.unscaled.insert(0, last)
            scaled.pop()

        nodes = [node for node in self._nodes(step.between) if node not in own]
        self._refuse(nodes, self._scaled.__contains__, "another scaled backward pass comes here")
        self._refuse(nodes, self.effects.is_step, "another step comes before this optimizer's")
        optimizer = step.backwards[0].optimizer
        for node in (node for node in nodes if same(node, optimizer)):
            call = self.program.call_around(node)
            if self.program.assigned(node) or (call and self.effects.is_unknown(call)):
                raise NotPlain(node, "the optimizer may be stepped or replaced here")

        outside = [s for s in scaled if s not in self.training.casts.span]
        made = (node for node in self._nodes(outside) if isinstance(node, ast.Call))
        step.clips = [call for call in made if self._is_correctable(call, step)]
        rest = (n for n in self._nodes(outside) if n not in own and n not in step.clips)
        reason = "gradients may be used here between two backward passes"
        self._refuse(rest, self._is_off_the_list, reason)

    def _is_off_the_list(self, node: ast.expr) -> bool:
        """The list holds arithmetic, and calls of known libraries or of code that keeps to it."""
        effects = self.effects
        if isinstance(node, ast.Call) and node not in self._scaled:
            is_state = self.calls.library(node).endswith("amp.load_state_dict")
            if is_state or is_backward(node) or effects.lends_parameters(node):
                return True
            if effects.is_unknown(node):
                return self.program.statement(node) not in self.training.casts.span
        is_pause = isinstance(node, ast.Yield | ast.YieldFrom | ast.Await)
        return is_pause or effects.uses_gradients(node) or effects.clears(node)

    def _is_correctable(self, call: ast.Call, step: Step) -> bool:
        """A norm and its limit both grow with the scale, if all of the gradients are scaled."""
        if any(b.is_delayed for b in step.backwards):
            return False
        params, limit = argument(call, "parameters", 0), argument(call, "max_norm", 1)
        if not (params and limit and self.calls.library(call).endswith(".clip_grad_norm_")):
            return False
        optimizer = step.backwards[0].optimizer
        if isinstance(params, ast.Call) and last_name(params) == "master_params":
            return all(same(value, optimizer) for value in arguments(params))
        return holds_exactly(optimizer, params, self.training.models)

    # The rest of the iteration

    def _after(self, step: Step) -> list[ast.stmt]:
        block = self.program.block(step.statement)
        return block[block.index(step.statement) + 1 :]

    def unscaled_code(self, step: Step) -> list[ast.expr]:
        """The code that is known to see the gradients as apex showed them."""
        return [*self._nodes([*step.unscaled, step.statement, *self._after(step)]), *step.clips]

    def check_iteration(self, step: Step) -> None:
        """Only this step's backward passes may have added to the gradients that it unscales."""
        program, effects, first = self.program, self.effects, step.backwards[0]
        iterations = Iterations(self.calls, [b.call for b in step.backwards], [step.call])
        for outer in (outer for way in iterations.ways for outer in program.ancestors(way)):
            if isinstance(outer, Try) and outer.handlers and iterations.contains(outer):
                raise NotPlain(outer, "after an exception here, the loop may go on without a step")

        def clears(statement: ast.stmt) -> bool:
            return self._clears(statement, first.optimizer)

        before = leading_to(step.statement, program)
        before = [s for s in before if position(s) <= position(first.statement)]
        own = {backward.call for backward in step.backwards}
        if not step.is_conditional and any(map(clears, before)):
            start = max(filter(clears, before), key=position)
            rest = self._nodes(before[before.index(start) + 1 :])
        elif self._comes_first(clears, self._after(step)):
            done = {*self.unscaled_code(step), *iterations.ways}
            rest = [n for n in iterations.nodes() if n not in done and not self._is_off(n)]
            later = (n for n in self._nodes(self._after(step)) if last_name(n) != "step")
            self._refuse(later, self._adds_gradients, doubts.MIXED)
            doubts.check_unseen_passes(self.training)
        else:
            raise NotPlain(step.call, "no `zero_grad` is sure to clear these gradients once a step")
        unscaled = {*self._nodes(step.unscaled), *step.clips, *own}
        rest = [n for n in rest if n not in unscaled]
        self._refuse(rest, is_backward, doubts.MIXED)
        self._refuse(rest, effects.uses_gradients, "gradients are used here before they are final")
        helpers = (node for node in rest if not self.training.models.callee(node))
        is_lent = [node for node in rest if effects.lends_parameters(node)]
        if step.accumulates:
            self._refuse(rest, effects.clears, "gradients may be cleared here before their step")
            self._refuse(helpers, effects.lends_parameters, doubts.LENT)
            is_lent += (node for node in rest if isinstance(node, ast.Yield | ast.YieldFrom))
        for node in is_lent:
            if step.accumulates or position(node) < position(first.statement):
                raise NotPlain(node, doubts.LENT)

    def _adds_gradients(self, node: ast.expr) -> bool:
        is_set = last_name(node) == "grad" and is_store(node) and not self.effects.clears(node)
        return is_set or is_backward(node)

    @staticmethod
    def _comes_first(test: Callable[[ast.stmt], bool], block: Sequence[ast.stmt]) -> bool:
        """Whether a statement passes the test before any can jump."""
        return next((not _jumps(s) for s in block if test(s) or _jumps(s)), False)

    def _clears(self, statement: ast.stmt, optimizer: ast.expr) -> bool:
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(owner, "zero_grad")) as call):
                is_all = same(owner, optimizer) or holds_only(
                    optimizer, owner, self.training.models
                )
                return is_all and not self.calls.find(call, self.effects.uses_gradients)
        return False

    def check_alone(self, step: Step) -> None:
        """While gradients wait for a step, no other may use them or move the scale."""
        program, setups = self.program, self.training.setups
        homes = {program.routine(setup.call) for setup in setups}
        above = set(self.calls.above([step.call]))
        for other in self.training.casts.steps if step.is_conditional else ():
            routines = {program.routine(step.call), program.routine(other)}
            is_apart = (len(routines) == 2 and routines <= homes) or above.isdisjoint(
                self.calls.above([other])
            )
            if other is not step.call and not (is_apart or self._is_off(other)):
                raise NotPlain(other, "this step may come while gradients are being added up")


def _jumps(node: ast.stmt | ast.expr) -> bool:
    """Whether it may leave the block that it stands in. A loop keeps its own ``break``."""
    if isinstance(node, ast.expr):
        return False
    inner = list(flatten([node]))
    loops = [s for s in inner if isinstance(s, ast.For | ast.While)]
    kept = {s for loop in loops for s in flatten(loop.body) if not isinstance(s, ast.Return)}
    return any(isinstance(s, _JUMPS) and s not in kept for s in inner)
