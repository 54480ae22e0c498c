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


class Rule(NamedTuple):
    code: str
    name: str
    #: The user's page, in Markdown. Its first paragraph is the summary.
    doc: str
    #: The rule concerns the files that hold any of these words, or all files if there are none.
    triggers: Sequence[str] = ()
    check: Callable[[Module, Program, Options], Iterable[Finding]] | None = None
    #: In place of ``check``, for a rule whose fix spans files. The program's seeds are the
    #: files that the rule concerns.
    check_program: Callable[[Program, Options], Iterable[Finding]] | None = None
    #: In place of ``check``, for a rule that compares a file that fixes have changed with what it
    #: was. The triggers apply to the old text.
    tidy: Callable[[Module, Module, Program, Options], Iterable[Finding]] | None = None
    #: Whether a ``noqa`` comment that names no code silences the rule.
    obeys_bare_noqa: bool = True
    #: Whether its fix changes the results of code that runs, and so has to be asked for.
    changes_results: bool = False
    #: Whether such a fix is left out of this run.
    only_reports: bool = False

    @property
    def is_note(self) -> bool:
        """Whether the code only appears among what other rules say."""
        return not (self.check or self.check_program or self.tidy)

    def concerns(self, text: str) -> bool:
        return not self.is_note and any(word in text for word in self.triggers or [""])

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
                check_program=getattr(module, "check_program", None),
                tidy=getattr(module, "tidy", None),
                obeys_bare_noqa=getattr(module, "OBEYS_BARE_NOQA", True),
                changes_results=getattr(module, "CHANGES_RESULTS", False),
            )
        )
    return {rule.code: rule for rule in sorted(rules, key=lambda rule: rule.code)}


def is_note(code: str) -> bool:
    """A note tells the user something, and does not affect the exit status."""
    return code in all_rules() and all_rules()[code].is_note
