"""Whether a piece of code runs under autocast."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from codemods.program.module import Module
from codemods.program.names import import_path, qualified
from codemods.program.scopes import Function, bound_name
from codemods.training import flow
from codemods.training.flow import is_false, keyword, last_name

_DISABLING = re.compile(r"force_fp32|float_function|disable_casts|(?:no|disable)_?(?:amp|autocast)")
_MAX_FUNCTIONS = 50


class Region(NamedTuple):
    """A ``with`` block or a decorated function that turns autocast on or off."""

    node: ast.With | Function
    is_on: bool
    #: False where the code says bfloat16 or float32, or leaves the CPU to its bfloat16.
    may_be_half: bool = False
    is_cpu: bool = False
    caches: bool = True


def region(module: Module, node: ast.AST) -> Region | None:
    """The innermost region around ``node`` in its own function."""
    function = module.function(node)
    for outer in (*flow.surroundings(module, node), function):
        if isinstance(outer, ast.With | Function) and (found := _opened_by(module, outer)):
            return found
    return None


def _opened_by(module: Module, node: ast.With | Function) -> Region | None:
    if isinstance(node, ast.With):
        items = [item.context_expr for item in node.items]
    else:
        items = node.decorator_list
    for item in reversed(items):
        for part in ast.walk(item):
            if _DISABLING.search(last_name(part)):
                return Region(node, is_on=False)
            if isinstance(part, ast.Call) and keyword(part, "cast_inputs"):
                return Region(node, is_on=False)
            if isinstance(part, ast.Call) and "autocast" in last_name(part.func):
                return _autocast(module, node, part)
    return None


def _autocast(module: Module, node: ast.With | Function, call: ast.Call) -> Region:
    origin = qualified(module, call.func) or ""
    is_old = origin.startswith(("torch.cuda.", "torch.cpu."))
    device = None if is_old else keyword(call, "device_type", 0)
    dtype = keyword(call, "dtype", 1)
    is_cpu = origin.startswith("torch.cpu.") or getattr(device, "value", None) == "cpu"
    is_off = is_false(keyword(call, "enabled", 0 if is_old else 2)) or is_false(device)
    is_wide = re.fullmatch("bfloat16|float32|float", last_name(dtype)) if dtype else is_cpu
    caches = not is_false(keyword(call, "cache_enabled"))
    return Region(node, not is_off, not is_wide, is_cpu, caches)


class Reach:
    """Follows calls back from a file's code to the regions that may be open when it runs.

    ``half_only`` leaves out regions of other types than float16.
    """

    def __init__(self, module: Module, *, half_only: bool) -> None:
        self.module = module
        self.half_only = half_only

    def covers(self, node: ast.AST) -> bool:
        """Whether ``node`` runs under autocast."""
        if found := region(self.module, node):
            return self._counts(found)
        return self._any_user is not None and self._reaches([(self.module, node)])

    def covers_calls_of(self, instance: ast.Call) -> bool:
        """Whether the object that a call builds is in turn called under autocast."""
        return self._any_user is not None and self._reaches(self._uses(self.module, instance))

    def _counts(self, found: Region) -> bool:
        return found.is_on and (found.may_be_half or not (self.half_only or found.is_cpu))

    def _reaches(self, start: list[tuple[Module, ast.AST]]) -> bool:
        pending, seen = list(start), set[Function]()
        for module, node in pending:
            function = module.function(node)
            if found := region(module, node):
                if self._counts(found):
                    return True
            elif function and function not in seen and len(seen) < _MAX_FUNCTIONS:
                seen.add(function)
                calls = self._calls(module, function)
                if calls is None:
                    return True
                pending += calls
        return False

    def _calls(self, module: Module, function: Function) -> list[tuple[Module, ast.AST]] | None:
        """None for the forward pass of a network, which is what autocast is put around."""
        owner = module.parent(function)
        if not isinstance(owner, ast.ClassDef):
            return list(flow.callers(module, function))
        if function.name not in ("forward", "__call__"):
            files = dict.fromkeys([module, *self._users])
            return [(m, call) for m in files for call in flow.calls_named(m, function.name)]
        if re.search("Loss|Criterion", owner.name):  # Often kept outside, and on purpose.
            uses = [use for call in flow.callers(module, owner) for use in self._uses(*call)]
            return uses or None
        return None if function.name == "forward" else []

    def _uses(self, module: Module, instance: ast.Call) -> list[tuple[Module, ast.AST]]:
        """The calls of an object, found by the names that it goes by."""
        holders: list[tuple[Module, ast.expr]] = [(module, instance)]
        function = module.function(instance)
        if function and _is_returned(module, instance, function):
            holders += flow.callers(module, function)
        stores = [(m, target) for m, value in holders for target in flow.targets(m, value)]
        reads = [*holders, *(read for store in stores for read in self._reads(*store))]
        reads += [r for read in reads for store in _passed_to(*read) for r in self._reads(*store)]
        return [(m, call) for m, read in reads if (call := m.call_of(read))]

    def _reads(self, module: Module, store: ast.AST) -> Iterator[tuple[Module, ast.expr]]:
        """A variable is known by its binding. An attribute is known by its name, in any file."""
        if isinstance(store, ast.Attribute):
            for other in dict.fromkeys([module, *self._users]):
                named = flow.mentions(other, [store.attr])
                yield from ((other, node) for node in named if isinstance(node, ast.Attribute))
        elif name := bound_name(store):
            for node in flow.mentions(module, [name]):
                if isinstance(node, ast.Name) and store in module.bindings(name, node):
                    yield module, node

    @cached_property
    def _any_user(self) -> Module | None:
        return next(self._find_users(), None)

    @cached_property
    def _users(self) -> list[Module]:
        return list(self._find_users())

    def _find_users(self) -> Iterator[Module]:
        """The files that turn float16 autocast on and belong to the same program as ours.

        One repository may hold many programs. A file is part of ours if it lies in or above our
        top-level package, or imports from that package.
        """
        project, package = self.module.project, _top_package(self.module.path)
        for path in project.search("autocast"):
            is_near = package.is_relative_to(_top_package(path).parent)
            if not is_near and not self._may_import(path, package):
                continue
            other = project.try_module(path)
            if other and (is_near or _imports_from(other, package)) and self._turns_on(other):
                yield other

    def _may_import(self, path: Path, package: Path) -> bool:
        names = "|".join(re.escape(name) for name in (package.stem, package.parent.name))
        text = self.module.project.source(path).text
        return bool(re.search(rf"(?:from|import)[ \t]+[\w.]*\b(?:{names})\b", text))

    def _turns_on(self, module: Module) -> bool:
        openers: list[ast.With | Function] = [*module.nodes(ast.With)]
        openers += module.nodes(ast.FunctionDef)
        regions = (_opened_by(module, node) for node in openers)
        return any(found and found.is_on and found.may_be_half for found in regions)


def _is_returned(module: Module, value: ast.expr, function: Function) -> bool:
    names = {last_name(target) for target in flow.targets(module, value)}
    results = [node.value for node in ast.walk(function) if isinstance(node, ast.Return)]
    return any(result is value or (result and last_name(result) in names) for result in results)


def _passed_to(module: Module, value: ast.expr) -> Iterator[tuple[Module, ast.arg]]:
    """The parameter that receives ``value``, if it is an argument for a function of the project."""
    call = next((outer for outer in module.ancestors(value) if isinstance(outer, ast.Call)), None)
    if call is None or value not in flow.arguments(call):
        return
    target = flow.callee(module, call, other_files=True)
    if target and isinstance(target.node, Function):
        passed = flow.parameters(target.node, call)
        for node in ast.walk(target.node.args):
            if isinstance(node, ast.arg) and passed.get(node.arg) is value:
                yield target.module, node


def _top_package(path: Path) -> Path:
    """The outermost package around a file, or the file itself."""
    while (path.parent / "__init__.py").is_file() and path != path.parent:
        path = path.parent
    return path


def _imports_from(module: Module, package: Path) -> bool:
    for alias in module.nodes(ast.alias):
        parts = import_path(module, alias).split(".")
        for dotted in filter(None, (parts[0], parts[0] and ".".join(parts[:-1]))):
            found = module.project.locate(module.path, dotted)
            if found and (found.is_relative_to(package) or package.is_relative_to(found)):
                return True
    return False
