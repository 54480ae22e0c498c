"""Whether a piece of code runs under autocast, or under apex's casts."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from codemods.program.calls import Calls
from codemods.program.origins import is_initialize
from codemods.program.program import Program, closure
from codemods.program.scopes import Function
from codemods.program.syntax import argument, is_constant, last_name, parts
from codemods.program.values import Flow
from codemods.torch_api import objects

_DISABLING = ("fp32", "float_function", "disable", "no_amp", "noamp", "no_autocast")
_MAX_FUNCTIONS = 50
_REGISTERS = re.compile(r"(?i)@[\w.]*regist|\.register(?:_module|_model)?\(")


class Region(NamedTuple):
    """A ``with`` block or a decorated function that turns autocast on or off, or apex's setup."""

    node: ast.With | Function | ast.Call
    is_on: bool
    #: False where the code says bfloat16, or leaves the CPU to its bfloat16.
    may_be_half: bool = True
    is_cpu: bool = False
    caches: bool = True

    @property
    def is_apex(self) -> bool:
        return isinstance(self.node, ast.Call)


class Autocast:
    """Get it with ``program.cached(Autocast)``."""

    def __init__(self, program: Program) -> None:
        self.program, self.calls = program, program.cached(Calls)

    def region(self, node: ast.AST) -> Region | None:
        """The innermost region around a node in its own function."""
        around = (*self.program.ancestors(node), self.program.routine(node))
        return next(filter(None, map(self._opened_by, around)), None)

    def regions(self, *nodes: ast.AST) -> list[Region]:
        """Those that may be on when a node runs. A network is what autocast is put around."""
        program, found = self.program, []
        pending, seen = list(nodes), set[ast.AST]()
        for node in pending:
            routine = program.routine(node)
            if region := self.region(node):
                found.append(region)
            elif not self._everywhere:
                break
            elif routine not in seen and len(seen) < _MAX_FUNCTIONS:
                seen.add(routine)
                callers = self._callers(routine) if isinstance(routine, Function) else []
                anywhere = self._everywhere if callers is None else () if callers else self._at_o1
                found += (r for r in anywhere if self._run_together(routine, r.node))
                pending += callers or ()
        return [region for region in found if region.is_on]

    def _run_together(self, first: ast.AST, second: ast.AST) -> bool:
        paths = self.program.whole.cached(_used_with, self.program.module(first).path)
        return paths is None or self.program.module(second).path in paths

    def _callers(self, function: Function) -> list[ast.Call] | None:
        """None for the forward pass of a network."""
        program, cls = self.program, self.program.class_of(function)
        if cls is None or function.name not in ("forward", "__call__"):
            return self.calls.callers(function)
        made = filter(None, map(program.call_of, program.references(cls)))
        uses = [use for instance in made for use in self.calls_of(instance)]
        # A loss is often kept outside, and on purpose.
        is_apart = "Loss" in cls.name or "Criterion" in cls.name or all(map(self.region, uses))
        return uses if (uses and is_apart) or function.name == "__call__" else None

    def holders(self, instance: ast.AST) -> list[ast.expr]:
        """The expressions that are surely this module, also moved or wrapped."""
        program = self.program

        def derive(node: ast.expr) -> ast.expr | None:
            parent, call = program.parent(node), program.call_around(node)
            if isinstance(parent, ast.Attribute):
                return program.call_of(parent) if parent.attr in objects.FLUENT_METHODS else None
            is_wrapped = last_name(call) in objects.MODULE_WRAPPERS
            return call if call and is_wrapped and call.args[:1] == [node] else None

        flow = Flow(self.calls, derive)
        flow.add(instance)
        return [node for node in flow.holders if node not in flow.doubtful]

    def calls_of(self, instance: ast.Call) -> list[ast.Call]:
        return list(filter(None, map(self.program.call_of, self.holders(instance))))

    @cached_property
    def _everywhere(self) -> list[Region]:
        """All the program's regions that may use float16."""
        program = self.program
        kinds = (ast.With, ast.FunctionDef)
        openers = (
            n for m in program.whole.mentioning("autocast") for k in kinds for n in m.nodes(k)
        )
        found = [*filter(None, map(self._opened_by, openers)), *self._setups()]
        return [region for region in found if region.is_on and region.may_be_half]

    @cached_property
    def _at_o1(self) -> list[Region]:
        """At O1, apex casts in all code. At O2 and O3 only the model is float16."""
        return [
            region
            for region in self._everywhere
            if isinstance(region.node, ast.Call)
            and not is_constant(argument(region.node, "opt_level", 3), "O2", "O3")
        ]

    def _setups(self) -> Iterator[Region]:
        program = self.program
        for module in (*program.whole.mentioning("apex"), *program.whole.mentioning("amp_shim")):
            for call in filter(None, map(module.call_of, module.named("initialize"))):
                if is_initialize(program.qualified(call.func)):
                    is_off = is_constant(argument(call, "opt_level", 3), "O0")
                    yield Region(call, not (is_off or _is_false(argument(call, "enabled", 2))))

    def _opened_by(self, node: ast.AST) -> Region | None:
        if isinstance(node, ast.With):
            items = [item.context_expr for item in node.items]
        elif isinstance(node, Function):
            items = node.decorator_list
        else:
            return None
        for item in reversed(items):
            values = map(
                self.program.assigned, self.program.definitions(getattr(item, "func", item))
            )
            meanings = (*self._returned(item), item, *filter(None, values))
            for part in (part for value in meanings for part in parts(value)):
                if not isinstance(part, ast.Call | ast.Name | ast.Attribute):
                    continue
                name = self.program.qualified(getattr(part, "func", part))
                if (
                    isinstance(part, ast.Call)
                    and name.startswith("torch.")
                    and name.endswith(".autocast")
                ):
                    return self._autocast(node, part, name)
                # What may turn it off in a way that we cannot read counts as off.
                is_own = isinstance(part, ast.Call) and "autocast" in last_name(part)
                casts = isinstance(part, ast.Call) and argument(part, "cast_inputs")
                if (
                    is_own
                    or casts
                    or (part is item and any(w in last_name(part) for w in _DISABLING))
                ):
                    return Region(node, is_on=False)
        return None

    def _returned(self, item: ast.expr) -> list[ast.expr]:
        """What the project's own ``autocast()`` gives, if it does nothing else."""
        if isinstance(item, ast.Call) and "autocast" in last_name(item):
            match self.calls.targets(item):
                case [ast.FunctionDef(body=[ast.Return(ast.Call() as value)])]:
                    return [value]
        return []

    def _autocast(self, node: ast.With | Function, call: ast.Call, name: str) -> Region:
        is_old = name.startswith(("torch.cuda.", "torch.cpu."))
        device = None if is_old else argument(call, "device_type", 0)
        is_cpu = name.startswith("torch.cpu.") or is_constant(device, "cpu")
        given = argument(call, "dtype", 1)
        dtypes = set(map(self.program.qualified, self.calls.sources(given))) if given else set()
        is_off = _is_false(argument(call, "enabled", 0 if is_old else 2)) or (
            bool(dtypes) and dtypes <= {"torch.float32", "torch.float"}
        )
        may_be_half = bool(dtypes - {"torch.bfloat16", "torch.float32"}) if given else not is_cpu
        caches = not _is_false(argument(call, "cache_enabled"))
        return Region(node, not is_off, may_be_half, is_cpu, caches)


