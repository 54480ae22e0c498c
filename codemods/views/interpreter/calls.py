"""Work out what a call calls, and hand it to the code that models that."""

from __future__ import annotations

import ast

from codemods.program.scopes import Function
from codemods.program.syntax import last_name
from codemods.torch_api import inplace
from codemods.views import inplace_flags
from codemods.views.data import Cut, Data, Leaf, Origin, Write, now
from codemods.views.interpreter import conditions, functions, names, objects
from codemods.views.interpreter.run import Run, SkippedCall
from codemods.views.operations import (
    containers,
    layers,
    opaque_calls,
    python_calls,
    tensors,
    torch_calls,
    writes,
)
from codemods.views.values import (
    NONE,
    OTHER,
    TEXT,
    Apply,
    Arguments,
    Call,
    Closure,
    Frame,
    Instance,
    Items,
    Layer,
    Library,
    Plain,
    Value,
    Values,
    data_in,
    is_false,
    transform,
    union,
    unknown,
)

_SAME_MODULE = ("to", "cuda", "cpu", "float", "half", "double", "bfloat16", "train", "eval")
_MODELLED = (Data, Items, Plain, Layer)


def evaluate(run: Run, frame: Frame, node: ast.Call) -> Values:
    func = node.func
    if not isinstance(func, ast.Attribute):
        return _call(run, frame, node, run.evaluate(frame, func))
    if callees := names.resolve(run, frame, func):
        return _call(run, frame, node, callees)
    if isinstance(func.value, ast.Call) and last_name(func.value) == "super":
        return _call(run, frame, node, _inherited(run, frame, func))
    if func.attr == "step" and run.ran_backward:  # An optimizer's, a scaler's or a scheduler's.
        for cut in run.parameter_cuts:
            cut.stepped = True
    owners = tuple(owner for owner in run.evaluate(frame, func.value) if owner != NONE)
    if not any(_has_model(owner, func.attr) for owner in owners):
        return _call(run, frame, node, objects.attribute(run, func, owners, func.attr))
    call = Call(frame, node, _arguments(run, frame, node, None))
    data = tuple(owner for owner in owners if type(owner) is Data)
    found = [_method(run, call, owner, func.attr) for owner in owners if type(owner) is not Data]
    if data:
        result = torch_calls.method(run, call, func.value, data, func.attr)
        found.append(opaque_calls.result(run, call, data) if result is None else result)
    return union(*found)


def invoke(run: Run, call: Call, callees: Values) -> Values:
    return union(*[_invoke(run, call, callee) for callee in callees if callee != NONE]) or unknown()


def _call(run: Run, frame: Frame, node: ast.Call, callees: Values) -> Values:
    """Call with each argument that holds a piece watched for what the callee writes to it."""
    if {*map(type, callees)} <= {Library}:
        return invoke(run, Call(frame, node, _arguments(run, frame, node, None)), callees)
    opened: list[Write] = []
    call = Call(frame, node, _arguments(run, frame, node, opened))
    depth = len(run.open_arguments)
    run.open_arguments += opened
    result = invoke(run, call, callees)
    del run.open_arguments[depth:]
    for write in opened:
        if write.targets:
            writes.rebind(run, frame, write)
    idle = {write for write in opened if not write.targets}
    return transform(result, lambda data: data._replace(sees=data.sees - idle)) if idle else result


def _arguments(run: Run, frame: Frame, node: ast.Call, opened: list[Write] | None) -> Arguments:
    positional: list[Values] = []
    keywords: dict[str, Values] = {}
    spread: Values = ()
    for argument in node.args:
        values = _argument(run, frame, argument, opened)
        if isinstance(argument, ast.Starred):
            items = containers.iterate(run, values, argument.value)
        elif spread:
            items = Items((values,))
        else:
            positional.append(values)
            continue
        if spread:
            spread = union(spread, containers.anywhere(items))
        else:
            positional += items.head
            spread = containers.anywhere(items._replace(head=()))
    for keyword in node.keywords:
        values = _argument(run, frame, keyword.value, opened)
        if keyword.arg:
            keywords[keyword.arg] = values
        else:
            held = (containers.anywhere(v) if isinstance(v, Items) else (v,) for v in values)
            spread = union(spread, *held)
    return Arguments(positional, keywords, spread)


