"""The values of global names, of imports and of the members of classes."""

from __future__ import annotations

import ast
import builtins
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from codemods.findings import FileError
from codemods.program.module import Module
from codemods.program.project import Project, module_at
from codemods.program.scopes import Function, bound_name
from codemods.views.outline import bindings, outline
from codemods.views.values import (
    Class,
    Closure,
    Deferred,
    Imported,
    Instance,
    Library,
    Value,
    Values,
    union,
    unknown,
)

_LIBRARIES = sys.stdlib_module_names | {"einops", "numpy", "torch"}


class Symbols:
    def __init__(self, project: Project, evaluate: Callable[[Module, ast.expr], Values]) -> None:
        self._project = project
        self._evaluate = evaluate
        self._globals: dict[tuple[Module, str], Values] = {}
        self._imports: dict[Imported, Values] = {}
        self._lineages: dict[Class, list[Value]] = {}
        self._members: dict[Class, dict[str, list[ast.stmt]]] = {}

    def named(self, module: Module, name: str) -> Values:
        """A global or a builtin."""
        if found := self._global(module, name):
            return found
        return (Library(f"builtins.{name}"),) if hasattr(builtins, name) else unknown()

    def bound(self, module: Module, statement: ast.stmt, name: str) -> Values:
        """What an import, a definition or an assignment at the top of a file binds to a name."""
        if isinstance(statement, ast.Import | ast.ImportFrom):
            aliases = [alias for alias in statement.names if bound_name(alias) == name]
            return tuple(_imported(module, statement, alias) for alias in aliases)
        if isinstance(statement, ast.ClassDef):
            return (Class(module, statement),)
        if isinstance(statement, Function):
            return (Closure(module, statement),)
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            if name in map(bound_name, targets):
                return self._evaluate(module, statement.value)
        return unknown()

    def resolve(self, values: Values) -> Values:
        """Look up the imported names among ``values``. This reads other files."""
        return union(*(self._follow(v) if isinstance(v, Imported) else (v,) for v in values))

    def mentions(self, imported: Imported, test: Callable[[str], bool]) -> bool:
        """Whether the file that defines a name passes a test, if possible without parsing it."""
        path, parts = self._file(imported)
        if path is None:
            return False
        try:
            source = self._project.source(path)
        except FileError:
            return False
        if f"def {parts[0]}(" in source.text or f"class {parts[0]}(" in source.text:
            return test(source.text)
        found = self.resolve((imported,))
        return any(test(v.module.source.text) for v in found if isinstance(v, Class | Closure))

    def lineage(self, cls: Class) -> list[Value]:
        """A class and its bases, nearest first."""
        if cls not in self._lineages:
            found = self._lineages[cls] = [cls]
            for node in cls.node.bases:
                for base in self.resolve(self._evaluate(cls.module, node)):
                    found += list(self.lineage(base)) if isinstance(base, Class) else [base]
        return self._lineages[cls]

    def derives(self, cls: Class, *endings: str) -> bool:
        """Whether one of its bases is a library's class whose dotted name has such an ending."""
        return any(isinstance(b, Library) and b.name.endswith(endings) for b in self.lineage(cls))

    def member(self, cls: Class, name: str, *, inherited: bool = False) -> Values:
        """A method or a class attribute. With ``inherited``, as ``super()`` finds it."""
        if not inherited and (found := self._own_member(cls, name)):
            return found
        bases = (base for base in self.lineage(cls)[1:] if isinstance(base, Class))
        return next(filter(None, (self._own_member(base, name) for base in bases)), ())

    def members(self, cls: Class) -> dict[str, list[ast.stmt]]:
        if cls not in self._members:
            self._members[cls] = bindings(cls.node.body)
        return self._members[cls]

    def made(self, deferred: Deferred) -> Values:
        if not deferred.made:
            classes = [v for v in self.resolve((deferred.cls,)) if isinstance(v, Class)]
            deferred.made = tuple(Instance(cls, deferred.arguments) for cls in classes) or unknown()
        return deferred.made

    def _own_member(self, cls: Class, name: str) -> Values:
        found = self.members(cls).get(name, [])
        methods = [node for node in found if isinstance(node, Function)]
        if methods:
            return (Closure(cls.module, methods[-1], cls=cls),)
        return union(*(self.bound(cls.module, statement, name) for statement in found))

    def _global(self, module: Module, name: str) -> Values:
        key = module, name
        if key not in self._globals:
            self._globals[key] = ()  # For definitions and imports that lead back to themselves.
            found = outline(module).names.get(name, [])
            values = union(*(self.bound(module, statement, name) for statement in found))
            self._globals[key] = values or next(self._starred(module, name), ())
        return self._globals[key]

    def _starred(self, module: Module, name: str) -> Iterator[Values]:
        for statement in () if hasattr(builtins, name) else outline(module).names.get("*", ()):
            assert isinstance(statement, ast.ImportFrom)
            origin = _imported(module, statement, ast.alias(name))
            if isinstance(origin, Imported):
                if found := self._locate(origin):
                    yield found
            elif name != "torch" and origin.name.startswith("torch."):
                yield (origin,)

    def _follow(self, imported: Imported) -> Values:
        if imported not in self._imports:
            self._imports[imported] = ()
            self._imports[imported] = self._locate(imported)
        return self._imports[imported] or (Library(".".join(imported.parts)),)

    def _locate(self, imported: Imported) -> Values:
        path, parts = self._file(imported)
        module = self._project.try_module(path) if path else None
        if module is None:
            return ()
        values = self._global(module, parts[0])
        for name in parts[1:]:
            values = union(*(self._attribute(value, name) for value in values))
        return self.resolve(values)

    def _file(self, imported: Imported) -> tuple[Path | None, list[str]]:
        """Go down the folders as far as a dotted name does. Gives the file and what is left."""
        parts = list(imported.parts)
        first = "" if imported.level else parts.pop(0)
        path = self._project.locate(imported.module.path, first, imported.level)
        while path and len(parts) > 1 and (inner := _submodule(path, parts[0])):
            path, parts = inner, parts[1:]
        return path if path and parts and path.is_file() else None, parts

    def _attribute(self, value: Value, name: str) -> Values:
        if isinstance(value, Class):
            return self._evaluate(value.module, _dotted(value.node.name, name))
        return (extended(value, name),) if isinstance(value, Library | Imported) else ()


def extended(value: Library | Imported, name: str) -> Library | Imported:
    if isinstance(value, Library):
        return Library(f"{value.name}.{name}")
    return Imported(value.module, value.level, (*value.parts, name))


def _imported(
    module: Module, statement: ast.Import | ast.ImportFrom, alias: ast.alias
) -> Library | Imported:
    if isinstance(statement, ast.ImportFrom):
        level, dotted = statement.level, ".".join(filter(None, [statement.module, alias.name]))
    else:
        level, dotted = 0, alias.name if alias.asname else alias.name.partition(".")[0]
    parts = tuple(dotted.split("."))
    if not level and parts[0] in _LIBRARIES:
        return Library(dotted)
    return Imported(module, level, parts)


def _submodule(path: Path, name: str) -> Path | None:
    folder = path.parent if path.name == "__init__.py" else path
    return module_at(folder, [name]) if folder.is_dir() else None


def _dotted(owner: str, name: str) -> ast.expr:
    return ast.parse(f"{owner}.{name}", mode="eval").body
