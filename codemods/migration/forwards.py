"""Find the statements that need autocast: each forward pass, and the loss that it feeds."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from codemods.migration.apex.uses import member_of_amp
from codemods.migration.operations import EVALUATES, NO_GRAD, Operations
from codemods.migration.switch import Switch
from codemods.migration.training import Unit
from codemods.program.program import Routine
from codemods.program.scopes import Function
from codemods.program.syntax import (
    Loop,
    arguments,
    calls,
    expressions,
    flatten,
    is_load,
    is_pure,
    is_store,
    last_name,
    parts,
    position,
    receiver,
    root,
)
from codemods.training.obstacle import Obstacle


@dataclass
class _Slice:
    """The statements that compute a value."""

    #: An expression is an argument that has to be computed in a statement of its own.
    statements: list[ast.stmt | ast.expr] = field(default_factory=list)
    computes: bool = False
    runs_model: bool = False

    def add(self, other: _Slice) -> None:
        self.statements += other.statements
        self.computes |= other.computes
        self.runs_model |= other.runs_model


class Forwards:
    def __init__(self, units: Sequence[Unit], ops: Operations, switch: Switch) -> None:
        self.ops, self.calls, self.program, self.switch = ops, ops.calls, ops.program, switch
        #: Each statement that needs autocast, with the unit whose scaler says if it is on.
        self.marks: dict[ast.stmt, Unit] = {}
        #: Losses that are computed in the very call that runs backward.
        self.arguments: dict[ast.expr, Unit] = {}
        self.backwards = [backward.statement for unit in units for backward in unit.backwards]
        for unit in units:
            for backward in unit.backwards:
                found = self._slice(backward.statement, [backward.loss], set())
                if not found.computes:
                    raise Obstacle(
                        backward.statement,
                        "the forward pass behind this loss cannot be found",
                        "compute the loss in this function or in its caller",
                    )
                for node in found.statements:
                    if isinstance(node, ast.stmt):
                        self.marks.setdefault(node, unit)
                    else:
                        self.arguments.setdefault(node, unit)
        for unit in units:
            (self._mark_strays if unit.backwards else self._mark_every_run)(unit)
        for routine in dict.fromkeys(map(self.program.routine, self.marks)):
            self._mark_consumers(routine)

    def _slice(self, end: ast.stmt, values: Sequence[ast.expr], seen: set[ast.stmt]) -> _Slice:
        found = _Slice()
        seen.add(end)
        inline = [node for value in values for node in parts(value)]
        wanted = self._reads(inline)
        found.computes = any(self.calls.find(node, self.ops.computes) for node in inline)
        found.runs_model = any(self.calls.find(node, self.ops.is_forward) for node in inline)
        for statement, is_near in self._earlier(end):
            is_update = isinstance(statement, ast.Expr) and self.ops.interruption(statement)
            feeds = bool(wanted & self._writes(statement)) and not is_update
            if feeds:
                wanted |= self._reads(expressions(statement))
            is_forward = (feeds or is_near) and self._trains_model(statement)
            test = self.ops.computes if is_near else self.ops.is_sensitive
            # What a loop runs over, or what comes before the loop, is mostly the data.
            is_data = isinstance(statement, Loop) or (found.runs_model and not is_near)
            if is_forward or (feeds and not is_data and self.calls.does(statement, test)):
                found.add(_Slice([statement], True, is_forward))
        for part in self._through_attributes(end, wanted, seen):
            found.add(part if part.runs_model else _Slice())
        if not found.runs_model:
            callers = list(self._through_callers(end, wanted, seen))
            is_complete = found.computes or all(part.computes for part in callers)
            for part in [p for p in callers if p.runs_model or not found.computes]:
                found.add(part)
            found.computes &= is_complete
        return found

    def _through(self, end: ast.stmt, values: Sequence[ast.expr], seen: set[ast.stmt]) -> _Slice:
        """Like ``_slice``, and with ``end`` itself if the values are computed in it."""
        found = self._slice(end, values, seen)
        computed = [
            value
            for value in values
            if any(self.calls.find(node, self.ops.is_sensitive) for node in parts(value))
        ]
        if len(computed) == 1 and self.ops.interruption(end) and self._can_go_first(computed[0]):
            found.statements += computed
        elif computed:
            found.statements.append(end)
        return found

    def _can_go_first(self, value: ast.expr) -> bool:
        """Whether an argument can be computed before its statement, with nothing else changed."""
        call, statement = self.program.call_around(value), self.program.statement(value)
        is_whole = getattr(statement, "value", None) is call
        if call is None or not is_whole:
            return False
        others = [call.func, *(other for other in arguments(call) if other is not value)]
        return all(map(is_pure, others)) and not any(
            self.calls.find(node, self.ops.is_update) or member_of_amp(self.program.qualified(node))
            for node in parts(value)
        )

    def _through_attributes(
        self, end: ast.stmt, wanted: set[str], seen: set[ast.stmt]
    ) -> Iterator[_Slice]:
        """One method may leave on ``self`` what another turns into the loss."""
        program = self.program
        cls = program.class_of(program.routine(end))
        family = program.family(cls) if cls else []
        setups = {program.routine(call) for call in self.ops.setup_calls}
        for name in sorted(name.removeprefix("self.") for name in wanted if "." in name):
            for store in filter(is_store, program.attributes(name)):
                statement, method = program.statement(store), program.routine(store)
                is_setup = method in setups or getattr(method, "name", "") == "__init__"
                is_elsewhere = method is not program.routine(end) and statement not in seen
                is_ours = program.instance_of(store.value) in family
                if is_ours and is_elsewhere and not is_setup and not self._evaluates(store):
                    value = getattr(statement, "value", None)
                    yield self._through(statement, [value] if value else [], seen)

    def _through_callers(
        self, end: ast.stmt, wanted: set[str], seen: set[ast.stmt]
    ) -> Iterator[_Slice]:
        function = self.program.routine(end)
        if not isinstance(function, Function):
            return
        if self.calls.escapes(function):
            yield _Slice()
        for call in self.calls.callers(function):
            passed = self.calls.bind(call, function)
            values = [value for parameter, value in passed.items() if parameter.arg in wanted]
            if (statement := self.program.statement(call)) not in seen:
                yield self._through(statement, values, seen)

    def _earlier(self, end: ast.stmt) -> Iterator[tuple[ast.stmt, bool]]:
        """Backwards to ``initialize``, each with whether it is in the same iteration as ``end``."""
        is_near = True
        for outer in [end, *self.program.ancestors(end)]:
            if not isinstance(outer, ast.stmt):
                continue
            if outer is not end:
                is_near &= not isinstance(outer, Loop)
                yield outer, False
            block = self.program.block(outer)
            for statement in reversed(list(flatten(block[: block.index(outer)]))):
                if any(call in self.ops.setup_calls for call in calls(statement)):
                    return
                if not self.switch.is_off(statement):
                    yield statement, is_near

    def _variable(self, node: ast.AST) -> str | None:
        if isinstance(node, ast.Attribute) and self.program.instance_of(node.value):
            return f"self.{node.attr}"
        is_plain = isinstance(node, ast.Name) and not self.program.instance_of(node)
        return last_name(node) if is_plain else None

    def _reads(self, nodes: Iterable[ast.expr]) -> set[str]:
        """The variables that hold data. A callee, such as a model or a criterion, does not."""
        data = (node for node in nodes if is_load(node) and not self.program.call_of(node))
        return set(filter(None, map(self._variable, data)))

    def _writes(self, statement: ast.stmt) -> set[str]:
        written = list(filter(is_store, expressions(statement)))
        if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
            # A call made for its effect may fill its receiver, or a list that it is given.
            is_ours = self.calls.targets(call) and not self.calls.is_guess(call)
            written += [receiver(call) or call, *(arguments(call) if is_ours else ())]
        names = set()
        for node in written:
            while isinstance(node, ast.Subscript | ast.Attribute) and not self._variable(node):
                node = node.value
            names.add(self._variable(node))
        return set(filter(None, names))

    def _trains_model(self, statement: ast.stmt) -> bool:
        node = self.calls.does(statement, self.ops.is_forward)
        if node is None or self.ops.interruption(statement):
            return False
        return self.ops.is_forward(node) or not EVALUATES.search(last_name(node))

    def _evaluates(self, node: ast.AST) -> bool:
        routine = self.program.routine(node)
        withs = (outer for outer in self.program.ancestors(node) if isinstance(outer, ast.With))
        modes = [item.context_expr for outer in withs for item in outer.items]
        modes += getattr(routine, "decorator_list", [])
        is_named_so = EVALUATES.search(getattr(routine, "name", ""))
        return bool(is_named_so) or any(last_name(mode) in NO_GRAD for mode in modes)

    def _mark_strays(self, unit: Unit) -> None:
        """A forward pass with gradients on, in the training loop, may feed a later loss."""
        program = self.program
        trainers = {program.routine(backward.statement) for backward in unit.backwards}
        for call in filter(None, map(program.call_of, self.ops.models.holders)):
            statement = program.statement(call)
            is_in_loop = any(isinstance(outer, Loop) for outer in program.ancestors(call))
            is_loss = statement in self.backwards or any(
                program.contains(argument, call) for argument in self.arguments
            )
            is_training = program.routine(call) in trainers and not self._evaluates(call)
            if is_training and is_in_loop and not is_loss and not self.switch.is_off(call):
                self.marks.setdefault(statement, unit)

    def _mark_every_run(self, unit: Unit) -> None:
        for call in self.ops.runs():
            setups = (
                s
                for s in self.ops.setup_calls
                if self.program.routine(s) is self.program.routine(call)
            )
            is_too_early = any(position(call) < position(setup) for setup in setups)
            if not (is_too_early or self.switch.is_off(call)):
                self.marks.setdefault(self.program.statement(call), unit)

    def _mark_consumers(self, routine: Routine) -> None:
        """apex also cast for code that merely looks at the model's fp16 outputs."""
        outputs: dict[str, Unit] = {}
        for statement in flatten(routine.body):
            used = sorted(self._reads(expressions(statement)) & outputs.keys())
            if used and self._consumes(statement, outputs):
                self.marks.setdefault(statement, outputs[used[0]])
            is_number = any(last_name(c) in ("item", "numpy", "tolist") for c in calls(statement))
            unit = outputs[used[0]] if used else None
            if statement in self.marks and self.calls.does(statement, self.ops.is_sensitive):
                unit = self.marks[statement]
            for name in self._writes(statement) if isinstance(statement, ast.Assign) else ():
                outputs.pop(name, None)
                outputs.update({name: unit} if unit and not is_number else {})

    def _consumes(self, statement: ast.stmt, outputs: Collection[str]) -> bool:
        def is_output(node: ast.AST) -> bool:
            is_tensor = isinstance(node, ast.expr) and last_name(node) not in ("item", "size")
            return (
                is_tensor and isinstance(node, ast.expr) and self._variable(root(node)) in outputs
            )

        if self.ops.interruption(statement) or self.switch.is_off(statement):
            return False
        for node in expressions(statement):
            operands = list(ast.iter_child_nodes(node))
            operands += arguments(node) if isinstance(node, ast.Call) else []
            if any(map(is_output, operands)) and self.calls.find(node, self.ops.is_sensitive):
                return True
        return False
