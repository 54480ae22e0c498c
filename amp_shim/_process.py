"""Every change that amp makes to PyTorch or the interpreter, and how to undo it.

A change has a name such as ``"casts/operators"``. Undoing a name undoes those below it too.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any


class Change(contextlib.ExitStack):
    """One change. Its callbacks undo it."""

    def replace(self, owner: Any, name: str, value: object) -> None:
        """Set an attribute until the change is undone."""
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)


_changes: dict[str, Change] = {}
_lock = threading.RLock()


def apply(name: str, make: Callable[[Change], object]) -> None:
    """Call ``make``, unless a change of this name is in force. If it raises, nothing is left."""
    with _lock:
        if name not in _changes:
            with Change() as change:
                make(change)
                _changes[name] = change.pop_all()


def in_force() -> list[str]:
    """The names of the changes, oldest first."""
    return list(_changes)


def undo(name: str) -> None:
    _undo([each for each in in_force() if f"{each}/".startswith(f"{name}/")])


def reset() -> None:
    _undo(in_force())


def _undo(names: list[str]) -> None:
    # Newest first, since a later change may wrap what an earlier one put in place.
    with _lock:
        for name in reversed(names):
            if (change := _changes.pop(name, None)) is not None:
                change.close()
