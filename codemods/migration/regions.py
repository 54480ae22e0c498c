"""Choose the statements that go under autocast: every forward pass and the loss that it feeds."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from codemods.analysis.program import Routine
from codemods.analysis.scopes import Function
from codemods.analysis.syntax import (
    Loop,
    arguments,
    blocks,
    calls,
    expressions,
    flatten,
    last_name,
    position,
    receiver,
    root,
)
from codemods.migration.obstacle import Obstacle
from codemods.migration.operations import Operations
from codemods.migration.switch import Switch
from codemods.migration.training import Unit

EVALUATES = re.compile(r"(?i)eval|valid|test|predict|infer|sampl|generat|(?:\b|_)val(?:\b|_)")
_NO_GRAD = ("no_grad", "inference_mode")


@dataclass(frozen=True)
class Region:
    statements: Sequence[ast.stmt]
    unit: Unit
    #: Before torch 2.5, a weight first cast under ``no_grad`` stays cut off from the graph.
    needs_cache_off: bool


class Regions:
    def __init__(
        self, units: Sequence[Unit], trainers: Collection[Routine], ops: Operations, switch: Switch
    ) -> None:
        self.ops, self.calls, self.program, self.switch = ops, ops.calls, ops.program, switch
        self.setups = {setup.call for unit in units for setup in unit.setups}
        self.marks: dict[ast.stmt, Unit] = {}
        self._sliced: set[tuple[ast.stmt, ast.AST | None]] = set()
        for unit in units:
            for backward in unit.backwards:
                if not self._slice(backward.statement, [backward.loss], unit):
                    raise Obstacle(
                        backward.statement,
                        "the forward pass behind this loss cannot be found, to put it under autocast",
                        "compute the loss in this function or in its caller",
                    )
        self._mark_stray_forwards(units[0], trainers)
        self._mark_consumers()
        routines = dict.fromkeys(map(self.program.routine, self.marks))
        self.found = [region for routine in routines for region in self._cover(routine.body)]
        self._inside = {s for region in self.found for s in flatten(region.statements)}

    def covers(self, node: ast.AST, seen: Collection[Routine] = ()) -> bool:
        """Whether a node is under autocast however it is reached."""
        routine = self.program.routine(node)
        if self.program.statement(node) in self._inside or routine in seen:
            return True
        if not isinstance(routine, Function) or self.calls.is_handed_out(routine):
            return False
        callers = self.calls.callers(routine)
        return bool(callers) and all(self.covers(call, [*seen, routine]) for call in callers)

    def _slice(self, end: ast.stmt, values: Sequence[ast.expr], unit: Unit) -> bool:
        """Mark what computes ``values`` before ``end``. Returns whether anything does."""
        key = end, values[0] if values else None
        if key in self._sliced:
            return True
        self._sliced.add(key)
        wanted = {name for value in values for name in self._reads(ast.walk(value))}
        inline = [
            node for value in values for node in ast.walk(value) if isinstance(node, ast.expr)
        ]
        found = any(map(self.ops.computes, inline))
        runs_model = any(map(self.ops.is_forward, inline))
        for statement, is_near in self._earlier(end):
            feeds = bool(wanted & self._writes(statement))
            if feeds:
                wanted |= self._reads(expressions(statement))
            forward = self._trains_model(statement) if feeds or is_near else None
            test = self.ops.computes if is_near else self.ops.is_sensitive
            is_data = isinstance(statement, Loop)  # What a loop runs over is the data.
            if forward or (feeds and not is_data and self.calls.does(statement, test)):
                self.marks.setdefault(statement, unit)
                found, runs_model = True, runs_model or bool(forward)
        found |= self._slice_attributes(end, wanted, unit)
        return found | (not runs_model and self._slice_callers(end, wanted, unit))

    def _slice_attributes(self, end: ast.stmt, wanted: set[str], unit: Unit) -> bool:
        """One method may leave on ``self`` what another turns into the loss."""
        program, found = self.program, False
        routine = program.routine(end)
        cls = program.class_of(routine)
        for name in sorted(n.partition(".")[2] for n in wanted if cls and "." in n):
            for store in program.attributes(name):
                statement, method = program.statement(store), program.routine(store)
                is_ours = cls and program.instance_of(store.value) in program.family(cls)
                is_stored = is_ours and isinstance(store.ctx, ast.Store) and method is not routine
                if is_stored and not self._is_setup(method) and not self._evaluates(store):
                    inputs = [n for n in expressions(statement) if program.parent(n) is statement]
                    found |= self._slice(statement, inputs, unit)
                    if self.calls.does(statement, self.ops.is_sensitive):
                        self.marks.setdefault(statement, unit)
        return found

    def _is_setup(self, routine: Routine) -> bool:
        is_constructor = getattr(routine, "name", "") == "__init__"
        return is_constructor or routine in map(self.program.routine, self.setups)

    def _slice_callers(self, end: ast.stmt, wanted: set[str], unit: Unit) -> bool:
        routine = self.program.routine(end)
        if not isinstance(routine, Function):
            return False
        found = []
        for call in self.calls.callers(routine):
            passed = self.calls.bind(call, routine)
            values = [value for parameter, value in passed.items() if parameter.arg in wanted]
            statement = self.program.statement(call)
            if any(
                self.ops.is_sensitive(n)
                for v in values
                for n in ast.walk(v)
                if isinstance(n, ast.expr)
            ):
                self.marks.setdefault(statement, unit)
            found.append(self._slice(statement, values, unit))
        return bool(found) and all(found) and not self.calls.is_handed_out(routine)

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
                if not self.setups.isdisjoint(calls(statement)):
                    return
                if not self.switch.is_off(statement):
                    yield statement, is_near

    def _variable(self, node: ast.AST) -> str | None:
        if isinstance(node, ast.Attribute) and self.program.instance_of(node.value):
            return f"self.{node.attr}"
        return (
            node.id if isinstance(node, ast.Name) and not self.program.instance_of(node) else None
        )

    def _reads(self, nodes: Iterator[ast.AST] | Sequence[ast.AST]) -> set[str]:
        """The variables that hold data. A callee, such as a model or a criterion, does not."""
        data = (n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Load))
        return {name for n in data if not self.program.call_of(n) and (name := self._variable(n))}

    def _writes(self, statement: ast.stmt) -> set[str]:
        written = [
            n for n in expressions(statement) if isinstance(getattr(n, "ctx", None), ast.Store)
        ]
        if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
            # A call made for its effect may fill its receiver, or a list that it is given.
            is_filled = self.calls.targets(call) and not self.calls.guessed.intersection([call])
            written += [receiver(call) or call, *(arguments(call) if is_filled else ())]
        names = set()
        for node in written:
            while isinstance(node, ast.Subscript | ast.Attribute) and not self._variable(node):
                node = node.value
            names.add(self._variable(node) or "")
        return names

    def _trains_model(self, statement: ast.stmt) -> ast.expr | None:
        node = self.calls.does(statement, self.ops.is_forward)
        is_evaluation = node and not self.ops.is_forward(node) and EVALUATES.search(last_name(node))
        return None if is_evaluation or self._interrupts(statement) else node

    def _evaluates(self, node: ast.AST) -> bool:
        routine = self.program.routine(node)
        withs = (outer for outer in self.program.ancestors(node) if isinstance(outer, ast.With))
        modes = [item.context_expr for outer in withs for item in outer.items]
        modes += getattr(routine, "decorator_list", [])
        is_named_so = EVALUATES.search(getattr(routine, "name", ""))
        return bool(is_named_so) or any(last_name(mode) in _NO_GRAD for mode in modes)

    def _mark_stray_forwards(self, unit: Unit, trainers: Collection[Routine]) -> None:
        """A forward pass with gradients on, in a function that trains, may feed a later loss."""
        for holder in self.ops.models.holders:
            call = self.program.call_of(holder)
            if call and self.program.routine(call) in trainers and not self._evaluates(call):
                statement = self.program.statement(call)
                is_in_loop = any(isinstance(n, Loop) for n in self.program.ancestors(call))
                is_backward = isinstance(statement, ast.With) and self._interrupts(statement)
                if is_in_loop and not is_backward and not self.switch.is_off(call):
                    self.marks.setdefault(statement, unit)

    def _mark_consumers(self) -> None:
        """apex also cast for code that merely looks at the model's fp16 outputs."""
        for routine in dict.fromkeys(map(self.program.routine, self.marks)):
            outputs: dict[str, Unit] = {}
            for statement in flatten(routine.body):
                used = [
                    outputs[n] for n in sorted(self._reads(expressions(statement)) & set(outputs))
                ]
                if used and statement not in self.marks and self._consumes(statement, outputs):
                    self.marks[statement] = used[0]
                is_number = any(
                    last_name(c) in ("item", "tolist", "numpy") for c in calls(statement)
                )
                unit = self.marks.get(statement) or (used[0] if used and not is_number else None)
                for name in self._writes(statement) if isinstance(statement, ast.Assign) else ():
                    outputs.pop(name, None)
                    outputs.update({name: unit} if unit else {})

    def _consumes(self, statement: ast.stmt, outputs: Collection[str]) -> bool:
        def is_output(node: ast.expr) -> bool:
            return self._variable(root(node)) in outputs and last_name(node) not in ("item", "size")

        if self._interrupts(statement) or self.switch.is_off(statement):
            return False
        for node in expressions(statement):
            if isinstance(node, ast.Call):
                operands = [*arguments(node), *filter(None, [receiver(node)])]
                is_sensitive = self.ops.is_sensitive(node) or self.calls.find(
                    node, self.ops.is_sensitive
                )
            else:
                operands = [n for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr)]
                is_sensitive = self.ops.is_sensitive(node)
            if any(map(is_output, operands)) and is_sensitive:
                return True
        return False

    def _cover(self, block: Sequence[ast.stmt]) -> Iterator[Region]:
        run: list[ast.stmt] = []
        for statement in block:
            inner = list(flatten([statement]))
            blocker = next(filter(None, map(self._interrupts, inner)), None)
            edits_weights = not self._has_mark(statement) and any(
                self.calls.does(s, _edits_weights) for s in inner if run
            )
            if not (blocker or edits_weights):
                run += [statement] if run or self._has_mark(statement) else []
                continue
            if statement in self.marks:
                raise Obstacle(
                    blocker or statement,
                    "this statement runs a forward pass and also computes or applies gradients, "
                    "and only the first may be under autocast",
                    "split it in two",
                )
            yield from self._region(run)
            run = []
            for nested in blocks(statement) if self._has_mark(statement) else ():
                yield from self._cover(nested)
        yield from self._region(run)

    def _has_mark(self, statement: ast.stmt) -> bool:
        return any(inner in self.marks for inner in flatten([statement]))

    def _region(self, run: list[ast.stmt]) -> Iterator[Region]:
        while run and not self._has_mark(run[-1]):
            run.pop()
        if len(run) == 1 and run[0] not in self.marks and not isinstance(run[0], ast.If):
            for nested in blocks(run[0]):
                yield from self._cover(nested)
        elif run:
            inner = list(flatten(run))
            marked = sorted((s for s in inner if s in self.marks), key=position)
            forwards = [s for s in inner if self.calls.does(s, self.ops.is_forward)]
            is_mixed = len(forwards) > 1 and any(
                self.calls.does(s, lambda n: last_name(n) in _NO_GRAD) for s in inner
            )
            yield Region(run, self.marks[marked[0]], is_mixed)

    def _interrupts(self, statement: ast.stmt) -> ast.expr | None:
        """What must not happen under autocast, which would cast it or keep stale weights."""
        own = (n for n in expressions(statement) if isinstance(n, ast.Yield | ast.YieldFrom))
        return next(own, None) or self.calls.does(statement, self._is_update)

    def _is_update(self, node: ast.expr) -> bool:
        if not isinstance(node, ast.Call):
            return False
        name = last_name(node)
        return (
            node in self.setups
            or name in ("backward", "scale_loss")
            or (name == "step" and not arguments(node))
            or self.program.qualified(node.func) == "torch.autograd.grad"
        )


def _edits_weights(node: ast.expr) -> bool:
    name = last_name(node)
    if isinstance(node, ast.Call):
        in_place = name.endswith("_") and last_name(receiver(node)) in (
            "data",
            "weight",
            "p",
            "param",
        )
        return in_place or name == "load_state_dict"
    return name == "data" and isinstance(getattr(node, "ctx", None), ast.Store)