def _argument(run: Run, frame: Frame, node: ast.expr, opened: list[Write] | None) -> Values:
    values = run.evaluate(frame, node)
    if opened is None or not (node in run.watched or run.matters(values)):
        return values
    write = writes.open_argument(run, frame, node, values)
    opened.append(write)
    return transform(values, lambda data: data._replace(sees=data.sees | {write}))


def _invoke(run: Run, call: Call, callee: Value) -> Values:
    if isinstance(callee, Library):
        return _library(run, call, callee.name)
    values = call.arguments.values
    follow = call.follow or call.node in run.context.followed or run.matters(values)
    match callee:
        case ast.ClassDef():
            run.keep(values)
            return (Instance(callee, call.arguments),)
        case Apply(cls):
            return functions.apply(run, call, cls)
        case Layer():
            return _hooked(run, call, callee, _layer(run, call, callee))
        case Instance() if (
            follow or callee.hooked or not run.context.followed.isdisjoint(callee.cls.body)
        ):
            method = objects.member(run, callee, "__call__")
            method = method or objects.member(run, callee, "forward")
            return _hooked(run, call, callee, invoke(run, call, method or unknown()))
        case Closure(node=node) if run.may_enter(node) and (
            follow or _is_wanted(run, call, callee)
        ):
            return functions.enter(run, callee, call.arguments)
        case Closure() if follow:  # It is too deep to enter, and may keep or return its arguments.
            run.keep(call.arguments.values)
            return unknown()
        case Closure(frame=Frame() as top, node=node) if run.state.written:
            run.use(data_in(run.mentioned(top, node)), tracked=False)  # Globals.
    result = opaque_calls.result(run, call, ())
    if isinstance(callee, Instance | Closure):
        code = callee.cls if isinstance(callee, Instance) else callee.node
        given = [data.storage for data in data_in(values)]
        run.skipped += [SkippedCall(call.node, code, d.storage, given) for d in data_in(result)]
    return result


def _is_wanted(run: Run, call: Call, callee: Closure) -> bool:
    """Whether to enter a function that is handed no piece."""
    if callee.frame is not None and not isinstance(callee.frame.node, ast.Module):
        return True  # A nested function reads our variables.
    if run.state.grad_on and any(d.leaf is Leaf.YES for d in data_in(call.arguments.values)):
        return True
    # A constructor's helpers make its layers.
    is_helper = callee.bound or run.program.module(callee.node) is run.program.module(call.node)
    constructs = any(getattr(frame.node, "name", "") == "__init__" for frame in run.stack[:1])
    return callee.node in run.context.followed or bool(constructs and is_helper)


def _layer(run: Run, call: Call, layer: Layer) -> Values:
    if layer.name.lower() in inplace.LAYER_FUNCTIONS and run.matters(call.arguments.values):
        switched_on = run.program.cached(inplace_flags.switched_on, run.context.module)
        layer.inplace |= not switched_on.isdisjoint((layer.name, last_name(call.node), "Module"))
    if layer.name != "Sequential":
        return layers.forward(run, call, layer)
    values = call.arguments.get(0, "input")
    for child in layer.children:
        # A finding belongs to the argument, which `call.first` no longer is after one layer.
        values = invoke(run, call._replace(arguments=Arguments([values]), direct=False), child)
    return values


