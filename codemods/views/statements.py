"""Execute statements, and both arms of every branch."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING

from codemods.program.scopes import Function, Try, bound_name
from codemods.views import conditions, containers, loops, objects, operations, tensors, writes
from codemods.views.hints import last_name
from codemods.views.state import RESULT, Frame, State, Variable, join
from codemods.views.values import OTHER, Class, Closure, Data, Items, Values, now, union, unknown

if TYPE_CHECKING:
    from codemods.views.run import Run


def execute(run: Run, frame: Frame, body: list[ast.stmt]) -> None:
    for statement in body:
        if not run.state.alive:
            return
        if frame.module is run.context.module:
            run.line = statement.lineno
        frame.began = now()
        run.steps += len(run.state.variables) // 16  # What a branch costs grows with the variables.
        _statement(run, frame, statement)


def _statement(run: Run, frame: Frame, node: ast.stmt) -> None:
    match node:
        # The commonest come first, and capture nothing: a pattern's captures are slow.
        case ast.Assign():
            values = _assigned(run, frame, node.targets, node.value)
            for target in node.targets:
                assign(run, frame, target, values, node.value)
        case ast.If():
            _if(run, frame, node)
        case ast.Expr():
            frame.discarded = node.value
            run.evaluate(frame, node.value)
        case ast.AnnAssign(target, _, ast.expr() as value):
            assign(run, frame, target, _assigned(run, frame, [target], value), value)
        case ast.AugAssign():
            _augment(run, frame, node)
        case ast.For() | ast.AsyncFor():
            loops.run_for(run, frame, node)
        case ast.While():
            loops.run_while(run, frame, node)
        case ast.With() | ast.AsyncWith():
            _with(run, frame, node)
        case ast.Match():
            _match(run, frame, node)
        case ast.Return(value):
            values = run.evaluate(frame, value) if value else ()
            run.state.variables[frame, RESULT] = values
            if len(run.stack) == 1:  # The caller is unknown.
                run.memory.use(values)
            _leave(run, frame.exits)
        case ast.Break() | ast.Continue() if run.loops:
            loop = run.loops[-1]
            _leave(run, loop.breaks if isinstance(node, ast.Break) else loop.continues)
        case ast.Raise() | ast.Assert():
            for child in ast.iter_child_nodes(node):
                assert isinstance(child, ast.expr)
                run.memory.use(run.evaluate(frame, child), tracked=False)
            if isinstance(node, ast.Raise):
                _leave(run, frame.raises)
        case ast.Global(names) | ast.Nonlocal(names):
            frame.foreign.update(names)
        case _ if isinstance(node, Try):
            _try(run, frame, node)
        case _:
            _define(run, frame, node)


def _define(run: Run, frame: Frame, node: ast.stmt) -> None:
    variables = run.state.variables
    if isinstance(node, Function):
        frame.captured = True
        variables[frame, node.name] = (Closure(frame.module, node, frame),)
    elif isinstance(node, ast.ClassDef):
        variables[frame, node.name] = (Class(frame.module, node),)
    elif isinstance(node, ast.Import | ast.ImportFrom):
        for name in filter(None, map(bound_name, node.names)):
            variables[frame, name] = run.symbols.bound(frame.module, node, name)


def _leave(run: Run, destination: list[State]) -> None:
    destination.append(run.state.copy())
    run.state.alive = False


def _assigned(run: Run, frame: Frame, targets: list[ast.expr], value: ast.expr) -> Values:
    is_map = isinstance(value, ast.Call) and last_name(value.func) == "map"
    if (is_map or isinstance(value, ast.GeneratorExp)) and isinstance(targets[0], ast.Name):
        run.memory.keep(run.memory.mentioned(frame, value))  # It reads them only when consumed.
    return run.evaluate(frame, value)


def assign(run: Run, frame: Frame, target: ast.expr, values: Values, source: ast.expr) -> None:
    """Bind ``values``, which the expression ``source`` gave, to any kind of target."""
    match target:
        case ast.Name():
            variable: Variable = frame, target.id
            if target.id in frame.foreign:
                variable = run.variable(frame, target.id) or variable
                run.memory.keep(values)
            run.state.variables[variable] = run.memory.bounded(values)
        case ast.Tuple(elements) | ast.List(elements):
            parts = containers.unpack(run, frame, values, source, elements)
            sources = source.elts if isinstance(source, ast.Tuple) else []
            for index, (element, part) in enumerate(zip(elements, parts, strict=True)):
                inner = sources[index] if len(sources) == len(elements) else element
                assign(run, frame, element, part, inner)
        case ast.Starred(inner):
            assign(run, frame, inner, values, source)
        case ast.Attribute(owner, "requires_grad"):
            tensors.set_requires_grad(run, frame, owner, run.evaluate(frame, owner), values)
        case ast.Attribute(owner, name):
            objects.store(run, run.evaluate(frame, owner), name, values)
        case ast.Subscript(owner, index):
            owners = run.evaluate(frame, owner)
            run.memory.use(run.evaluate(frame, index), tracked=False)
            _store_item(run, frame, target, owners, values)


def _store_item(run: Run, frame: Frame, target: ast.Subscript, owners: Values, new: Values) -> None:
    for owner in owners:
        if isinstance(owner, Items):
            containers.store(run, owner, target, new)
        elif not tensors.is_array(owner):
            run.memory.keep(new)
    if not conditions.is_text(target.slice):
        writes.perform(run, frame, owners, writes.Step(target, target.value, "setitem", new))


def _augment(run: Run, frame: Frame, node: ast.AugAssign) -> None:
    target, operation = node.target, operations.OPERATORS[type(node.op)][0]
    owners: Values = ()
    if isinstance(target, ast.Subscript) and not conditions.is_text(target.slice):
        owners = run.evaluate(frame, target.value)
        run.memory.use(run.evaluate(frame, target.slice), tracked=False)
        held = tuple(owner for owner in owners if isinstance(owner, Items))
        old = union(containers.index(held, target.slice), (o for o in owners if o not in held))
    else:
        old = run.evaluate(frame, target)
    operands = run.evaluate(frame, node.value)
    # Whatever takes a string or a list in place is no tensor, and `@=` makes a new one.
    is_write = operation != "matmul" and not all(map(containers.is_sequence, operands))
    changed = tuple(value for value in old if is_write and isinstance(value, Data))
    others = tuple(value for value in old if value not in changed)
    if changed:
        writes.perform(run, frame, old, writes.Step(node, target, operation, operands))
    for value in others:
        if isinstance(value, Items) and value.type is list:
            containers.extend(run, value, containers.elements(run, frame, operands, node.value))
    others = tuple(v for v in others if not (isinstance(v, Items) and v.type is list))
    if others and not isinstance(target, ast.Subscript):
        current = run.evaluate(frame, target)
        kept = tuple(value for value in current if value not in others)
        result = tensors.arithmetic(run, operation, others, operands)
        assign(run, frame, target, union(kept, result), node.value)


def _if(run: Run, frame: Frame, node: ast.If) -> None:
    ends = []
    while True:  # A long chain of `elif` would overflow the stack.
        taken, skipped = conditions.branch(run, frame, node.test)
        run.state = taken
        execute(run, frame, node.body)
        ends.append(run.state)
        run.state = skipped
        if not (skipped.alive and len(node.orelse) == 1 and isinstance(node.orelse[0], ast.If)):
            break
        node = node.orelse[0]
    execute(run, frame, node.orelse)
    run.state = join(run.state, ends)


def _with(run: Run, frame: Frame, node: ast.With | ast.AsyncWith) -> None:
    mode = None
    for item in node.items:
        own = conditions.grad_mode(run, frame, item.context_expr)
        if own is None:
            run.evaluate(frame, item.context_expr)
        else:
            mode = own
        if item.optional_vars:
            assign(run, frame, item.optional_vars, unknown(), item.optional_vars)
    with run.grad_mode(mode):
        execute(run, frame, node.body)


def _try(run: Run, frame: Frame, node: Try) -> None:
    exits, raises = len(frame.exits), len(frame.raises)
    failures = [run.state.copy()]
    for statement in node.body:
        execute(run, frame, [statement])
        failures.append(run.state.copy())
    execute(run, frame, node.orelse)
    ends = [run.state]
    early = [state.copy() for state in (*frame.exits[exits:], *frame.raises[raises:])]
    failed = join(failures[0], [*failures[1:], *early])
    for handler in node.handlers:
        run.state = failed.copy()
        if handler.name:
            run.state.variables[frame, handler.name] = (OTHER,)
        execute(run, frame, handler.body)
        ends.append(run.state)
        if not isinstance(node, ast.Try):  # One `except*` clause may run after another.
            failed = join(failed, [run.state.copy(), *map(State.copy, frame.raises[raises:])])
    if node.finalbody:  # It runs on the ways out too, which do not go on to the next statement.
        run.state = failed
        execute(run, frame, node.finalbody)
    run.state = join(ends[0], ends[1:])
    execute(run, frame, node.finalbody)


def _match(run: Run, frame: Frame, node: ast.Match) -> None:
    run.memory.keep(run.evaluate(frame, node.subject))
    start, ends = run.state, []
    for case in node.cases:
        run.state = start.copy()
        for name in filter(None, map(bound_name, ast.walk(case.pattern))):
            run.state.variables[frame, name] = unknown()
        if case.guard:
            run.memory.use(run.evaluate(frame, case.guard), tracked=False)
        execute(run, frame, case.body)
        ends.append(run.state)
    run.state = join(start, ends)
