"""Work out what a call calls, and hand it to the code that models that."""

from __future__ import annotations

import ast
from itertools import repeat
from typing import TYPE_CHECKING, NamedTuple

from codemods.views import (
    conditions,
    containers,
    functions,
    layers,
    library,
    objects,
    primitives,
    tensors,
    unread,
    writes,
)
from codemods.views.hints import last_name
from codemods.views.state import Frame
from codemods.views.values import (
    NONE,
    OTHER,
    TEXT,
    Apply,
    Arguments,
    Class,
    Closure,
    Cut,
    Data,
    Deferred,
    Imported,
    Instance,
    Items,
    Layer,
    Library,
    Origin,
    Plain,
    Storage,
    Value,
    Values,
    data_in,
    is_false,
    now,
    transform,
    union,
    unknown,
)

if TYPE_CHECKING:
    from codemods.views.run import Run

_SAME_MODULE = ("to", "cuda", "cpu", "float", "half", "double", "bfloat16", "train", "eval")
_MODELLED = (Data, Items, Plain, Layer)


class Call(NamedTuple):
    frame: Frame
    node: ast.Call
    arguments: Arguments
    #: False where a ``map`` or a ``Sequential`` supplies other arguments than those written.
    direct: bool = True
    #: Whether to enter the callee in any case.
    follow: bool = False

    @property
    def first(self) -> ast.expr:
        """The expression of the first argument, or the call itself if it has none of its own."""
        nodes = [*self.node.args, *(k.value for k in self.node.keywords if k.arg == "input")]
        plain = self.direct and nodes and not isinstance(nodes[0], ast.Starred)
        return nodes[0] if plain else self.node


class Skipped(NamedTuple):
    """A call into the project that was not entered."""

    node: ast.Call
    callee: Value
    result: Storage
    arguments: list[Storage]


def evaluate(run: Run, frame: Frame, node: ast.Call) -> Values:
    func = node.func
    if not isinstance(func, ast.Attribute):
        return _call(run, frame, node, run.evaluate(frame, func))
    if isinstance(func.value, ast.Call) and last_name(func.value.func) == "super":
        return _call(run, frame, node, _inherited(run, frame, func.attr))
    owners = run.evaluate(frame, func.value)
    if NONE in owners:
        owners = tuple(owner for owner in owners if owner != NONE)
    if not any(map(_has_model, owners, repeat(func.attr))):
        return _call(run, frame, node, objects.attribute(run, frame, func, owners, func.attr))
    call = Call(frame, node, _arguments(run, frame, node, None))
    data = tuple([owner for owner in owners if type(owner) is Data])
    found = [_method(run, call, owner, func.attr) for owner in owners if type(owner) is not Data]
    if data:
        result = library.method(run, call, func.value, data, func.attr)
        found.append(unread.result(run, call, data) if result is None else result)
    return union(*found)


def invoke(run: Run, call: Call, callees: Values) -> Values:
    return union(*[_invoke(run, call, callee) for callee in callees if callee != NONE]) or unknown()


def _call(run: Run, frame: Frame, node: ast.Call, callees: Values) -> Values:
    """Call with each argument that holds a piece watched for what the callee writes to it."""
    if {*map(type, callees)} <= {Library}:
        return invoke(run, Call(frame, node, _arguments(run, frame, node, None)), callees)
    opened: list[writes.Write] = []
    call = Call(frame, node, _arguments(run, frame, node, opened))
    depth = len(run.open_arguments)
    run.open_arguments += opened
    result = invoke(run, call, callees)
    del run.open_arguments[depth:]
    for write in opened:
        if write.targets:
            writes.rebind(run, write)
    idle = {write for write in opened if not write.targets}
    return transform(result, lambda data: data._replace(sees=data.sees - idle)) if idle else result


def _arguments(
    run: Run, frame: Frame, node: ast.Call, opened: list[writes.Write] | None
) -> Arguments:
    positional: list[Values] = []
    keywords: dict[str, Values] = {}
    spread: Values = ()
    for argument in node.args:
        values = _argument(run, frame, argument, opened)
        if isinstance(argument, ast.Starred):
            items = containers.iterate(run, frame, values, argument.value)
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


def _argument(run: Run, frame: Frame, node: ast.expr, opened: list[writes.Write] | None) -> Values:
    values = run.evaluate(frame, node)
    if opened is None or not (node in run.context.watched or run.memory.matters(values)):
        return values
    write = writes.open_argument(run, frame, node, values)
    opened.append(write)
    return transform(values, lambda data: data._replace(sees=data.sees | {write}))


