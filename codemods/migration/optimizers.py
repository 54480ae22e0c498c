"""Follow one optimizer from ``initialize`` to every place that may step it."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from codemods.migration.apex.setups import Setup, items
from codemods.migration.apex.uses import member_of_amp
from codemods.migration.switch import Switch
from codemods.program.calls import Calls
from codemods.program.names import within
from codemods.program.program import Routine
from codemods.program.scopes import Function
from codemods.program.syntax import arguments, calls_under, last_name, root
from codemods.program.values import Flow
from codemods.training.obstacle import Obstacle

_METHODS = {"add_param_group", "load_state_dict", "state_dict", "zero_grad"}
_INSPECTORS = {"hasattr", "id", "isinstance", "len", "print", "repr", "str", "type"}
#: The names of callees that look at an optimizer, schedule it or save it, and never step it.
NEVER_STEPS = re.compile(
    r"(?i)\A(?!.*optim(?:izer)?\Z).*"
    r"(?:schedul|warmup|checkpoint|ParamsHandler|(?-i:LR)|_lr\b|\b(?:save|format|info|debug)\Z)"
)
_STEP_IT_YOURSELF = "call `optimizer.step()` in the training loop itself"


class Trail:
    """Where the ``index``-th optimizer of a call of ``initialize`` goes."""

    def __init__(self, setup: Setup, index: int, switch: Switch) -> None:
        self.setup, self.switch = setup, switch
        self.calls: Calls = switch.calls
        self.program = switch.program
        self.node = items(setup.optimizers)[index]
        self.flow = Flow(self.calls)
        sources = self._sources(self.node)
        members = [member for source in [self.node, *sources] for member in _members(source)]
        if members:  # A list in a variable.
            self.flow.add(setup.call, (1, None))
            sources = [source for member in members for source in [member, *self._sources(member)]]
        else:
            self.flow.add(setup.call, (1,) if self.node is setup.optimizers else (1, index))
            sources.append(self.node)
        for source in sources:
            if not isinstance(source, ast.Constant):
                self.flow.add(source)
            if isinstance(source, ast.Attribute | ast.Subscript):
                self.flow.add_place(source)
        #: Whether this one expression stands for several optimizers.
        self.is_plural = bool(members) or self._is_plural(sources)
        for node in self.flow.exits:
            if not switch.is_off(node):
                self._check_exit(node)
        self.steps = [step for holder in self.flow.holders for step in self._steps(holder)]

    def _sources(self, node: ast.expr) -> list[ast.AST]:
        """Where a value comes from, not counting its way through ``initialize``."""
        statement = self.program.statement(self.setup.call)
        return [s for s in self.calls.sources(node) if self.program.statement(s) is not statement]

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
        """It goes where we cannot follow, which is fine if nothing there would step it."""
        program = self.program
        call = program.call_around(node)
        if call is None:
            if not self._is_spent(program.routine(node)):
                raise Obstacle(node, "the optimizer leaves the code that can be traced here")
            return
        name = program.qualified(call.func)
        if member_of_amp(name) is not None or within(name, "logging") or _only_looks(name, call):
            return
        cls = program.class_of(program.routine(call)) if last_name(call) == "__init__" else None
        hints = [*(cls.bases if cls else ()), *getattr(program.parent(call), "targets", ())]
        labels = [name or ast.unparse(call.func), *map(ast.unparse, hints)]
        if not any(map(NEVER_STEPS.match, labels)):
            callee = ast.unparse(call.func)
            reason = f"the optimizer is handed to `{callee}`, which may step it"
            raise Obstacle(node, reason, _STEP_IT_YOURSELF)

    def _is_spent(self, routine: Routine) -> bool:
        """A function that nobody here calls may return the optimizer once it has trained."""
        if not isinstance(routine, Function) or self.calls.escapes(routine):
            return False
        has_trained = "step" in map(last_name, calls_under(routine.body))
        return has_trained or routine is not self.program.routine(self.setup.call)

    def _is_harmless(self, call: ast.Call) -> bool:
        """A method of every optimizer, or one of the project's that keeps off the gradients."""
        is_known = bool(self.calls.targets(call))
        touches = self.calls.find(call, lambda node: last_name(node) in ("grad", "step"))
        return last_name(call) in _METHODS or (is_known and not touches)

    def _steps(self, holder: ast.expr) -> Iterator[ast.Call]:
        program = self.program
        attribute = program.parent(holder)
        if not isinstance(attribute, ast.Attribute) or self.switch.is_off(holder):
            return
        call, is_doubtful = program.call_of(attribute), holder in self.flow.doubtful
        if attribute.attr != "step":
            if call and not (is_doubtful or self._is_harmless(call)):
                reason = f"the optimizer's own `{attribute.attr}` may step it or read gradients"
                raise Obstacle(call, reason)
            return
        routine = program.routine(holder)
        is_wrapper = getattr(routine, "name", "") == "step" and program.instance_of(root(holder))
        if is_doubtful or (
            is_wrapper and "backward" not in map(last_name, calls_under(routine.body))
        ):
            raise Obstacle(
                holder, "the optimizer is stepped through another object", _STEP_IT_YOURSELF
            )
        if call is None or arguments(call) or not isinstance(program.parent(call), ast.Expr):
            raise Obstacle(attribute, "GradScaler supports only a plain `step()`, with no closure")
        yield call


def _only_looks(name: str, call: ast.Call) -> bool:
    if name == "builtins.getattr":
        attribute = call.args[1]
        return isinstance(attribute, ast.Constant) and attribute.value != "step"
    return name.removeprefix("builtins.") in _INSPECTORS


def _members(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.ListComp):
        return [node.elt]
    return node.elts if isinstance(node, ast.List) else []
