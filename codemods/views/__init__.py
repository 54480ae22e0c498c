"""Find in-place writes to the views that autograd refuses to update.

- ``leads`` and ``tracing`` pick, from the text, the functions worth a look.
- ``exploration`` executes each of them abstractly, from ``roots``, alone and under its callers.
- A ``run`` goes through ``statements``, ``expressions`` and ``calls`` on the ``values`` in a
  ``state``. ``library``, ``layers`` and ``primitives`` model torch and Python.
- ``writes`` and ``memory`` record each write, whether autograd refuses it and who can see it.
- ``verdicts`` turns faulty writes into findings, with a fix from ``rebind`` or ``reslice``.
"""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from codemods.views import leads

if TYPE_CHECKING:
    import ast

    from codemods.findings import Finding, Fix
    from codemods.program.module import Module


class Fault(Enum):
    PIECE = auto()
    BASE = auto()
    FUNCTION = auto()
    NO_GRAD = auto()


class Verdict(NamedTuple):
    fault: Fault
    node: ast.expr
    message: str
    fix: Fix | None


# The rules share one analysis of each file.
_known: WeakKeyDictionary[Module, list[Verdict]] = WeakKeyDictionary()


def has_leads(text: str) -> bool:
    """The trigger of the view rules."""
    return bool(leads.find(text))


def findings(module: Module, fault: Fault, code: str) -> Iterator[Finding]:
    if module not in _known:
        _known[module] = _verdicts(module) if has_leads(module.source.text) else []
    for verdict in _known[module]:
        if verdict.fault is fault:
            yield module.finding(verdict.node, code, verdict.message, verdict.fix)


def _verdicts(module: Module) -> list[Verdict]:
    # Most runs of the hook meet no lead, and need not pay for importing the analysis.
    from codemods.views.exploration import Exploration

    found = Exploration(module)
    found.confirm()
    if not found.faults:
        return []
    from codemods.views.verdicts import Verdicts

    return list(Verdicts(found))
