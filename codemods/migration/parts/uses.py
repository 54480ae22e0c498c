"""A file's imports of apex, and what it does with each."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from codemods.files.walk import is_apex_package
from codemods.migration.parts import catalogue
from codemods.program.module import Module
from codemods.program.names import import_path, within
from codemods.program.program import Program
from codemods.program.scopes import bound_name
from codemods.program.syntax import is_constant, is_load, root


class Use(NamedTuple):
    """A read of an imported name, with the attributes that follow: ``apex.parallel.LARC``."""

    root: ast.Name
    node: ast.Name | ast.Attribute
    dotted: str
    call: ast.Call | None

    @property
    def name(self) -> str:
        """The class or function, or nothing if this is a module."""
        return catalogue.split(self.dotted)[1]

    @property
    def gap(self) -> str | None:
        """What amp_shim lacks for this use. The bare package, as in ``if apex:``, lacks nothing."""
        if self.dotted != "apex" and not catalogue.is_provided(self.dotted):
            return self.dotted
        refused = catalogue.REFUSED_OPTIONS.get(self.name, ())
        for item in self.call.keywords if self.call else ():
            if item.arg in refused and not is_constant(item.value, False, None):
                return f"{self.dotted}({item.arg}=...)"
        return None


class Import(NamedTuple):
    """One name of an import statement."""

    alias: ast.alias
    statement: ast.stmt
    #: As the import spells it, without a final ``.*``.
    dotted: str
    uses: tuple[Use, ...]

    @property
    def binds_package(self) -> bool:
        """``import apex`` and ``import apex.parallel`` both bind the top-level package."""
        is_plain = isinstance(self.statement, ast.Import) and self.alias.asname is None
        return self.alias.name != "*" and (is_plain or self.dotted == "apex")

    @property
    def gaps(self) -> list[str]:
        """What it reaches that amp_shim's other modules do not have, amp included."""
        found = [gap for use in self.uses if (gap := use.gap)]
        if not found and self.dotted != "apex" and not catalogue.is_provided(self.dotted):
            found = [self.dotted]
        return list(dict.fromkeys(found))

    @property
    def parts(self) -> list[str]:
        """What it reaches that amp_shim does have."""
        found = [use.dotted for use in self.uses if not use.gap and use.dotted != "apex"]
        if not self.uses and catalogue.is_provided(self.dotted):
            found = [self.dotted]
        return list(dict.fromkeys(found))


def apex_imports(program: Program, module: Module, package: str = "apex") -> list[Import]:
    """The imports of ``package``, or of an extension of apex. Names start with ``apex``."""
    if any(map(is_apex_package, program.project.folders_from(module.path.parent))):
        return []
    found = []
    for alias in module.nodes(ast.alias):
        dotted = import_path(module, alias).removesuffix(".*")
        top = dotted.partition(".")[0]
        if top in (package, *catalogue.EXTENSIONS) and not _is_own(program, module, top):
            dotted = "apex" + dotted.removeprefix(package) if top == package else dotted
            uses = tuple(_uses(module, alias, dotted))
            found.append(Import(alias, module.statement(alias), dotted, uses))
    return found


def uses_in(program: Program, name: str) -> list[Use]:
    """Every read of one of apex's classes or functions, or of amp_shim's, in any file."""
    words = {name}
    for module in program.mentioning(name):
        words.update(a.asname for a in module.nodes(ast.alias) if a.name == name and a.asname)
    found = {}
    for node in (node for word in sorted(words) for node in program.named(word)):
        package, _, rest = program.qualified(node).partition(".")
        start = root(node)
        is_ours = package in ("apex", "amp_shim") and rest.endswith(f".{name}")
        if is_ours and is_load(node) and isinstance(start, ast.Name):
            found[node] = Use(start, node, f"apex.{rest}", program.call_of(node))
    return list(found.values())


def is_amp(dotted: str) -> bool:
    return within(dotted, "apex.amp")


def _is_own(program: Program, module: Module, name: str) -> bool:
    found = program.project.locate(module.path, name)
    return found is not None and not (found.is_dir() and name == "apex")


def _uses(module: Module, alias: ast.alias, dotted: str) -> Iterator[Use]:
    name = bound_name(alias)
    if isinstance(module.parent(alias), ast.Import) and alias.asname is None:
        dotted = dotted.partition(".")[0]
    for start in module.nodes(ast.Name):
        if start.id == name and not isinstance(start.ctx, ast.Store):
            if alias in module.bindings(start.id, start):
                yield _use(module, start, dotted)
        elif (
            name == "*" and _is_exported(dotted, start.id) and not module.bindings(start.id, start)
        ):
            yield _use(module, start, f"{dotted}.{start.id}")


def _is_exported(package: str, name: str) -> bool:
    if package == "apex":
        return name == "amp" or f"apex.{name}" in catalogue.PROVIDED
    return name in catalogue.STAR_GAPS or catalogue.is_provided(f"{package}.{name}")


def _use(module: Module, start: ast.Name, dotted: str) -> Use:
    node: ast.Name | ast.Attribute = start
    while isinstance(parent := module.parent(node), ast.Attribute):
        node, dotted = parent, f"{dotted}.{parent.attr}"
    return Use(start, node, dotted, module.call_of(node))
