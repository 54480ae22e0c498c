"""What worked because apex cast everywhere, and would not under a local autocast."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from codemods.migration.operations import EVALUATES, RESHAPES, Operations
from codemods.migration.patch import Patch
from codemods.migration.regions import Regions
from codemods.migration.switch import Switch, conditions
from codemods.program.program import Program, methods
from codemods.program.scopes import Function
from codemods.program.syntax import expressions, flatten, is_constant, last_name, position, receiver
from codemods.program.values import Flow
from codemods.training.obstacle import Obstacle

_HALF_TYPES = ("torch.float16", "torch.half", "numpy.float16", "numpy.half")
_BCE = ("torch.nn.BCELoss", "torch.nn.functional.binary_cross_entropy")


def check_private_state(program: Program) -> None:
    for name in ("_amp_stash", "_amp_state", "_lazy_init_maybe_master_weights"):
        for module in program.mentioning(name):
            nodes: list[ast.expr] = [*module.nodes(ast.Attribute), *module.nodes(ast.Constant)]
            for node in nodes:
                if last_name(node) == name or is_constant(node, name):
                    raise Obstacle(node, f"`{name}` is private to apex", "use the scaler instead")


def check_casts(regions: Regions, switch: Switch, patch: Patch) -> None:
    ops = regions.ops
    evaluations = [call for call in _evaluations(regions, ops) if not switch.is_off(call)]
    first_in_routine = {ops.program.routine(n): n for n in sorted(evaluations, key=position)[::-1]}
    for node in first_in_routine.values():
        patch.note(
            node,
            "apex cast this call of the model too, and now it runs in fp32; "
            "put it under torch.autocast if it needs the speed or the memory",
        )
    _check_half_inputs(regions, ops, evaluations)
    _check_existing_autocast(regions, switch, patch)
    _check_bce(regions, ops)
    _check_custom_backward(ops)


def _evaluations(regions: Regions, ops: Operations) -> Iterator[ast.Call]:
    program = ops.program
    yield from (call for call in ops.runs() if not regions.covers(call))
    for node in ops.models.exits:
        call = program.call_around(node)
        is_unseen = call and (ops.is_opaque(call) or EVALUATES.search(last_name(call)))
        if call and is_unseen and not regions.covers(call):
            yield call


def _check_half_inputs(regions: Regions, ops: Operations, evaluations: Sequence[ast.Call]) -> None:
    """A tensor that was halved by hand meets fp32 weights wherever autocast does not reach."""
    program = ops.program
    flow = Flow(ops.calls, lambda node: _same_dtype(program, node))
    for cast in _half_casts(ops):
        if not _is_never_asked_for(cast, ops):
            flow.add(cast)
    files = {program.module(node) for node in ops.models.holders if node not in ops.models.doubtful}
    # A callback that is given the model may be anywhere.
    is_anywhere = any(ops.is_opaque(call) and not ops.is_forward(call) for call in evaluations)
    for node in flow.exits:
        call = program.call_around(node)
        in_module = any(methods([cls], "forward") for cls in _classes_around(program, node))
        if call is None:
            is_exposed = bool(evaluations) and not in_module and _feeds_a_loader(node, ops)
        elif in_module:
            is_exposed = bool(evaluations) and ops.is_sensitive(call)
        else:
            is_exposed = ops.is_sensitive(call) and (is_anywhere or program.module(call) in files)
        if is_exposed and not regions.covers(node):
            raise Obstacle(
                node,
                "a tensor that was cast to fp16 by hand may reach the model outside autocast",
                "drop the cast, which autocast makes itself",
            )


def _is_never_asked_for(cast: ast.expr, ops: Operations) -> bool:
    """Whether it is under an option of ``forward`` that is off, and that our calls leave off."""
    program = ops.program
    method = program.routine(cast)
    if not isinstance(method, Function) or method.name != "forward":
        return False
    spec = method.args
    defaults = zip(reversed(spec.args), reversed(spec.defaults), strict=False)
    off = {parameter.arg for parameter, default in defaults if is_constant(default, False)}
    runs = [*filter(None, map(program.call_of, ops.models.holders)), *ops.calls.callers(method)]
    is_explicit = all(k.arg for call in runs for k in call.keywords) and not any(
        isinstance(value, ast.Starred) for call in runs for value in call.args
    )
    off -= {parameter.arg for call in runs for parameter in ops.calls.bind(call, method)}
    tests = (branch.test for branch, holds in conditions(program, cast) if holds)
    return is_explicit and any(isinstance(test, ast.Name) and test.id in off for test in tests)


def _feeds_a_loader(node: ast.expr, ops: Operations) -> bool:
    """Whether a value goes to a DataLoader or a loop, from a data set, transform or generator."""
    function, parent = ops.program.routine(node), ops.program.parent(node)
    if not (isinstance(function, Function) and isinstance(parent, ast.Return)):
        return isinstance(parent, ast.Yield)
    return function.name.startswith("__") or ops.calls.escapes(function)


def _classes_around(program: Program, node: ast.AST) -> Iterator[ast.ClassDef]:
    return (n for n in program.module(node).ancestors(node) if isinstance(n, ast.ClassDef))


def _half_casts(ops: Operations) -> Iterator[ast.expr]:
    program = ops.program
    for attribute in program.attributes("half"):
        call = program.call_of(attribute)
        # A module that is halved as a whole is used in fp16 throughout, with or without amp.
        is_module = last_name(attribute.value).lower().endswith(("model", "module", "net", "self"))
        if call and not is_module and attribute.value not in ops.models.holders:
            yield call
    dtypes = Flow(ops.calls)
    for attribute in (*program.attributes("float16"), *program.attributes("half")):
        if program.qualified(attribute) in _HALF_TYPES:
            dtypes.add(attribute)
    for node in dtypes.exits:
        call = program.call_around(node)
        if call and receiver(call) not in ops.models.holders and last_name(call) != "autocast":
            yield call


def _same_dtype(program: Program, node: ast.expr) -> ast.expr | None:
    parent = program.parent(node)
    if isinstance(parent, ast.Attribute) and parent.attr in RESHAPES:
        return program.call_of(parent)
    if isinstance(parent, ast.Subscript) and parent.value is node:
        return parent if isinstance(parent.ctx, ast.Load) else None
    if isinstance(parent, ast.BinOp):
        other = parent.right if parent.left is node else parent.left
        return parent if isinstance(other, ast.Constant) else None
    call = program.call_around(node)
    return call if last_name(call) in ("Variable", "from_numpy", "as_tensor", "tensor") else None


def _check_existing_autocast(regions: Regions, switch: Switch, patch: Patch) -> None:
    """apex ignored torch's autocast. A new block would override it, or be overridden by it."""
    program, calls = regions.program, regions.calls
    for module in program.mentioning("autocast"):
        for call in (call for call in module.nodes(ast.Call) if last_name(call) == "autocast"):
            owner = program.statement(call)
            body = list(flatten(owner.body if isinstance(owner, ast.With | Function) else []))
            flags = [k.value for k in call.keywords if k.arg == "enabled"]
            flags += [a for a in call.args[:1] if "cuda.amp" in program.qualified(call.func)]
            is_around = any(
                statement in regions.cast
                or calls.does(statement, lambda node: program.statement(node) in regions.cast)
                for statement in body
            )
            is_fixed = all(isinstance(flag, ast.Constant) for flag in flags)
            if (is_around and owner not in regions.inside and not regions.covers(owner)) or not (
                is_fixed or switch.is_off(call)
            ):
                raise Obstacle(
                    call,
                    "this autocast and the one that replaces apex would override each other "
                    "(unlike apex, the shim obeys it too, and computes in fp32 where it is off)",
                    "delete the apex branch and keep this one",
                )
            if any(is_constant(flag, False) for flag in flags):
                patch.note(call, "apex ignored this, and now it does turn mixed precision off")


