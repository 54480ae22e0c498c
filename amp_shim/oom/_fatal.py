"""Prints notes after the error that ends a program. The error itself is never touched.

``sys.excepthook`` would be the obvious place, but scripts and their loggers replace it. Python
leaves an uncaught exception in ``sys.last_value`` whatever the hook is, so we look at exit.
"""

import atexit
import importlib
import sys
from collections.abc import Callable
from typing import Any

Explainer = Callable[[BaseException], str | None]

_explainers: list[Explainer] = []


def register(explain: Explainer) -> Callable[[], None]:
    """Print what ``explain`` says of a fatal error, if anything. Returns a way to undo this."""

    def remove() -> None:
        _explainers.remove(explain)
        if not _explainers:
            atexit.unregister(_report_uncaught)
            _set_spawn_sys(sys)

    if not _explainers:
        atexit.register(_report_uncaught)
        _set_spawn_sys(_SpawnSys())
    _explainers.append(explain)
    return remove


def is_interactive() -> bool:
    """Whether this is a prompt or a notebook, which goes on after an error."""
    return hasattr(sys, "ps1")


def _report_uncaught() -> None:
    if not is_interactive():
        _report(getattr(sys, "last_value", None))


def notes(error: BaseException) -> list[str]:
    return [note for explain in list(_explainers) if (note := explain(error))]


def _report(error: BaseException | None) -> None:
    for note in [] if error is None else notes(error):
        # A logger that stood in for sys.stderr may have been closed by now.
        print(f"\n{note}", file=sys.__stderr__, flush=True)


class _SpawnSys:
    """Stands in for ``sys`` inside ``torch.multiprocessing.spawn`` alone.

    That module catches a worker's error to send it to the parent as text, then calls
    ``sys.exit``: the last moment at which the error and its tensors exist.
    """

    def __getattr__(self, name: str) -> Any:
        return getattr(sys, name)

    def exit(self, status: int = 0) -> None:
        try:
            _report(sys.exc_info()[1])
        finally:
            sys.exit(status)


def _set_spawn_sys(value: object) -> None:
    vars(importlib.import_module("torch.multiprocessing.spawn"))["sys"] = value
