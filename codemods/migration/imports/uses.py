"""Find every place where a file imports or uses apex's amp, or the shim in its place."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field

from codemods.program.module import Module
from codemods.program.names import import_path, qualified, resolve, within
from codemods.program.project import Project
from codemods.program.scopes import bound_name
from codemods.program.syntax import is_load, last_name

_PACKAGES = ("apex", "amp_shim")
#: What apex holds beside amp.
OTHER_PARTS = frozenset(
    """RNN contrib fp16_utils fused_dense install mlp multi_tensor_apply normalization optimizers
    parallel pyprof reparameterization transformer""".split()
)
_STAR_NAMES = frozenset(
    """amp disable_casts float_function half_function init initialize load_state_dict master_params
    promote_function register_float_function register_half_function register_promote_function
    scale_loss state_dict""".split()
)


@dataclass(frozen=True)
class Use:
    """An expression that names amp itself (``member`` is empty) or one of its members."""

    node: ast.expr
    member: str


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
    if package == "amp_shim" and not OTHER_PARTS.intersection(parts[:1]):
        parts.insert(0, "amp")
    if package not in _PACKAGES or parts[:1] != ["amp"]:
        return None
    return ".".join(part for part in parts if part not in ("amp", "frontend", "handle"))


def scan(project: Project, module: Module) -> AmpFile | None:
    file = AmpFile(module)
    imported = {
        alias: name
        for alias in module.nodes(ast.alias)
        if (name := _library_behind(project, module, alias))
    }
    bound = {bound_name(alias) for alias in imported} | _modules_of_the_project(project, module)
    has_star = "*" in module.index.top.bindings
    for node in module.nodes(ast.Name):
        if isinstance(node.ctx, ast.Load) and (
            node.id in bound or (has_star and node.id in _STAR_NAMES)
        ):
            _note_use(project, file, node)
    is_for_amp = bool(file.uses)
    for alias, name in imported.items():
        spelled = import_path(module, alias)
        if name not in _PACKAGES:
            is_ours = member_of_amp(name) is not None
            is_for_amp |= is_ours
        else:
            is_ours = _only_for_amp(module, alias)
            if within(spelled, "apex.amp"):
                is_for_amp = True
                file.shared_imports += [] if is_ours else [alias]
        file.imports += [alias] if is_ours else []
        file.on_apex |= within(spelled, "apex.amp")
    return file if is_for_amp else None


def _only_for_amp(module: Module, alias: ast.alias) -> bool:
    """Whether the package that ``import apex`` or a star import binds serves no other end."""
    package, *parts = alias.name.split(".")
    if parts[:1] not in ([], ["amp"]):
        return False
    for node in module.nodes(ast.Name):
        if package == "*":
            if node.id in OTHER_PARTS and not module.bindings(node.id, node):
                return False
        elif is_load(node) and node.id == bound_name(alias):
            member = last_name(module.parent(node))
            if member in OTHER_PARTS or (package == "apex" and member != "amp"):
                return False
    return True


def _library_behind(project: Project, module: Module, alias: ast.alias) -> str | None:
    spelled = import_path(module, alias)
    if spelled.partition(".")[0] not in _PACKAGES and not (
        "amp" in alias.name or "apex" in alias.name or alias.name in _STAR_NAMES
    ):
        return None
    name = qualified(project, module, alias)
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


def _note_use(project: Project, file: AmpFile, name: ast.Name) -> None:
    module = file.module
    node: ast.expr = name
    while isinstance(parent := module.parent(node), ast.Attribute):
        node = parent
    meaning = qualified(project, module, node)
    member = member_of_amp(meaning)
    if member is not None:
        file.uses.append(Use(node, member))
        file.on_apex |= within(meaning, "apex")
