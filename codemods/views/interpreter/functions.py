"""Enter the project's own functions, autograd Functions among them."""

from __future__ import annotations

import ast

from codemods.program.call_sites import is_wrapped
from codemods.program.program import methods
from codemods.program.syntax import last_name
from codemods.views import grad_mode, hints
from codemods.views.data import Cut, Data, Grad, Kind, Link, Origin, now
from codemods.views.interpreter.run import Run
from codemods.views.operations import tensors
from codemods.views.state import RESULT
from codemods.views.values import (
    NONE,
    NUMBER,
    Arguments,
    Call,
    Closure,
    Frame,
    Items,
    Value,
    Values,
    data_in,
    is_number,
    transform,
    union,
    unknown,
)


def enter(run: Run, callee: Closure, arguments: Arguments | None) -> Values:
    """Execute a function. With no ``arguments``, as any caller might."""
    node = callee.node
    frame = Frame(node, callee.frame)
    _bind(run, frame, callee, arguments)
    statement, grad_on = run.statement, run.state.grad_on
    mode = grad_mode.of_function(run.program, node)
    run.state.grad_on = grad_on if mode is None else mode
    run.stack.append(frame)
    if isinstance(node, ast.Lambda):
        run.state.variables[frame, RESULT] = run.evaluate(frame, node.body)
    else:
        run.execute(frame, node.body)
    run.stack.pop()
    run.statement, run.state.grad_on = statement, run.state.grad_on if mode is None else grad_on
    result = run.state.variables.pop((frame, RESULT), ())
    if not frame.captured:
        run.state.variables = {k: v for k, v in run.state.variables.items() if k[0] is not frame}
    if not isinstance(node, ast.Lambda) and is_wrapped(node):
        run.keep(result)  # The decorator may be a cache.
    if frame.yielded:
        return (Items(rest=frame.yielded, ordered=False),)
    return run.bounded(result) or unknown()


def apply(run: Run, call: Call, cls: ast.ClassDef) -> Values:
    """Call a custom Function. Autograd forbids writes to the views and inputs that it returns."""
    lineage, arguments, began = run.program.lineage(cls), call.arguments, now()
    forwards = methods(lineage, "forward")
    if not forwards or not run.may_enter(forwards[0]):
        return tensors.compute(run, "apply", arguments.values)
    context = [] if methods(lineage, "setup_context") else [unknown()]
    given = Arguments([*context, *arguments.positional], arguments.keywords, arguments.spread)
    result = enter(run, Closure(forwards[0]), given)
    if "mark_dirty" in map(last_name, ast.walk(forwards[0])):
        return transform(result, lambda data: data._replace(cuts=()))
    cut = Cut(Origin.FUNCTION, call.node, f"{cls.name}.apply")
    return outputs(run, result, arguments, cut, began)


def outputs(run: Run, result: Values, arguments: Arguments, cut: Cut, began: int) -> Values:
    """What autograd makes of the ``result`` of a forward that ran from ``began``."""
    inputs = data_in(arguments.values)
    storages = {data.storage for data in inputs}
    grad = max(map(run.grad, inputs), default=Grad.NO) if run.state.grad_on else Grad.NO

    def is_view(data: Data) -> bool:
        is_input = data.storage in storages and data.link is Link.GRAPH and not data.access_path
        return is_input or data.is_view or any(inner.time > began for inner in data.cuts)

    def output(value: Value, always_view: bool) -> Value:
        if isinstance(value, Items):
            return value._replace(head=tuple(map(group, value.head)), rest=group(value.rest))
        if not isinstance(value, Data):
            return value
        earlier = tuple(inner for inner in value.cuts if inner.time < began)
        data = value._replace(cuts=earlier, grad=max(grad, value.grad), link=Link.GRAPH)
        if not always_view or grad is Grad.NO:
            return data
        return tensors.restrict(run, data._replace(kind=Kind.TENSOR), cut)

    def group(values: Values) -> Values:
        # A Function that returns its input only on some paths has, as a rule, a flag for that.
        always_view = all(is_view(value) for value in values if isinstance(value, Data))
        return tuple(output(value, always_view) for value in values)

    return group(result)


def _bind(run: Run, frame: Frame, callee: Closure, arguments: Arguments | None) -> None:
    signature, given = callee.node.args, arguments or Arguments()
    names = [*signature.posonlyargs, *signature.args]
    positional = [callee.bound, *given.positional] if callee.bound else given.positional
    defaults: dict[ast.arg, ast.expr | None] = {
        **dict(zip(names[::-1], signature.defaults[::-1], strict=False)),
        **dict(zip(signature.kwonlyargs, signature.kw_defaults, strict=True)),
    }
    values = dict(zip(names, positional, strict=False))
    keywords = dict(given.keywords)
    for parameter in (*names[len(positional) :], *signature.kwonlyargs):
        default = defaults.get(parameter)
        fallback = run.evaluate(frame, default) if isinstance(default, ast.Constant) else ()
        if parameter.arg in keywords:
            values[parameter] = keywords.pop(parameter.arg)
        elif arguments is not None and fallback and not given.spread:
            values[parameter] = fallback
        else:
            values[parameter] = union(given.spread, _any_argument(callee, parameter, fallback))
    others = union(given.spread, unknown() if arguments is None else ())
    if signature.vararg:
        values[signature.vararg] = (Items(tuple(positional[len(names) :]), others, ordered=False),)
    if signature.kwarg:
        rest = union(*keywords.values(), others)
        values[signature.kwarg] = (Items(rest=rest, type=dict, ordered=False, identity=now()),)
    for parameter, value in values.items():
        run.state.variables[frame, parameter.arg] = _annotated(parameter, value)


def _any_argument(callee: Closure, parameter: ast.arg, default: Values) -> Values:
    """A constructor's options are taken to keep the type of their defaults."""
    if getattr(callee.node, "name", "") == "__init__" and is_number(default):
        return union(default, (NUMBER,))
    return union([hints.declared(parameter.annotation)], (v for v in default if v != NONE))


def _annotated(parameter: ast.arg, values: Values) -> Values:
    """Add what an annotation says to values of unknown type."""
    if parameter.annotation is None:
        return values
    declared = hints.declared(parameter.annotation)

    def refine(value: Data) -> Values:
        return (value._replace(kind=declared.kind) if isinstance(declared, Data) else declared,)

    return union(
        *(refine(v) if isinstance(v, Data) and v.kind is Kind.UNKNOWN else (v,) for v in values)
    )
