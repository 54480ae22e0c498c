"""A file's imports of apex, or of the shim in its place, and what it does with each."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from codemods.files.walk import is_apex_package
from codemods.migration.imports import catalogue
from codemods.migration.imports.catalogue import AMP, is_amp
from codemods.program.module import Module
from codemods.program.names import import_path, qualified, resolve, within, without_clone
from codemods.program.project import Project
from codemods.program.scopes import bound_name
from codemods.program.syntax import is_load, is_store


class Use(NamedTuple):
    """An expression that names a module of apex (``member`` is empty) or something in it."""

    node: ast.expr
    member: str
    package: str = AMP

    @property
    def dotted(self) -> str:
        return f"{self.package}.{self.member}" if self.member else self.package


class Import(NamedTuple):
    """One name of an import statement."""

    alias: ast.alias
    statement: ast.stmt
    #: What it imports, without a final ``.*`` and without the folder of a clone.
    dotted: str
    uses: tuple[Use, ...]
    #: What it reaches that amp_shim's other modules do not have, amp included.
    gaps: tuple[str, ...]
    #: What it reaches that they do have.
    parts: tuple[str, ...]

    @property
    def binds_package(self) -> bool:
        """``import apex`` and ``import apex.parallel`` both bind the top-level package."""
        is_plain = isinstance(self.statement, ast.Import) and self.alias.asname is None
        return self.alias.name != "*" and (is_plain or self.dotted == "apex")


@dataclass(eq=False)
class AmpFile:
    module: Module
    #: The imported names that are there for amp, straight from apex or through another file.
    imports: list[ast.alias] = field(default_factory=list)
    #: Each ``import apex.amp`` through which the file also reaches other parts of apex.
    shared_imports: list[ast.alias] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    #: Whether amp still comes from apex, and not from the shim.
    on_apex: bool = False

    @property
    def initializes(self) -> bool:
        return any(use.member in ("initialize", "init") for use in self.uses)

    @property
    def is_neutral(self) -> bool:
        """Whether its native form also works in a script that runs on the shim."""
        casts = ("disable_casts", "float_function", "half_function")
        return bool(self.uses) and all(use.member in casts for use in self.uses)

    @property
    def first(self) -> ast.AST:
        aliases = [*self.imports, *self.shared_imports]
        return self.module.statement(aliases[0]) if aliases else self.uses[0].node


def member_of_amp(name: str | None) -> str | None:
    """``scale_loss`` for ``apex.amp.scale_loss``, empty for amp itself, None for other names."""
    package, *parts = (name or "").split(".")
    if package == "amp_shim" and not catalogue.OTHER_PARTS.intersection(parts[:1]):
        parts.insert(0, "amp")
    if package not in ("apex", "amp_shim") or parts[:1] != ["amp"]:
        return None
    return ".".join(part for part in parts if part not in ("amp", "frontend", "handle"))


def apex_imports(project: Project, module: Module) -> list[Import]:
    """The imports that name apex itself, or one of its compiled modules."""
    aliases = [a for a in module.nodes(ast.alias) if catalogue.is_apex(import_path(module, a))]
    if aliases and any(map(is_apex_package, project.folders_from(module.path.parent))):
        return []
    return [
        _read(module, alias, meaning)
        for alias in aliases
        if (meaning := qualified(project, module, alias))
    ]


def parts_of_shim(module: Module) -> Iterator[Use]:
    """The uses of the shim's other modules, by apex's names for them."""
    for alias in module.nodes(ast.alias):
        if within(spelled := import_path(module, alias), "amp_shim"):
            is_plain = isinstance(module.parent(alias), ast.Import) and not alias.asname
            uses = _uses(module, alias, "amp_shim" if is_plain else spelled.removesuffix(".*"))
            yield from (use for use in uses if catalogue.is_provided(use.dotted))


def scan(project: Project, module: Module) -> AmpFile | None:
    """What a file does with amp, also where another file of the project hands it on."""
    file = AmpFile(module)
    imported = {a: name for a in module.nodes(ast.alias) if (name := _behind(project, module, a))}
    bound = {bound_name(alias) for alias in imported} | _modules_of_the_project(project, module)
    bound |= catalogue.AMP_NAMES if "*" in module.index.top.bindings else set()
    for start in module.nodes(ast.Name):
        if start.id in bound and is_load(start):
            meaning = qualified(project, module, node := _with_attributes(module, start)[0])
            if (member := member_of_amp(meaning)) is not None:
                file.uses.append(Use(node, member))
                file.on_apex |= not within(meaning, "amp_shim")
    is_for_amp = bool(file.uses)
    for alias, meaning in imported.items():
        item = _read(module, alias, meaning)
        if meaning in ("apex", "amp_shim"):
            is_ours = not item.parts and all(use.package == AMP for use in item.uses)
        else:
            is_ours = member_of_amp(meaning) is not None
            is_for_amp |= is_ours
        file.imports += [alias] if is_ours else []
        if is_amp(item.dotted):
            file.shared_imports += [] if is_ours else [alias]
            is_for_amp = file.on_apex = True
    return file if is_for_amp else None


def _behind(project: Project, module: Module, alias: ast.alias) -> str | None:
    spelled = import_path(module, alias)
    if "amp" not in spelled and "apex" not in spelled and alias.name not in catalogue.AMP_NAMES:
        return None
    name = qualified(project, module, alias) or ""
    return name if within(name, "apex") or within(name, "amp_shim") else None


def _modules_of_the_project(project: Project, module: Module) -> set[str | None]:
    """Names through which ``compat.amp`` could be reached."""
    owners = (a.value for a in module.nodes(ast.Attribute) if a.attr in ("amp", "apex"))
    found: set[str | None] = set()
    for owner in owners:
        while isinstance(owner, ast.Attribute):
            owner = owner.value
        if isinstance(owner, ast.Name) and resolve(project, module, owner):
            found.add(owner.id)
    return found


def _read(module: Module, alias: ast.alias, meaning: str) -> Import:
    """``meaning`` is what the import binds. For a star, it is the module."""
    dotted = import_path(module, alias).removesuffix(".*")
    uses = tuple(_uses(module, alias, meaning))
    verdicts = {use: catalogue.gap(module, use.node, use.dotted) for use in uses}
    gaps = [gap for gap in verdicts.values() if gap]
    parts = [use.dotted for use in uses if not verdicts[use] and use.dotted != "apex"]
    if catalogue.is_provided(dotted):
        parts += [] if uses else [dotted]
    elif not gaps and dotted != "apex":
        gaps = [dotted]
    distinct = (tuple(dict.fromkeys(names)) for names in (gaps, parts))
    return Import(alias, module.statement(alias), dotted, uses, *distinct)


def _uses(module: Module, alias: ast.alias, meaning: str) -> Iterator[Use]:
    name = bound_name(alias) or ""
    for start in module.nodes(ast.Name) if name == "*" else module.named(name):
        if not isinstance(start, ast.Name) or is_store(start):
            continue
        bindings = module.bindings(start.id, start)
        if name != "*" and alias in bindings:
            yield _use(module, start, meaning)
        elif name == "*" and not bindings and catalogue.is_exported(meaning, start.id):
            yield _use(module, start, f"{meaning}.{start.id}")


def _use(module: Module, start: ast.Name, meaning: str) -> Use:
    node, attributes = _with_attributes(module, start)
    dotted = without_clone(".".join([meaning, *attributes]))
    if (member := member_of_amp(dotted)) is not None:
        return Use(node, member)
    package, member = catalogue.split(dotted.replace("amp_shim", "apex", 1))
    return Use(node, member, package)


def _with_attributes(module: Module, node: ast.expr) -> tuple[ast.expr, list[str]]:
    attributes = []
    while isinstance(parent := module.parent(node), ast.Attribute):
        node = parent
        attributes.append(parent.attr)
    return node, attributes
