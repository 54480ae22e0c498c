"""Whether torch's normalisation layers can stand for apex's.

They compute the same. But scripts choose initialisation and weight decay by a layer's class, and
apex's classes do not derive from torch's.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.findings import Options
from codemods.migration.parts.arguments import Replacement, direct_call, options_to_drop
from codemods.migration.parts.uses import Use, uses_in
from codemods.program.calls import Calls, Test
from codemods.program.conditions import branches
from codemods.program.program import Program, closure
from codemods.program.scopes import Function
from codemods.program.syntax import (
    argument,
    arguments,
    expressions,
    flatten,
    is_constant,
    is_load,
    is_store,
    last_name,
    parts,
    position,
)
from codemods.program.values import Flow
from codemods.torch_api import libraries
from codemods.training.obstacle import Obstacle

#: apex's class, and torch's.
CLASSES = {"FusedLayerNorm": "LayerNorm", "SyncBatchNorm": "SyncBatchNorm"}
#: Their models and optimizer factories look for ``nn.LayerNorm``.
_MODEL_LIBRARIES = """fairseq mmcv mmengine pytorch_pretrained_bert pytorch_transformers timm
    transformers""".split()
#: What these libraries have that never looks at a layer.
_BLIND = ("Adam", "Config", "Schedule", "Tokenizer", "_NAME", "cached_path", "schedule")
_BATCH_NORM = "num_features eps momentum affine track_running_stats process_group".split()


def layer_norm(use: Use, calls: Calls, options: Options) -> Replacement:
    program = calls.program
    for module in (m for library in _MODEL_LIBRARIES for m in program.mentioning(library)):
        bases = (base for cls in module.nodes(ast.ClassDef) for base in cls.bases)
        for node in (*bases, *(call.func for call in module.nodes(ast.Call))):
            name = program.qualified(node)
            if name.partition(".")[0] in _MODEL_LIBRARIES and not any(w in name for w in _BLIND):
                raise Obstacle(node, "this library may treat `nn.LayerNorm` in a way of its own")
    _check_class_tests(program, "FusedLayerNorm")
    shared = ("normalized_shape", "eps", "elementwise_affine")
    for call in _constructions(use, calls):
        dropped = options_to_drop(call, 3, shared, {"memory_efficient": (True, False)})
        if dropped:
            direct_call(use)
            return Replacement("nn.LayerNorm", dropped)
    return Replacement("nn.LayerNorm")


def sync_batch_norm(use: Use, calls: Calls, options: Options) -> Replacement:
    _check_device(use, options)
    _check_class_tests(calls.program, "SyncBatchNorm")
    for call in _constructions(use, calls):
        neutral = {"channel_last": (False,), "fuse_relu": (False,)}
        if dropped := options_to_drop(call, 6, _BATCH_NORM, neutral):
            direct_call(use)
            return Replacement("nn.SyncBatchNorm", dropped)
    return Replacement("nn.SyncBatchNorm")


def conversion(use: Use, calls: Calls, options: Options) -> Replacement:
    """apex makes new layers, trainable and in training mode. torch keeps what the old ones had."""
    program, call = calls.program, direct_call(use)
    _check_device(use, options)
    dropped = options_to_drop(call, 2, ("module", "process_group"), {"channel_last": (False,)})
    _check_class_tests(program, "SyncBatchNorm")
    for other in uses_in(program, "SyncBatchNorm"):
        if other.call is None:
            raise Obstacle(other.node, "code here can tell apex's layers from torch's")
    model = argument(call, "module", 0) or call

    if found := _earlier(call, lambda node: _makes_optimizer(node, calls), calls):
        reason = "an optimizer made here misses apex's new layers, and would train torch's"
        raise Obstacle(found, reason, "convert the model first")
    if found := _earlier(call, lambda node: _hands_over(node, model, calls), calls):
        reason = "this library may keep or freeze parameters that apex's conversion replaces"
        raise Obstacle(found, reason, "convert the model first")
    if found := _earlier(call, lambda node: _freezes(program, node), calls):
        reason = "apex's conversion undoes this freezing of batch norm layers, and torch's does not"
        raise Obstacle(found, reason, "convert the model first")
    return Replacement("nn.SyncBatchNorm.convert_sync_batchnorm", dropped)


def _check_device(use: Use, options: Options) -> None:
    if options.device_type == "cpu":
        raise Obstacle(use.node, "torch's SyncBatchNorm does not run on the CPU")


def _constructions(use: Use, calls: Calls) -> list[ast.Call]:
    """The calls of a class, also through variables."""
    program, flow = calls.program, Flow(calls)
    flow.add(use.node)
    for node in flow.exits:
        if not _is_class_test(program, node):
            raise Obstacle(node, "the class leaves the code that can be traced here")
    for node in flow.holders:
        if node is not use.node and _is_class_test(program, node):
            _check_no_torch_layers(program, use.name, node)
    return list(filter(None, map(program.call_of, flow.holders)))


def _is_class_test(program: Program, node: ast.expr) -> bool:
    parent = program.parent(node)
    call = program.call_around(parent if isinstance(parent, ast.Tuple) else node)
    return call is not None and program.qualified(call.func) == "builtins.isinstance"


def _torch_uses(program: Program, name: str) -> Iterator[ast.expr]:
    for node in program.named(CLASSES[name]):
        if is_load(node) and program.qualified(node).startswith("torch.nn."):
            yield node


def _check_class_tests(program: Program, name: str) -> None:
    ours = [use.node for use in uses_in(program, name) if use.call is None]
    theirs = [
        node
        for node in _torch_uses(program, name)
        if not program.call_of(node) and not isinstance(program.parent(node), ast.Attribute)
    ]
    both = {t for t in map(program.parent, ours) if isinstance(t, ast.Tuple)}.intersection(
        map(program.parent, theirs)
    )
    for node in theirs:
        if program.parent(node) not in both:
            raise Obstacle(node, "code here can tell apex's layer from torch's")
    for node in ours:
        if program.parent(node) not in both and _is_class_test(program, node):
            _check_no_torch_layers(program, name, node)
    if CLASSES[name] != name:
        _check_class_names(program, name)


def _check_no_torch_layers(program: Program, name: str, test: ast.expr) -> None:
    """A test for apex's class would come to match the layers that were torch's all along."""
    words = ("Transformer", "TransformerDecoderLayer", "TransformerEncoderLayer")
    holders = (node for word in words for node in program.named(word))
    has_layers = any(program.qualified(node).startswith("torch.nn.") for node in holders)
    if has_layers or any(_torch_uses(program, name)):
        raise Obstacle(test, "this test for apex's layer would also match torch's")


def _check_class_names(program: Program, name: str) -> None:
    for module in program.mentioning(CLASSES[name]):
        if module.named("__name__") or module.named("_get_name") or module.named("type"):
            for text in module.nodes(ast.Constant):
                comparison = module.parent(text)
                is_part = isinstance(comparison, ast.Compare) and (
                    comparison.left is text and isinstance(comparison.ops[0], ast.In | ast.NotIn)
                )
                if is_constant(text, name) or (is_constant(text, CLASSES[name]) and not is_part):
                    raise Obstacle(text, "this may be compared with the name of the layer's class")


def _makes_optimizer(call: ast.expr, calls: Calls) -> bool:
    if not isinstance(call, ast.Call):
        return False
    program = calls.program
    classes = (c for c in program.definitions(call.func) if isinstance(c, ast.ClassDef))
    names = [name for name in calls.outside(call) if isinstance(name, str)]
    names += (base for cls in classes for base in program.library_bases(cls))
    names += map(program.qualified, call.args[:1] if last_name(call) == "getattr" else ())
    return any("optim" in name.lower() for name in names)


def _hands_over(call: ast.expr, model: ast.expr, calls: Calls) -> bool:
    """Whether it gives a model or parameters to code that we cannot read."""
    if not isinstance(call, ast.Call):
        return False
    unknown = [
        callee
        for callee in calls.outside(call)
        if not isinstance(callee, str)
        or not (libraries.is_known(callee) or callee.startswith("timm.models."))
    ]
    given = [node for value in arguments(call) for node in parts(value)] if unknown else []
    is_library = any(isinstance(callee, str) for callee in unknown)
    return any(
        last_name(node) in libraries.PARAMETER_METHODS
        or (is_library and not set(calls.origins.of(node)).isdisjoint(calls.origins.of(model)))
        for node in given
    )


def _freezes(program: Program, node: ast.expr) -> bool:
    if isinstance(node, ast.Call):
        values = arguments(node)
        is_off = bool(values) and not is_constant(values[0], True)
        is_switch = isinstance(node.func, ast.Attribute) and is_off
        return (last_name(node) == "eval" and not values) or (
            is_switch and last_name(node) in ("requires_grad_", "train")
        )
    is_flag = isinstance(node, ast.Attribute) and node.attr in ("requires_grad", "training")
    return is_flag and is_store(node) and not is_constant(program.assigned(node), True)


def _earlier(call: ast.Call, test: Test, calls: Calls) -> ast.expr | None:
    """An expression that passes ``test``, and may run on the way to a call."""
    program = calls.program

    def callers(node: ast.Call) -> list[ast.Call]:
        routine = program.routine(node)
        return calls.callers(routine) if isinstance(routine, Function) else []

    for node in closure([call], callers):
        arms = {id(branch): holds for branch, holds in branches(program, node)}
        for statement in flatten(program.routine(node).body):
            sides = branches(program, statement)
            is_excluded = any(arms.get(id(branch), holds) != holds for branch, holds in sides)
            if position(statement) > position(node) or is_excluded:
                continue
            own = program.statement(node) is statement
            nodes = (
                [n for a in arguments(node) for n in parts(a)] if own else expressions(statement)
            )
            if found := next(filter(None, (calls.find(n, test) for n in nodes)), None):
                return found
    return None
