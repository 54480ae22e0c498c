"""One file for each rule, found by import. A rule's docstring is its page in the manual."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from codemods.findings import Finding, Options
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.program.search import Trigger


class Rule(NamedTuple):
    code: str
    name: str
    #: The user's page, in Markdown. Its first paragraph is the summary.
    doc: str
    #: The rule runs on a file only if all of these hold for its text.
    triggers: Sequence[Trigger] = ()
    #: None for a code that only appears among the notes of another rule's fix.
    check: Callable[[Module, Program, Options], Iterable[Finding]] | None = None

    @property
    def summary(self) -> str:
        return " ".join(self.doc.partition("\n\n")[0].split())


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
            )
        )
    return {rule.code: rule for rule in sorted(rules, key=lambda rule: rule.code)}
