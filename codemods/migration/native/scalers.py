"""Write a GradScaler, and its calls around the backward passes and steps of its optimizers."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator, Sequence

from codemods.edits import Append, Code, Insert, Replace, Unwrap
from codemods.migration.native.creation import Creation, creations
from codemods.migration.native.enabled import OFF, Term, render, terms_of_setup, unparse
from codemods.migration.native.spelling import Spelling
from codemods.migration.native.wiring import Variable, Wiring
from codemods.program.constants import number
from codemods.program.syntax import argument, is_constant, is_literal, last_name, receiver
from codemods.training.analysis import Training
from codemods.training.gradient_state import Grads
from codemods.training.loop import Backward, Setup
from codemods.training.obstacle import Obstacle
from codemods.training.unscaling import Unscaling

#: These rely on gradients that stay in place from one backward pass to the next.
_NOT_EAGER = ("no_sync", "gradient_as_bucket_view")


class Scaler:
    """``emptied`` are the statements of the setups that the rewrite removes."""

    def __init__(
        self, plans: Sequence[Unscaling], training: Training, emptied: Collection[ast.stmt]
    ) -> None:
        self.plans, self.training, self.emptied = plans, training, emptied
        self.program = training.program
        self.setups = list(dict.fromkeys(s for plan in plans for s in plan.optimizer.setups))
        self.backwards = [backward for plan in plans for backward in plan.optimizer.backwards]
        self.conflicts = [conflict for plan in plans for conflict in plan.conflicts.items()]
        self.steps = [step for plan in plans for step in self._steps_of(plan)]
        self.name = "scaler"
        #: The places that use it. Others may add their own before it is written.
        self.needs: list[ast.AST] = [*(b.statement for b in self.backwards), *self.steps]
        for plan in () if self.conflicts else plans:
            self.needs += [*plan.unscales, *plan.clips]
        self._check()

    def _steps_of(self, plan: Unscaling) -> list[ast.Call]:
        if not self.conflicts:
            return plan.steps
        early = [step for step, states in plan.walk.at_step.items() if states <= {Grads.UNSET}]
        return [step for step in plan.optimizer.steps if step not in early]

    def _check(self) -> None:
        for setup in (setup for setup in self.setups if setup.bounds != self.setups[0].bounds):
            raise Obstacle(setup.call, "this bounds the scale, unlike another `initialize`")
        for conflict, node in self.conflicts[:1]:
            rivals = [f"`{word}`" for word in _NOT_EAGER if self._is_spelled(word)]
            rivals += ["`delay_unscale`" for backward in self.backwards if backward.is_delayed]
            rivals += ["a later use of the scaled loss" for b in self.backwards if b.scaled]
            rivals += ["bounds on the scale" for setup in self.setups if any(setup.bounds)]
            rivals += ["a static loss scale" for setup in self.setups if setup.loss_scale]
            if rivals:
                reason = f"{conflict.value}, which GradScaler cannot combine with {rivals[0]}"
                raise Obstacle(node, reason)

    def _is_spelled(self, word: str) -> bool:
        keywords = (k for m in self.program.mentioning(word) for k in m.nodes(ast.keyword))
        is_set = any(k.arg == word and not is_constant(k.value, False) for k in keywords)
        return is_set or bool(self.program.attributes(word))

    def wire(self, more: Sequence[ast.AST] = ()) -> tuple[Wiring, list[Creation]]:
        """Raises an Obstacle if it cannot be had at all these places."""
        terms = {setup: tuple(self._terms(setup)) for setup in self.setups}
        optimizers = {node for plan in self.plans for node in plan.optimizer.holders}
        variable = Variable(self.name, terms, optimizers, [b.statement for b in self.backwards])
        wiring = Wiring(variable, [*self.needs, *more], self.training.runs)
        return wiring, sorted(creations(wiring, self.emptied), key=lambda made: made.after)

    def can_reach(self, node: ast.AST) -> bool:
        try:
            self.wire([node])
        except Obstacle:
            return False
        return True

    def _terms(self, setup: Setup) -> Iterator[Term]:
        yield from terms_of_setup(setup, self.training.calls)
        if setup.loss_scale:
            yield Term(setup.loss_scale, "loss_scale")
        if setup.init_scale:
            yield Term(setup.init_scale, "init_scale")

    def write(self, spelling: Spelling, losses: dict[ast.expr, str]) -> dict[ast.AST, str]:
        """Returns its name at each place that needs it. ``losses`` are now in variables."""
        patch = spelling.patch
        wiring, made = self.wire()
        patch.add(*wiring.edits)
        for creation in made:
            code = f"{creation.target} = {self._new(creation.statement, creation.terms, spelling)}"
            patch.add(Insert(creation.statement, code, creation.after))
        for call in wiring.without:
            patch.add(Append(call, f"{self.name}={self._new(call, OFF, spelling)}"))
        for backward in self.backwards:
            loss = losses.get(backward.loss)
            self._backward(backward, wiring.at[backward.statement], loss, spelling)
        for step in self.steps:
            scaler, optimizer = wiring.at[step], receiver(step) or step
            patch.add(Replace(step, Code(f"{scaler}.step({{0}})", (optimizer,))))
            if not self.conflicts:
                patch.add(Insert(self.program.statement(step), self._update(scaler), after=True))
        for plan in () if self.conflicts else self.plans:
            self._unscale(plan, wiring.at, spelling)
        self._note(spelling)
        return wiring.at

    def _update(self, scaler: str) -> str:
        low, high = self.setups[0].bounds
        scale = f"{scaler}.get_scale()"
        scale = f"max({scale}, {low})" if low else scale
        scale = f"min({scale}, {high})" if high else scale
        return f"{scaler}.update()" + (f"\n{scaler}.update({scale})" if low or high else "")

    def _new(self, at: ast.AST, terms: Sequence[Term], spelling: Spelling) -> str:
        quote = spelling.quote(at)
        values = spelling.device_argument(at)
        if enabled := render(terms, quote):
            values.append(f"enabled={enabled}")
        for term in (term for term in terms if term.is_option):
            code = unparse(term.node, quote).replace(" ** ", "**")
            size = number(self.program, term.node) if is_literal(term.node) else None
            if term.kind == "init_scale":
                values.append(f"init_scale={code}")
            elif size:
                values += [f"init_scale={size}", "growth_interval=2**31 - 1"]
            else:
                values.append(f"**{spelling.helper('scale_options', at)}({code})")
        is_eager = bool(self.conflicts)
        cls = spelling.helper("EagerGradScaler", at) if is_eager else spelling.scaler_class(at)
        return f"{cls}({', '.join(values)})"

    def _backward(
        self, backward: Backward, scaler: str, variable: str | None, spelling: Spelling
    ) -> None:
        patch, call = spelling.patch, backward.call
        if isinstance(backward.statement, ast.With):
            patch.add(Unwrap(backward.statement))
        loss = variable or "{0}"
        if not self.conflicts:
            code = Code(f"{scaler}.scale({loss})", () if variable else (backward.loss,))
            if backward.scaled:
                named = Code(f"{backward.scaled} = {code.template}", code.parts)
                patch.add(Insert(self.program.statement(call), named))
            else:
                patch.add(Replace(receiver(call) or call, code))
            return
        nodes = [backward.loss]
        values = [loss]
        for node in backward.optimizers:
            is_list = any(node in plan.optimizer.lists for plan in self.plans)
            values.append(f"{'*' * is_list}{{{len(nodes)}}}")
            nodes.append(node)
        names = ("gradient", "retain_graph", "create_graph")
        options = [*zip(names, call.args, strict=False), *((k.arg, k.value) for k in call.keywords)]
        for name, node in options:
            values.append(f"{name}={{{len(nodes)}}}" if name else f"**{{{len(nodes)}}}")
            nodes.append(node)
        patch.add(Replace(call, Code(f"{scaler}.backward({', '.join(values)})", tuple(nodes))))

    def _unscale(self, plan: Unscaling, names: dict[ast.AST, str], spelling: Spelling) -> None:
        patch = spelling.patch
        for statement, optimizer in plan.unscales.items():
            code = unparse(optimizer, spelling.quote(statement))
            patch.add(Insert(statement, f"{names[statement]}.unscale_({code})"))
        for clip in plan.clips:
            limit = argument(clip, "max_norm", 1) or clip
            patch.add(Replace(limit, Code(f"{{0}} * {names[clip]}.get_scale()", (limit,))))
            if self.training.ops.is_used(clip):
                patch.add(Replace(clip, Code(f"{{0}} / {names[clip]}.get_scale()", (clip,))))
        for node in () if self.training.runs.is_added else plan.walk.dropped_leftovers:
            patch.note(
                node, "an overflow in gradients that are cleared here no longer skips a step"
            )

    def _note(self, spelling: Spelling) -> None:
        patch = spelling.patch
        for conflict, node in self.conflicts[:1]:
            patch.note(
                node,
                f"{conflict.value}, so the script gets a small subclass of GradScaler that "
                "unscales after every backward pass",
            )
        if len(loss_ids(self.backwards)) > 1 or any(
            b.loss_id and not is_literal(b.loss_id) for b in self.backwards
        ):
            patch.note(self.backwards[-1].statement, "these losses now share one loss scale")
        for setup in (setup for setup in self.setups if setup.loss_scale):
            patch.note(
                setup.call,
                "with a static loss scale, an overflow now skips the step and halves the scale, "
                "where it used to put inf into the weights",
            )


def make_scalers(
    training: Training, emptied: Collection[ast.stmt], spelling: Spelling
) -> list[Scaler]:
    """Optimizers whose losses shared a scale share a scaler, if they were set up together."""
    groups: list[list[Unscaling]] = []
    for plan in training.unscalings:
        for group in (group for group in groups if _share_a_scale(plan, group[0])):
            if plan.optimizer.setups == group[0].optimizer.setups:
                group.append(plan)
                break
        else:
            groups.append([plan])
    scalers = [Scaler(group, training, emptied) for group in groups]
    for index, scaler in enumerate(scalers):
        rivals = [other for other in scalers if other is not scaler and run_together(scaler, other)]
        around = [*training.calls.above(scaler.needs), *(s.call for s in scaler.setups)]
        earlier = [other for other in rivals if other in scalers[:index]]
        wishes, taken = _names(scaler, bool(rivals)), [other.name for other in earlier]
        scaler.name = spelling.patch.shared_name(wishes, around, taken)
        if any(_share_a_scale(scaler.plans[0], other.plans[0]) for other in earlier):
            spelling.patch.note(
                scaler.backwards[0].statement,
                "this loss shared its scale with another optimizer's, and now has its own",
            )
    return scalers


def run_together(first: Scaler, second: Scaler) -> bool:
    """Whether one script may reach the setups of both."""
    calls, program = first.training.calls, first.program
    files = [
        set(map(program.module, calls.above(s.call for s in x.setups))) for x in (first, second)
    ]
    return not files[0].isdisjoint(files[1])


def loss_ids(backwards: Sequence[Backward]) -> set[str]:
    return {ast.unparse(b.loss_id) if b.loss_id else "0" for b in backwards}


def _share_a_scale(first: Unscaling, second: Unscaling) -> bool:
    return not loss_ids(first.optimizer.backwards).isdisjoint(loss_ids(second.optimizer.backwards))


def _names(scaler: Scaler, is_one_of_several: bool) -> list[str]:
    if not is_one_of_several:
        return ["scaler", "grad_scaler", "amp_scaler"]
    optimizer = last_name(next(iter(scaler.plans[0].optimizer.given))) or "optimizer"
    derived = re.sub(r"(?i)opt(?:im(?:i[sz]er)?)?", "scaler", optimizer, count=1)
    return [derived, f"{optimizer}_scaler"]  # `scaler_d` for `optimizer_d`.
