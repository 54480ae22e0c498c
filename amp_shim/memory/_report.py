"""Says once what ``--save-memory`` chose, and what it left alone."""

import sys
from collections.abc import Hashable

_said: set[Hashable] = set()


def say(text: str, topic: Hashable = None) -> None:
    """Nothing is said again on the same ``topic``, which by default is the text."""
    if (topic := topic or text) not in _said:
        _said.add(topic)
        # In one write, so that the lines of several ranks do not mix.
        print(f"amp_shim: --save-memory {text}\n", end="", file=sys.stderr, flush=True)


def tell_if_no_blocks() -> None:
    if not any(isinstance(topic, tuple) for topic in _said):
        say("has found no repeated blocks to recompute, outside compiled or sharded code.")


def tell_outcome(cls: type, reason: str | None, names: list[str]) -> None:
    """For the blocks of one class in one pass, with the reason if they were left alone."""
    if len(names) == 1:
        blocks = f"{names[0]} ({cls.__name__})"
    else:
        blocks = f"{len(names)} blocks of {cls.__name__}, from {names[0]} to {names[-1]}"
    text = f"leaves {blocks} alone: {reason}." if reason else f"recomputes {blocks}."
    say(text, topic=(cls.__module__, cls.__qualname__, reason))