def _library(run: Run, call: Call, dotted: str) -> Values:
    name, arguments = dotted.rpartition(".")[2], call.arguments
    if dotted == "builtins.map" and call.direct and len(arguments.positional) > 1:
        return _map(run, call)
    if not dotted.startswith(("torch.", "einops.")):
        result = python_calls.function(run, call, dotted)
        return opaque_calls.result(run, call, ()) if result is None else result
    if name == "set_grad_enabled" and isinstance(run.program.parent(call.node), ast.Expr):
        run.state.grad_on = conditions.grad_mode_of(run, call.frame, call.node) is not False
        return (OTHER,)
    if name == "checkpoint" and arguments.positional:
        return _checkpoint(run, call)
    if dotted in ("torch.compile", "torch.jit.script"):
        return arguments.get(0) or unknown()
    if dotted.startswith("torch.nn.") and name[0].isupper() and name != "Parameter":
        return layers.construct(run, call, name)
    if name[0].isupper() and not name.endswith(("Tensor", "Parameter", "Variable")):
        return opaque_calls.result(run, call, ())
    return torch_calls.function(run, call, dotted)


def _map(run: Run, call: Call) -> Values:
    (callees, *iterables), nodes = call.arguments.positional, call.node.args[1:]
    if any(isinstance(node, ast.Starred) for node in call.node.args):
        return opaque_calls.result(run, call, ())

    def apply(rows: Values) -> Values:
        each = (Arguments(row.head) for row in rows if isinstance(row, Items))
        return union(*(invoke(run, Call(call.frame, call.node, a, False), callees) for a in each))

    columns = [containers.iterate(run, *pair) for pair in zip(iterables, nodes, strict=True)]
    return (containers.each(run, containers.zipped(columns), apply),)


def _checkpoint(run: Run, call: Call) -> Values:
    """A reentrant checkpoint is a custom Function around its first argument."""
    callees, *positional = call.arguments.positional
    inner, began = Arguments(positional, spread=call.arguments.spread), now()
    result = invoke(run, call._replace(arguments=inner, direct=False, follow=True), callees)
    if is_false(call.arguments.keywords.get("use_reentrant", ())):
        return result
    cut = Cut(Origin.FUNCTION, call.node, "a reentrant checkpoint")
    return functions.outputs(run, result, inner, cut, began)


def _hooked(run: Run, call: Call, module: Layer | Instance, result: Values) -> Values:
    if not (module.hooked and run.state.grad_on):
        return result
    cut = Cut(Origin.FUNCTION, call.node, "a module with a full backward hook")
    return transform(result, lambda data: tensors.restrict(run, data, cut))


def _inherited(run: Run, frame: Frame, node: ast.Attribute) -> Values:
    """What ``super().name`` is."""
    method = run.program.routine(node)
    cls = run.program.class_of(method)
    if cls is None or not isinstance(method, Function):
        return unknown()
    members = names.member(run, run.program.lineage(cls)[1:], node.attr)
    first = run.local(frame, method.args.args[0].arg) or ()
    owners = [value for value in first if isinstance(value, Instance | ast.ClassDef)]
    return union(*(objects.bind(members, owner) for owner in owners)) or unknown()


def _has_model(owner: Value, name: str) -> bool:
    """Whether we model a method ourselves, and do not look for its definition."""
    if isinstance(owner, Instance):
        return name in _SAME_MODULE or name.startswith("register_")
    return type(owner) in _MODELLED


def _method(run: Run, call: Call, owner: Value, name: str) -> Values:
    arguments = call.arguments
    if isinstance(owner, Items):
        return python_calls.method(run, call, owner, name)
    if isinstance(owner, Plain):
        run.use(arguments.values, tracked=False)
        return (TEXT if owner == TEXT else OTHER,)
    if isinstance(owner, Layer | Instance):
        if name in _SAME_MODULE:
            return (owner,)
        owner.hooked |= name.startswith("register_full_backward")
        match name, call.first:
            case "register_buffer" | "register_parameter", ast.Constant(str(attribute)):
                objects.store(run, (owner,), attribute, arguments.get(1, "tensor", "param"))
            case "append" | "add_module", _ if isinstance(owner, Layer):
                owner.children += layers.children(arguments)
            case "forward", _:
                return _invoke(run, call, owner)
    return invoke(run, call, objects.attribute(run, call.node, (owner,), name))
