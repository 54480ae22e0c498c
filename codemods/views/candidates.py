"""Pick the places in a file that are worth a run of the interpreter.

These are the calls that make pieces, and the writes to something that may be a piece or a view of
a parameter. The pass ignores the order of statements, and errs on the side of picking.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.program.module import Module
from codemods.program.program import Program, methods
from codemods.program.syntax import arguments, is_constant, is_load, is_store, last_name, receiver
from codemods.torch_api import aliasing, inplace, results
from codemods.views import grad_mode, hints

#: A file with none of these words has no candidate.
TRIGGERS = ("torch", "split", "chunk", "unbind", "_(", "+=", "-=", "*=", "/=", "%=")

_ALIASING = aliasing.VIEWS | aliasing.RESHAPES | aliasing.PASSES | aliasing.CASTS
_WRAPPERS = ("zip", "enumerate", "reversed", "sorted", "list", "tuple", "iter", "tqdm", "map")
#: The empty name stands for a class that is no library's.
_MAY_WRITE = {"", "sequential", "modulelist", *inplace.LAYER_FUNCTIONS}
_NO_TENSOR = results.SIZES | results.TO_PYTHON | {"items", "keys", "split", "numpy", "data", "grad"}


def find(program: Program, module: Module) -> list[ast.AST]:
    return [*program.cached(_producers, module), *_Writes(program, module)]


def may_give_pieces(program: Program, caller: Module, callee: ast.AST) -> bool:
    """Whether a function or a class may. A producer in the caller's file is its own candidate."""
    if grad_mode.of_function(program, callee) is False:
        return True
    code = program.lineage(callee) if isinstance(callee, ast.ClassDef) else [callee]
    modules = {program.module(node) for node in code} - {caller}
    return any(program.cached(_producers, module) for module in modules)


def _producers(program: Program, module: Module) -> list[ast.AST]:
    """The calls that make pieces, also through another name for the function."""
    names = [*aliasing.SPLITS, "apply", "checkpoint", "register_full_backward_hook"]
    renamed = (a.asname for a in module.nodes(ast.alias) if a.asname and a.name in names)
    found: list[ast.AST] = [use for name in renamed for use in module.named(name)]
    for use in (use for name in names for use in module.named(name)):
        if (call := module.call_of(use)) and _is_producer(program, call):
            found.append(call)
        elif isinstance(parent := module.parent(use), ast.Assign) and parent.value is use:
            is_alias = isinstance(use, ast.Attribute) and _is_producer(program, use)
            found += module.named(last_name(parent.targets[0])) if is_alias else []
    return found


def _is_producer(program: Program, node: ast.Call | ast.Attribute) -> bool:
    func = node.func if isinstance(node, ast.Call) else node
    name = last_name(func)
    if name == "apply":
        classes = program.definitions(func.value) if isinstance(func, ast.Attribute) else []
        return any(grad_mode.is_autograd_function(program, cls) for cls in classes)
    if name == "split" and isinstance(node, ast.Call):
        given = arguments(node)
        if not given or hints.is_text(given[0]) or is_constant(given[0], None):
            return False
    dotted = program.qualified(func)
    return dotted.startswith("torch.") if dotted else isinstance(func, ast.Attribute)


