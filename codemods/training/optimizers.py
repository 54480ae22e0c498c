"""Follow each optimizer from its setup to every place that may step it."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from itertools import combinations

from codemods.program.conditions import are_exclusive
from codemods.program.origins import Instance
from codemods.program.program import Routine
from codemods.program.scopes import Function
from codemods.program.syntax import (
    arguments,
    calls_under,
    is_constant,
    items,
    last_name,
    position,
    same,
)
from codemods.program.values import Flow
from codemods.torch_api import libraries
from codemods.training.amp_runs import AmpRuns
from codemods.training.loop import Backward, Optimizer, Setup
from codemods.training.obstacle import Obstacle

_STEP_IT_YOURSELF = "call `optimizer.step()` in the training loop itself"


def find_optimizers(backwards: Sequence[Backward], runs: AmpRuns) -> list[Optimizer]:
    """Optimizers that share a step or a backward pass are one in the result."""
    found = [
        _OptimizerFlow(setup, index, runs).optimizer
        for setup in runs.setups
        for index in range(len(items(setup.optimizers)))
    ]
    for step in [step for optimizer in found for step in optimizer.steps]:
        _merge(found, [optimizer for optimizer in found if step in optimizer.steps], runs)
    for backward in (backward for backward in backwards if backward.optimizers):
        owners = [[o for o in found if n in o.holders | o.lists] for n in backward.optimizers]
        if not (owners and all(owners)):
            raise Obstacle(
                backward.statement,
                "the optimizer of this `scale_loss` cannot be traced to an `initialize`",
                "pass it along as a plain argument or attribute",
            )
        merged = _merge(found, [optimizer for each in owners for optimizer in each], runs)
        merged.backwards.append(backward)
        merged.is_plural |= len(owners) > 1 or backward.optimizers[0] in merged.lists
    for optimizer in found:
        optimizer.steps.sort(key=position)
        if not (optimizer.backwards and optimizer.steps):
            for call in (
                c for c in optimizer.handed if not libraries.is_known(runs.calls.library(c))
            ):
                raise handed_away(call)
            missing = "`step()`" if optimizer.backwards else "scaled backward pass"
            raise Obstacle(
                next(iter(optimizer.given)), f"no {missing} was found for this optimizer"
            )
    return found


def handed_away(call: ast.Call) -> Obstacle:
    reason = f"`{ast.unparse(call.func)}` has the optimizer, and may step it out of sight"
    return Obstacle(call, reason)


def _merge(optimizers: list[Optimizer], linked: list[Optimizer], runs: AmpRuns) -> Optimizer:
    first, *rest = dict.fromkeys(linked)
    for other in rest:
        optimizers.remove(other)
        first.given |= other.given
        first.holders |= other.holders
        first.lists |= other.lists
        first.steps += [step for step in other.steps if step not in first.steps]
        first.backwards += other.backwards
        first.handed += other.handed
        first.is_plural |= other.is_plural
    program = runs.program

    def variable(node: ast.expr) -> ast.expr:
        parent = program.parent(node)
        return parent.targets[0] if isinstance(parent, ast.Assign) else node

    first.is_plural |= any(
        program.routine(a) is program.routine(b)
        and not (same(variable(a), variable(b)) or are_exclusive(program, a, b))
        for a, b in combinations(first.given, 2)
    )
    return first


class _OptimizerFlow:
    """Where the ``index``-th optimizer of a setup goes."""

    def __init__(self, setup: Setup, index: int, runs: AmpRuns) -> None:
        self.setup, self.runs, self.calls, self.program = setup, runs, runs.calls, runs.program
        node = items(setup.optimizers)[index]
        self.flow = flow = Flow(self.calls)
        sources = self._sources(node)
        members = [member for source in [node, *sources] for member in _members(source)]
        if members or self._is_list(node):
            flow.add(setup.call, (1, None))
            for source in [node, *sources]:
                flow.add(source, (None,))
            sources = [source for member in members for source in [member, *self._sources(member)]]
        else:
            if setup.call not in sources:
                flow.add(setup.call, (1,) if node is setup.optimizers else (1, index))
            sources.append(node)
        for source in sources:
            if not isinstance(source, ast.Constant):
                flow.add(source)
            if isinstance(source, ast.Attribute | ast.Subscript):
                flow.add_place(source)
        self._add_earlier_names(node)
        self._add_kept()
        self.handed: list[ast.Call] = []
        for holder in flow.exits:
            if not runs.is_off(holder):
                self._check_exit(holder)
        steps = [step for holder in flow.holders for step in self._steps(holder)]
        is_plural = bool(members) or self._is_plural(sources)
        holders = flow.holders.keys() - flow.doubtful
        self.optimizer = Optimizer(
            {node: setup}, holders, flow.containers, steps, is_plural, self.handed
        )

    def _is_list(self, node: ast.expr) -> bool:
        return any(isinstance(o, ast.List | ast.ListComp) for o in self.calls.origins.of(node))

    def _add_earlier_names(self, node: ast.expr) -> None:
        """A factory may also have left the optimizer elsewhere, unless it makes several."""
        for origin in self.calls.origins.of(node):
            made = origin.node if isinstance(origin, Instance) else origin
            if isinstance(made, ast.Call):
                routine = self.program.routine(made)
                if isinstance(routine, Function) and len(self.calls.callers(routine)) == 1:
                    self.flow.add(made)

    def _add_kept(self) -> None:
        """A library's scheduler hands it back as ``scheduler.optimizer``."""
        keepers = set(map(self.program.call_around, self.flow.exits))
        for step in self.program.attributes("step"):
            match step.value:
                case ast.Attribute(owner, "optimizer") if keepers & {*self.calls.origins.of(owner)}:
                    self.flow.add(step.value)

    def _sources(self, node: ast.expr) -> list[ast.AST]:
        """Where a value comes from, not counting its way through the setup."""
        statement = self.program.statement(self.setup.call)
        sources = self.calls.sources(node)
        return [s for s in sources if s is node or self.program.statement(s) is not statement]

    def _is_plural(self, sources: list[ast.AST]) -> bool:
        program = self.program
        # Constructors in the arms of an `if` fill one variable; others are different optimizers.
        variables = {
            (
                program.routine(source),
                ast.unparse(parent.targets[0]) if isinstance(parent, ast.Assign) else source,
            )
            for source in sources
            if isinstance(source, ast.Call) and (parent := program.parent(source))
        }
        return len({routine for routine, _ in variables}) < len(variables) or any(
            isinstance(source, ast.Subscript) or isinstance(program.statement(source), ast.For)
            for source in sources
        )

    def _check_exit(self, node: ast.expr) -> None:
        """It goes where we cannot follow, so code that we cannot read may step it."""
        program = self.program
        call = program.call_around(node)
        if call is None:
            if not self._is_spent(program.routine(node)):
                raise Obstacle(node, "the optimizer leaves the code that can be traced here")
        elif not self._only_keeps(call):
            self.handed.append(call)

    def _only_keeps(self, call: ast.Call) -> bool:
        program, name = self.program, last_name(call)
        if self.calls.library(call) == "builtins.getattr":
            return isinstance(call.args[1], ast.Constant) and not is_constant(call.args[1], "step")
        if name == "format" or self.calls.library(call).startswith(("apex.amp.", "amp_shim.")):
            return ".LARC" not in self.calls.library(call)
        names = [self._name_of(callee) for callee in self.calls.outside(call)]
        classes = [c for c in self.calls.origins.of(call.func) if isinstance(c, ast.ClassDef)]
        if name == "__init__":  # Of a base class in a library.
            names, classes = [], list(filter(None, [program.class_of(program.routine(call))]))
        names += (base for cls in classes for base in program.library_bases(cls))
        return bool(names) and all(map(libraries.only_keeps, names))

    def _name_of(self, callee: object) -> str:
        """The library function, or for a method the function that made its object."""
        if isinstance(callee, ast.Attribute):
            made = self.calls.origins.of(callee.value)
            names = {self.calls.library(o) if isinstance(o, ast.Call) else "" for o in made}
            return min(names, key=libraries.only_keeps, default="")
        return callee if isinstance(callee, str) else ""

    def _is_spent(self, routine: Routine) -> bool:
        """A function that nobody here calls may return the optimizer once it has trained."""
        if not isinstance(routine, Function) or self.calls.escapes(routine):
            return False
        has_trained = "step" in map(last_name, calls_under(routine.body))
        return has_trained or routine is not self.program.routine(self.setup.call)

    def _steps(self, holder: ast.expr) -> Iterator[ast.Call]:
        program = self.program
        attribute = program.parent(holder)
        if not isinstance(attribute, ast.Attribute) or self.runs.is_off(holder):
            return
        call, is_doubtful = program.call_of(attribute), holder in self.flow.doubtful
        if attribute.attr != "step":
            if call and not is_doubtful and self._may_step(call):
                self.handed.append(call)
        elif is_doubtful:
            raise Obstacle(holder, "this may or may not be the optimizer", _STEP_IT_YOURSELF)
        elif call is None:
            raise Obstacle(attribute, "`step` is taken as a value here", _STEP_IT_YOURSELF)
        elif arguments(call):
            raise Obstacle(attribute, "this `step` has arguments, and GradScaler takes no closure")
        else:
            yield call

    def _may_step(self, call: ast.Call) -> bool:
        if last_name(call) in libraries.OPTIMIZER_METHODS:
            return False
        return not self.calls.targets(call) or bool(self.calls.find(call, _is_step))


def _is_step(node: ast.expr) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == "step"


def _members(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.ListComp):
        return [node.elt]
    return node.elts if isinstance(node, ast.List) else []