def _check_bce(regions: Regions, ops: Operations) -> None:
    program = ops.program

    def is_bce(node: ast.expr) -> bool:
        if not isinstance(node, ast.Call):
            return False
        made = ops.calls.sources(node.func) if ops.is_opaque(node) else [node]
        return any(isinstance(m, ast.Call) and program.qualified(m.func) in _BCE for m in made)

    if program.mentioning("BCELoss") or program.mentioning("binary_cross_entropy("):
        for statement in regions.cast:
            if node := ops.calls.does(statement, is_bce):
                raise Obstacle(
                    node,
                    "CUDA autocast refuses binary cross entropy on probabilities, even in fp32",
                    "use BCEWithLogitsLoss",
                )


def _check_custom_backward(ops: Operations) -> None:
    """apex cast inside the ``backward`` of an autograd Function. Autocast has ended by then."""
    for module in ops.program.mentioning("backward"):
        functions = [c for c in module.nodes(ast.ClassDef) if "Function" in map(last_name, c.bases)]
        for method in methods(functions, "backward"):
            nodes = [node for statement in flatten(method.body) for node in expressions(statement)]
            if "custom_bwd" not in map(last_name, method.decorator_list) and _mixes_dtypes(nodes):
                raise Obstacle(
                    method,
                    "this `backward` relied on apex to cast its operands",
                    "decorate the Function with torch.amp.custom_fwd and custom_bwd",
                )


def _mixes_dtypes(nodes: Sequence[ast.expr]) -> bool:
    products = ("matmul", "mm", "bmm", "addmm", "mv", "einsum", "linear", "conv1d", "conv2d")
    return any(
        isinstance(getattr(node, "op", None), ast.MatMult)
        or (isinstance(node, ast.Call) and last_name(node) in (*products, "enable_grad"))
        for node in nodes
    )
