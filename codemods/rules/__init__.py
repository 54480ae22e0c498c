"""One file for each rule, found by import. A rule's docstring is its page in the manual."""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache

from codemods.model import Rule


@cache
def all_rules() -> dict[str, Rule]:
    """Every rule by its code, in the order of the codes."""
    rules = []
    for info in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{info.name}")
        rules.append(
            Rule(
                code=module.CODE,
                name=info.name.replace("_", "-"),
                doc=(module.__doc__ or "").strip(),
                triggers=getattr(module, "TRIGGERS", ()),
                check=getattr(module, "check", None),
                screen=getattr(module, "SCREEN", None),
            )
        )
    return {rule.code: rule for rule in sorted(rules, key=lambda rule: rule.code)}
