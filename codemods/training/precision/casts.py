"""Find the statements that need autocast.

apex cast the whole process. Autocast goes around the span of each backward pass, around each other
statement that runs a module, and around all that a float16 result flows into. These statements are
those of the *drivers*, which set up or run backward or call what does, and of the functions that
evaluate. A call of any other function is cast as a whole.
"""

from __future__ import annotations

import ast
from collections.abc import Container, Iterator, Sequence
from functools import cache, cached_property, partial

from codemods.program.calls import Code
from codemods.program.liveness import live_functions
from codemods.program.program import Routine, closure
from codemods.program.scopes import Function
from codemods.program.syntax import (
    arguments,
    blocks,
    expressions,
    flatten,
    is_pure,
    is_store,
    last_name,
    parts,
    receiver,
)
from codemods.torch_api import libraries, precision
from codemods.training.precision.activity import Activity
from codemods.training.precision.amp_runs import AmpRuns
from codemods.training.precision.half_values import HalfValues, halved_by_hand, oversized_fills
from codemods.training.precision.iterations import Iterations
from codemods.training.precision.operations import Operations
from codemods.training.precision.setups import Backward
from codemods.training.precision.spans import find_span


def is_backward(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and last_name(node) == "backward"


class Casts:
    """Where mixed precision is being added, evaluation stays in float32."""

    def __init__(self, ops: Operations, runs: AmpRuns, backwards: Sequence[Backward]) -> None:
        self.ops, self.runs, self.calls, self.program = ops, runs, ops.calls, ops.program
        self.backwards, self.training_only = backwards, runs.is_added
        self._passes = {backward.statement: backward for backward in backwards}
        self._events = dict.fromkeys([*(s.call for s in runs.setups), *(b.call for b in backwards)])
        self.drivers = dict.fromkeys(self.calls.above(self._events))
        named = filter(None, map(self.program.call_of, self.program.attributes("step")))
        steps = [call for call in named if ops.effects.is_step(call)]
        self.steps = [step for step in steps if self.program.routine(step) in self.drivers]
        self._stepping = {*self.drivers, *self.calls.above(steps)}
        self.is_in_iteration = Iterations(self.calls, [b.call for b in backwards], []).contains
        self.live = dict.fromkeys(live_functions(self.program, self.drivers))
        self.is_in_module = cache(self._is_in_module)
        self.interrupts = cache(self._interrupts)
        spans = (s for b in backwards for s in find_span(b, ops, self.interrupts))
        self.span = dict.fromkeys(s for s in flatten(spans) if not self._is_exempt(s))
        #: The routines whose statements are marked.
        self.hosts = dict(self.drivers)
        self.activity = Activity(runs, self.hosts, {})
        #: Each statement that needs autocast, with the expressions that are the reason.
        self.marks: dict[ast.stmt, list[ast.expr]] = {statement: [] for statement in self.span}
        #: The float16 operands of operations that no block can hold.
        self.uncovered: list[ast.expr] = []

    def mark_the_rest(self) -> None:
        """Beyond the spans. This follows values through the whole program, which takes time."""
        ops, backwards = self.ops, self.backwards
        #: Where the code itself makes float16 data.
        self.by_hand = [
            n for n in halved_by_hand(ops) if self.is_alive(n) and not self.runs.is_off(n)
        ]
        self.fills = list(oversized_fills(ops, [*self.drivers, *self.live]))
        self._mark_modules()
        if not self.training_only:
            self._enter_evaluations()
        self.half = HalfValues(ops, self.by_hand, [backward.loss for backward in backwards])
        size = -1
        while size != (size := len(self.marks)):
            self.half.add(node for node in self._cast_code() if ops.may_lower(node))
            self._mark_consumers()

    def is_alive(self, node: ast.AST) -> bool:
        routine = self.program.routine(node)
        return routine in self.live or routine in self.drivers

    # What is cast

    def _is_in_module(self, routine: Routine) -> bool:
        """Whether it is a ``forward``, or is called from one."""
        above = self.calls.above(routine.body[:1])
        return any(isinstance(f, Function) and f.name == "forward" for f in above)

    def _marked_nodes(self) -> list[ast.expr]:
        return [node for statement in self.marks for node in self._cast_parts(statement)]

    def _cast_code(self) -> list[ast.expr]:
        """The marked code and its helpers. Of the modules, only those in which a dtype matters."""
        calls, marked = self.calls, self._marked_nodes()

        def helpers(nodes: Sequence[ast.expr]) -> Iterator[Code]:
            return (f for n in nodes if not self.ops.models.callee(n) for f in calls.may_run(n))

        called = closure([*helpers(marked), *self._sensitive], lambda f: helpers(calls.body(f)))
        return [*marked, *(node for code in called for node in calls.body(code))]

    @cached_property
    def _sensitive(self) -> list[Function]:
        """The code of modules that has a special operation, or leaves a value for the hosts."""
        program, calls = self.program, self.calls
        names = {*precision.FLOAT_UNDER_APEX, *precision.WRITES, "einsum", "numpy"}
        found: list[ast.AST] = [node for name in sorted(names) for node in program.attributes(name)]
        found += (value for _, value, _ in self.fills)
        nodes = [node for host in self.hosts for node in calls.body(host)]
        nodes += (
            n for _, call in self._helper_calls for f in calls.may_run(call) for n in calls.body(f)
        )
        read = {n.attr for n in nodes if isinstance(n, ast.Attribute)} - libraries.HARMLESS_METHODS
        stores = (
            n for f in self.live if f.name != "__init__" for n in calls.body(f) if is_store(n)
        )
        found += (node for node in stores if isinstance(node, ast.Attribute) and node.attr in read)
        above = self.live if self.training_only else calls.above(filter(self.is_alive, found))
        functions = (f for f in above if isinstance(f, Function) and f not in self.hosts)
        return [f for f in functions if f.name != "__init__" and self.is_in_module(f)]

    def may_be_cast(self, node: ast.AST) -> bool:
        """Any function may be reached by a route that cannot be seen."""
        if self.program.routine(node) in self.drivers:
            return self.program.statement(node) in self.marks
        return self.is_alive(node) and not self.runs.is_off(node)

    @cached_property
    def code_that_may_be_cast(self) -> list[ast.expr]:
        routines = dict.fromkeys([*self.drivers, *self.live])
        nodes = (node for routine in routines for node in self.calls.body(routine))
        return [node for node in nodes if isinstance(node, ast.Call) and self.may_be_cast(node)]

    def _cast_parts(self, statement: ast.stmt) -> Sequence[ast.expr]:
        if self.interrupts(statement):
            return [node for value in self.hoisted(statement) or () for node in parts(value)]
        return expressions(statement)

    def _interrupts(self, statement: ast.stmt) -> bool:
        """Whether it holds what autocast must not cast, or what would outlive the block."""
        nodes = (node for inner in flatten([statement]) for node in expressions(inner))
        return not isinstance(statement, Function) and any(map(self._is_event, nodes))

    def _is_event(self, node: ast.expr) -> bool:
        if not isinstance(node, ast.Call):
            return isinstance(node, ast.Yield | ast.YieldFrom)
        if node in self._events or is_backward(node) or self.ops.effects.is_step(node):
            return True
        return not self._stepping.isdisjoint(self.calls.targets(node))

    def hoisted(self, statement: ast.stmt) -> list[ast.expr] | None:
        """The arguments that go under autocast ahead of an interruption. None if that fails."""
        value = getattr(statement, "value", None)
        if statement in self._passes:
            values = [self._passes[statement].loss]
        elif isinstance(value, ast.Call):
            values = [node for node in arguments(value) if not isinstance(node, ast.Starred)]
        else:
            values = [value.value] if isinstance(value, ast.Yield) and value.value else []
        reasons, contains = self.marks[statement], self.program.contains
        found = [v for v in values if any(contains(v, node) for node in reasons)]
        is_complete = all(any(contains(v, node) for v in found) for node in reasons)
        is_safe = all(value in found or is_pure(value) for value in values) and not any(
            self._is_event(node) for value in found for node in parts(value)
        )
        return found if is_complete and is_safe else None

    # Marking

    def _is_exempt(self, statement: ast.stmt) -> bool:
        around = (
            n for n in (statement, *self.program.ancestors(statement)) if isinstance(n, ast.With)
        )
        managers = (item.context_expr for block in around for item in block.items)
        return "disable_casts" in map(last_name, managers) or self.runs.is_off(statement)

    def _can_mark(self, statement: ast.stmt) -> bool:
        is_header = blocks(statement) and statement not in self._passes
        if self.interrupts(statement):
            return not is_header
        # Autocast keeps its copies of the weights until the outermost block ends.
        return statement in self.span or not self.calls.does(statement, self._events.__contains__)

    def _mark_modules(self) -> None:
        self.activity = Activity(self.runs, self.hosts, {})
        self._candidates = {
            statement: list(filter(self._runs_here, expressions(statement)))
            for routine in self.hosts
            for statement in flatten(routine.body)
            if self.activity.may_be_on(statement) and not self._is_exempt(statement)
        }
        self.marks = {statement: [] for statement in self.span}
        for statement, nodes in self._candidates.items():
            if statement in self._passes:
                test = self.ops.may_need_autocast
            elif self.training_only and not self._hands_on_loss(statement):
                continue
            else:
                is_training = self.is_in_iteration(statement)
                test = self.ops.may_lower if is_training else self.ops.runs_module
            reasons = [n for n in nodes if not self._is_entered(n) and self.calls.find(n, test)]
            if reasons and self._can_mark(statement):
                self.marks[statement] = reasons

    def _hands_on_loss(self, statement: ast.stmt) -> bool:
        return self.is_in_iteration(statement) and self.interrupts(statement)

    def _is_entered(self, node: ast.expr) -> bool:
        """Whether it calls only functions that get blocks of their own, or builds an object."""
        targets = self.calls.targets(node) if isinstance(node, ast.Call) else []
        others = (f for f in targets if f not in self.hosts and f.name != "__init__")
        bodies = (inner for function in others for inner in self.calls.body(function))
        is_any = any(f in self.hosts or f.name == "__init__" for f in targets)
        return is_any and not any(self.calls.find(n, self.ops.runs_module) for n in bodies)

    def _runs_here(self, node: ast.expr) -> bool:
        """Whether it computes when its statement runs, other than by an interruption."""
        program = self.program
        if isinstance(node, ast.Name | ast.Constant) or self._is_event(node):
            return False
        functions = (outer for outer in program.ancestors(node) if isinstance(outer, ast.Lambda))
        if any(not program.call_around(function) for function in functions):
            return False
        if isinstance(node, ast.Attribute) and program.resolve(node):
            return False
        name = self.calls.library(node) if isinstance(node, ast.Call) else ""
        if isinstance(node, ast.Call) and last_name(node) in libraries.MODULE_METHODS:
            return bool(self.calls.targets(node)) and not self.ops.models.owns(receiver(node))
        return not (name.startswith(("apex.amp.", "amp_shim.")) or self.runs.is_off(node))

    def _enter_evaluations(self) -> None:
        """A function that evaluates gets its own block, unless it also runs inside another."""
        while more := [f for f in self._evaluations() if self._is_new(f)]:
            self.hosts |= dict.fromkeys(more)
            self._mark_modules()
        nested = (f for f in self.hosts if not self._keeps_its_blocks(f))
        if inner := [f for f in nested if self._is_called_from(self.marks, f)]:
            self.hosts = {host: None for host in self.hosts if host not in inner}
            self._mark_modules()

    def _is_new(self, function: Routine) -> bool:
        return function not in self.hosts and not self.is_in_module(function)

    def _keeps_its_blocks(self, host: Routine) -> bool:
        is_generator = isinstance(host, Function) and self.calls.is_generator(host)
        return is_generator or host in self.drivers or self._is_of_trainer(host)

    def _is_of_trainer(self, routine: Routine) -> bool:
        """The methods of the object that sets up know whether mixed precision is on."""
        program = self.program
        owners = (program.class_of(program.routine(setup.call)) for setup in self.runs.setups)
        return any(program.class_of(routine) in program.family(cls) for cls in owners if cls)

    def _is_called_from(self, statements: Container[ast.stmt], routine: Routine) -> bool:
        above = (f for f in self.calls.above(routine.body[:1]) if isinstance(f, Function))
        sites = (call for function in above for call in self.calls.callers(function))
        return any(self.program.statement(call) in statements for call in sites)

    def _evaluations(self) -> Iterator[Function]:
        program, ops, calls = self.program, self.ops, self.calls
        is_inside = partial(self._is_called_from, self.span)
        for statement in self._candidates:
            is_driver = program.routine(statement) in self.drivers
            for call in (node for node in expressions(statement) if isinstance(node, ast.Call)):
                if ops.models.callee(call) or not calls.find(call, ops.runs_module):
                    continue
                for function in calls.targets(call):
                    is_sure = not (calls.is_guess(call) or calls.escapes(function))
                    is_outer = is_sure and (is_driver or not program.loops(call))
                    is_own = (is_outer or self._is_of_trainer(function)) and not is_inside(function)
                    is_apart = calls.is_generator(function) or self.interrupts(statement)
                    if (is_apart or is_own) and function.name != "__init__":
                        yield function
        # These are only called by code that cannot be seen.
        for routine in dict.fromkeys(map(program.routine, ops.models.flow.holders)):
            if routine in self.live and self._is_new(routine) and not is_inside(routine):
                for f in calls.above(n for n in calls.body(routine) if ops.runs_model(n)):
                    is_unseen = f in self.live and (calls.escapes(f) or not calls.callers(f))
                    if is_unseen and isinstance(f, Function):
                        yield f

    def _mark_consumers(self) -> None:
        program = self.program
        self.uncovered = []
        for node, use in self.half.uses():
            routine, statement = program.routine(use), program.statement(use)
            if routine not in self.hosts and self.is_in_module(routine):
                continue
            if not self.half.needs_autocast(node, use) or self.runs.is_off(use):
                continue
            if routine in self.hosts:
                leading = [(statement, use)] if use in self._candidates.get(statement, ()) else []
            else:
                above = set(self.calls.above([use]))
                leading = [
                    p for p in self._helper_calls if not above.isdisjoint(self.calls.may_run(p[1]))
                ]
            leading = [(caller, reason) for caller, reason in leading if self._can_mark(caller)]
            for caller, reason in leading:
                if reason not in self.marks.setdefault(caller, []):
                    self.marks[caller].append(reason)
            is_callback = (
                routine in self.live and routine not in self.hosts and self.calls.escapes(routine)
            )
            if is_callback and not leading and self.ops.name(use) in precision.CAST_BY_AUTOCAST:
                self.uncovered.append(node)

    @cached_property
    def _helper_calls(self) -> list[tuple[ast.stmt, ast.expr]]:
        return [
            (statement, node)
            for statement, nodes in self._candidates.items()
            for node in nodes
            if self.calls.may_run(node) and not self._is_entered(node)
        ]