def _invoke(run: Run, call: Call, callee: Value) -> Values:
    if isinstance(callee, Library):
        return _library(run, call, callee.name)
    follow = (
        call.follow or call.node in run.context.focus or run.memory.matters(call.arguments.values)
    )
    match callee:
        case Imported(parts=(*_, name)) if follow or name == "apply":
            return invoke(run, call, run.symbols.resolve((callee,)))
        case Imported(parts=(*_, name)) if name[0].isupper():
            run.memory.keep(call.arguments.values)
            return (Deferred(callee, call.arguments),)
        case Deferred() if follow:
            return invoke(run, call, run.symbols.made(callee))
        case Class():
            run.memory.keep(call.arguments.values)
            return (Instance(callee, call.arguments),)
        case Apply(cls):
            return functions.apply(run, call.frame.site(call.node), cls, call.arguments)
        case Layer():
            return _hooked(run, call, callee, layers.forward(run, call, callee))
        case Instance() if follow or callee.hooked or _has_focus(run, callee.cls):
            method = objects.member(run, callee, "__call__") or objects.member(
                run, callee, "forward"
            )
            return _hooked(run, call, callee, invoke(run, call, method or unknown()))
        case Closure(node=node) if run.may_enter(node) and (follow or _is_wanted(run, callee)):
            return functions.enter(run, callee, call.arguments)
        case Closure() if follow:  # It is too deep to enter, and may keep or return its arguments.
            run.memory.keep(call.arguments.values)
            return unknown()
        case Closure(frame=Frame() as top, node=node) if run.state.written:
            run.memory.use(data_in(run.memory.mentioned(top, node)), tracked=False)  # Globals.
    result = unread.result(run, call, ())
    if isinstance(callee, Imported | Deferred | Instance | Closure):
        given = [data.storage for data in data_in(call.arguments.values)]
        run.skipped += [Skipped(call.node, callee, data.storage, given) for data in data_in(result)]
    return result


def _has_focus(run: Run, cls: Class) -> bool:
    return cls.module is run.context.module and not run.context.focus.isdisjoint(cls.node.body)


def _is_wanted(run: Run, callee: Closure) -> bool:
    """A nested function reads our variables, and a constructor's helpers make its layers."""
    is_nested = callee.frame is not None and not isinstance(callee.frame.node, ast.Module)
    return callee.node in run.context.focus or is_nested or _in_constructor(run)


def _in_constructor(run: Run) -> bool:
    return any(getattr(frame.node, "name", "") == "__init__" for frame in run.stack[:1])


def _library(run: Run, call: Call, dotted: str) -> Values:
    name, arguments = dotted.rpartition(".")[2], call.arguments
    if not dotted.startswith(("torch.", "einops.")):
        result = primitives.function(run, call, dotted)
        return unread.result(run, call, ()) if result is None else result
    if name == "set_grad_enabled" and call.node is call.frame.discarded:
        run.state.grad_on = conditions.grad_mode(run, call.frame, call.node) is not False
        return (OTHER,)
    if name == "checkpoint" and arguments.positional:
        return _checkpoint(run, call)
    if dotted in ("torch.compile", "torch.jit.script"):
        return arguments.get(0) or unknown()
    if dotted.startswith("torch.nn.") and name[0].isupper() and name != "Parameter":
        return layers.construct(run, call, name)
    if name[0].isupper() and not name.endswith(("Tensor", "Parameter", "Variable")):
        return unread.result(run, call, ())
    return library.function(run, call, dotted)


def _checkpoint(run: Run, call: Call) -> Values:
    """A reentrant checkpoint is a custom Function around its first argument."""
    callees, *positional = call.arguments.positional
    inner, began = Arguments(positional, spread=call.arguments.spread), now()
    result = invoke(run, call._replace(arguments=inner, direct=False, follow=True), callees)
    if is_false(call.arguments.keywords.get("use_reentrant", ())):
        return result
    cut = Cut(Origin.FUNCTION, call.frame.site(call.node), "a reentrant checkpoint")
    return functions.outputs(run, result, inner, cut, began)


def _hooked(run: Run, call: Call, module: Layer | Instance, result: Values) -> Values:
    if not (module.hooked and run.state.grad_on):
        return result
    cut = Cut(Origin.FUNCTION, call.frame.site(call.node), "a module with a full backward hook")
    return transform(result, lambda data: tensors.restrict(run, data, cut))


def _inherited(run: Run, frame: Frame, name: str) -> Values:
    """What ``super().name`` is."""
    parameters = frame.function.args.args if frame.function else []
    if frame.cls is None or not parameters:
        return unknown()
    members = run.symbols.member(frame.cls, name, inherited=True)
    owners = [v for v in run.read(frame, parameters[0].arg) if isinstance(v, Instance | Class)]
    return union(*(objects.bind(members, owner) for owner in owners)) or unknown()


def _has_model(owner: Value, name: str) -> bool:
    """Whether we model a method ourselves, and do not look for its definition."""
    if isinstance(owner, Instance):
        return name in _SAME_MODULE or name.startswith("register_")
    return type(owner) in _MODELLED


def _method(run: Run, call: Call, owner: Value, name: str) -> Values:
    arguments = call.arguments
    if isinstance(owner, Items):
        return primitives.method(run, call, owner, name)
    if isinstance(owner, Plain):
        run.memory.use(arguments.values, tracked=False)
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
    return invoke(run, call, objects.attribute(run, call.frame, call.node, (owner,), name))