class _Writes:
    def __init__(self, program: Program, module: Module) -> None:
        self.program, self.module = program, module
        #: The functions that may write to an argument.
        self.writers: list[str] = []
        self._traced: set[ast.AST] = set()

    def __iter__(self) -> Iterator[ast.expr]:
        for written in self._written():
            self._traced.clear()
            if self._may_be_view(written):
                yield written

    def _written(self) -> Iterator[ast.expr]:
        module = self.module
        for statement in module.nodes(ast.AugAssign):
            if not (hints.is_text(statement.value) or isinstance(statement.value, ast.List)):
                yield statement.target
        imports = (module.statement(alias) for alias in module.nodes(ast.alias))
        uses_torch = any("torch" in ast.unparse(statement) for statement in set(imports))
        for item in module.nodes(ast.Subscript) if uses_torch else ():
            if is_store(item) and not hints.is_text(item.slice):
                yield item.value
        calls = module.nodes(ast.Call)
        has_flag = uses_torch and (module.named("inplace") or any(map(_has_inplace_flag, calls)))
        for call in calls:
            if inplace.written_by(last_name(call)):
                is_function = self.program.qualified(call.func)
                yield from call.args[:1] if is_function else filter(None, [receiver(call)])
            elif has_flag and (_has_inplace_flag(call) or self._may_be_layer(call.func)):
                yield from call.args[:1]
        for name in self.writers:  # It grows meanwhile.
            for use in module.named(name):
                yield from arguments(called) if (called := module.call_of(use)) else ()

    def _may_be_layer(self, func: ast.expr) -> bool:
        """Whether it is a variable or an attribute that may hold a layer which writes."""
        values = self._assigned(func.value if isinstance(func, ast.Subscript) else func)
        makers = (self.program.qualified(getattr(value, "func", value)) for value in values)
        return any(name.rpartition(".")[2].lower() in _MAY_WRITE for name in makers)

    def _assigned(self, node: ast.expr) -> list[ast.expr]:
        """The values that the file assigns to a variable, or to any attribute of this name."""
        if isinstance(node, ast.Name):
            stores = self.module.bindings(node.id, node)
        else:
            uses = self.module.named(last_name(node))
            stores = [use for use in uses if isinstance(use, ast.Attribute) and is_store(use)]
        return list(filter(None, map(self.program.assigned, stores)))

    def _may_be_view(self, node: ast.expr) -> bool:
        """Whether it may be a piece, the base of one, a view of a parameter, or hold any."""
        if node in self._traced:
            return False
        self._traced.add(node)
        match node:
            case ast.Name(name):
                bindings = self.module.bindings(name, node)
                return any(map(self._binds_view, bindings)) or self._is_base(node)
            case ast.Attribute(owner, name) if name not in _NO_TENSOR:
                if name in aliasing.VIEW_ATTRIBUTES:
                    return self._may_be_view(owner)
                is_parameter = name.startswith(results.PARAMETERS)
                return is_parameter or any(map(self._may_be_view, self._assigned(node)))
            case ast.Subscript(inner) | ast.Starred(inner) | ast.NamedExpr(_, inner):
                return self._may_be_view(inner)
            case ast.ListComp(inner) | ast.GeneratorExp(inner) | ast.DictComp(_, inner):
                return self._may_be_view(inner)
            case ast.Tuple(parts) | ast.List(parts) | ast.BoolOp(_, parts) | ast.Dict(_, parts):
                return any(map(self._may_be_view, parts))
            case ast.IfExp(_, first, second):
                return self._may_be_view(first) or self._may_be_view(second)
            case ast.Call():
                return self._gives_view(node)
        return False

    def _binds_view(self, binding: ast.AST) -> bool:
        if binding in self._traced:
            return False
        self._traced.add(binding)
        if isinstance(binding, ast.arg):
            name = getattr(self.module.scope(binding).node, "name", "forward")
            if name not in (*self.writers, "__init__", *grad_mode.CALLED_BY_TORCH):
                self.writers.append(name)
            return False
        target, parent = binding, self.module.parent(binding)
        while isinstance(parent, ast.Tuple | ast.List | ast.Starred):
            target, parent = parent, self.module.parent(parent)
        if isinstance(parent, ast.For | ast.comprehension):
            return self._has_rows(parent.iter)
        if not isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr) or not parent.value:
            return False
        if target is not binding:
            return self._has_rows(parent.value)
        return self._may_be_view(parent.value) or grad_mode.of_block(self.program, parent) is False

    def _has_rows(self, node: ast.expr) -> bool:
        """Whether iterating over it may give pieces or parameters."""
        if isinstance(node, ast.Call) and last_name(node) in _WRAPPERS:
            return any(map(self._has_rows, node.args))
        if isinstance(node, ast.Tuple | ast.List | ast.ListComp | ast.GeneratorExp):
            return self._may_be_view(node)
        if isinstance(node, ast.Subscript):
            return self._has_rows(node.value)
        dotted = self.program.qualified(node.func) if isinstance(node, ast.Call) else ""
        is_other_library = dotted and not dotted.startswith(("torch.", "einops."))
        return not (is_other_library or last_name(node) in _NO_TENSOR - {"data"})

    def _is_base(self, name: ast.Name) -> bool:
        """Whether its function iterates over a variable, or takes a view with gradients off."""
        module, scope = self.module, self.module.scope(name)
        for use in module.named(name.id):
            if module.scope(use) is not scope or is_store(use):
                continue
            node: ast.AST = use
            parent = module.parent(use)
            while isinstance(parent, ast.Call) and last_name(parent) in _WRAPPERS:
                node, parent = parent, module.parent(parent)
            match parent:
                case ast.For(_, iterated) | ast.Assign([ast.Tuple()], iterated) if iterated is node:
                    return True
                case ast.Subscript() | ast.Attribute() if is_load(parent):
                    is_view = isinstance(parent, ast.Subscript) or parent.attr in _ALIASING
                    if is_view and grad_mode.of_block(self.program, use) is False:
                        return True
        return False

    def _gives_view(self, call: ast.Call) -> bool:
        name, func = last_name(call), call.func
        if name == "Parameter" or any(keyword.arg == "requires_grad" for keyword in call.keywords):
            return True
        if name in _WRAPPERS:
            return self._has_rows(call)
        if name in _ALIASING or name == "detach" or inplace.written_by(name):
            operands = call.args[:1] if self.program.qualified(func) else [receiver(call)]
            return any(map(self._may_be_view, filter(None, operands)))
        callees = self.program.definitions(func)
        if isinstance(func, ast.Attribute) and not callees:
            is_super = isinstance(func.value, ast.Call) and last_name(func.value) == "super"
            owner = self.program.class_of(self.program.routine(call))
            if owner and (is_super or self.program.instance_of(func.value)):
                callees = [*methods(self.program.lineage(owner), name)]
        for value in self._assigned(func):
            callees = [*callees, *self.program.definitions(getattr(value, "func", value))]
        return any(may_give_pieces(self.program, self.module, callee) for callee in callees)


def _has_inplace_flag(call: ast.Call) -> bool:
    if any(keyword.arg == "inplace" for keyword in call.keywords):
        return True
    has_true = any(is_constant(argument, True) for argument in call.args)
    return has_true and last_name(call).lower() in inplace.LAYER_FUNCTIONS
