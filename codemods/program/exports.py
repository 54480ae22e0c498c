"""Which other files take a name from this one.

Imports are read from the text, since parsing every file that spells a common name is too slow.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from codemods.program.module import Module
from codemods.program.project import Project
from codemods.program.scopes import bound_name

_FROM_IMPORT = r"from[ \t]+(\.*)([\w.]*)[ \t]+import[ \t]*(\([^)]*|(?:\\\r?\n|.)*)"


def importers(module: Module, name: str) -> Iterator[Path]:
    """The files that may read ``name`` from this one, directly or through others."""
    project, origins = module.project, [module.path]
    for origin in origins:
        stem = origin.parent.name if origin.stem == "__init__" else origin.stem
        # A package's own files can say `from . import name`.
        words = [stem, "from ."] if origin.stem == "__init__" else [stem]
        for path in dict.fromkeys(p for word in words for p in project.search(re.escape(word))):
            text = project.source(path).text
            if path in origins or not (name in text or "*" in text):
                continue
            if _imports(project, path, origin, name) or _reads_attribute(text, stem, name):
                origins.append(path)
                if re.search(rf"{re.escape(name)}\b", text):
                    yield path


def is_used_outside(module: Module, alias: ast.alias) -> bool:
    """Whether another file may count on the name that an import binds in this one."""
    name, scope = bound_name(alias), module.scope(alias)
    if name is None or name == "*" or scope.owner(name) is not module.index.top:
        return scope.is_class
    if module.path.stem == "__init__" or _is_listed(module, name):
        return True
    return (name[0].isupper() and _is_looked_up(module)) or any(importers(module, name))


def _is_looked_up(module: Module) -> bool:
    """Whether something picks a name of this file by a string, as a factory of optimizers does."""
    if re.search(r"(?<![\w.])(?:eval|globals|locals)\(|modules\[__name__", module.source.text):
        return True
    stem, project = re.escape(module.path.stem), module.project
    lookups = (rf"getattr\(\s*[\w.]*\b{stem}\s*,", rf"\.__dict__(?<=\b{stem}\.__dict__)")
    texts = (project.source(path).text for path in project.search(stem))
    return any(re.search(lookup, text) for text in texts for lookup in lookups)


def _imports(project: Project, path: Path, origin: Path, name: str) -> bool:
    return any(
        project.locate(path, dotted, len(dots)) == origin
        for dots, dotted, names in re.findall(_FROM_IMPORT, project.source(path).text)
        if names.startswith("*") or (name in names and name in re.findall(r"\w+", names))
    )


def _reads_attribute(text: str, stem: str, name: str) -> bool:
    if f".{name}" not in text:
        return False
    spellings = [stem, *re.findall(rf"{re.escape(stem)}[ \t]+as[ \t]+(\w+)", text)]
    return any(f"{spelling}.{name}" in text for spelling in spellings)


def _is_listed(module: Module, name: str) -> bool:
    lists = (module.statement(node) for node in module.nodes(ast.Name) if node.id == "__all__")
    return any(getattr(node, "value", None) == name for s in lists for node in ast.walk(s))