def _used_with(program: Program, path: Path) -> set[Path] | None:
    """The files that the users of a file use. None if a registry may hand it to any file.

    A package's ``__init__`` imports much that a script never uses, so this follows the names.
    """
    project = program.project
    importers = closure([path], project.importers_of)

    @cache
    def used_by(user: Path) -> set[Path]:
        if (module := project.try_module(user)) is None:
            return set()
        # What a library imports inside a function is for some other occasion.
        aliases = program.add(module).nodes(ast.alias)
        aliases = [a for a in aliases if user in importers or not module.function(a)]
        found = set()
        for meaning in (meaning for alias in aliases for meaning in program.resolve(alias)):
            if isinstance(meaning, Path):
                folder = meaning.parent if meaning.stem == "__init__" else meaning
                found |= {meaning, *(p for p in project.imported_by(user) if folder in p.parents)}
            elif not isinstance(meaning, str):
                is_text = isinstance(program.assigned(meaning.node), ast.Constant)  # `__version__`
                found |= set() if is_text else {meaning.module.path}
        return found

    users = closure([path], lambda used: (user for user in importers if used in used_by(user)))
    if any(_REGISTERS.search(source.text) for source in project.readable(users)):
        return None
    return set(closure((u for u in users if u.stem != "__init__" or u == path), used_by))


def _is_false(node: ast.expr | None) -> bool:
    return is_constant(node, False, 0)
