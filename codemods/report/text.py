"""The report for people. It is coloured here, and click strips that for all but terminals."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from click import style

from codemods.engine.outcome import FIXES, Entry, Kind, Outcome

_SECTIONS = (
    ("Went native", "green", (Kind.NATIVE,)),
    ("On the shim, and why", "cyan", (Kind.SHIM, Kind.REASON)),
    ("Other fixes", "green", (Kind.FIXED,)),
    ("Changes in meaning", "yellow", (Kind.NOTE,)),
    ("Needs a person", "red", (Kind.OPEN,)),
)


def shown_path(path: Path) -> str:
    """Relative to the working folder if it lies there."""
    folder = Path.cwd()
    return str(path.relative_to(folder) if path.is_relative_to(folder) else path)


def findings(outcome: Outcome) -> Iterator[str]:
    if outcome.mode == "check":
        yield from (_line(entry, "red") for entry in outcome.of_kind(Kind.OPEN))
        return
    for title, colour, kinds in _SECTIONS:
        if entries := outcome.of_kind(*kinds):
            yield style(f"{title}:", bold=True)
            yield from (f"  {_line(entry, colour)}" for entry in entries)
            yield ""
    if outcome.of_kind(Kind.NATIVE):
        before = " --before HEAD" if outcome.mode == "write" else ""
        yield f"To see that training stays the same: amp-migrate verify{before} -- YOUR COMMAND"


def errors(outcome: Outcome) -> Iterator[str]:
    label = style("error:", fg="red", bold=True)
    for entry in outcome.of_kind(Kind.ERROR):
        yield f"{_place(entry)}: {label} {printable(entry.message)}"


def totals(outcome: Outcome) -> str:
    parts = [f"Checked {_count(outcome.files, 'file')}"]
    remaining = len(outcome.of_kind(Kind.OPEN))
    if outcome.mode == "check":
        parts.append(_count(remaining, "finding") if remaining else "no findings")
    else:
        verb = "changed" if outcome.mode == "write" else "would change"
        fixes = _count(len(outcome.of_kind(*FIXES)), "fix", "fixes")
        parts.append(
            f"{verb} {len(outcome.changes)} ({fixes})" if outcome.changes else "no changes"
        )
        if remaining:
            parts.append(f"{_count(remaining, 'finding')} left")
    if failures := len(outcome.of_kind(Kind.ERROR)):
        parts.append(_count(failures, "error"))
    return style(", ".join(parts) + ".", bold=True)


def coloured_patch(patch: bytes) -> str:
    """For a terminal, where the file's own control characters must not act."""
    colours = {"+": "green", "-": "red", "@": "cyan"}
    lines = (os.fsdecode(line).expandtabs() for line in patch.splitlines())
    return "\n".join(style(printable(line), fg=colours.get(line[:1])) for line in lines)


def _line(entry: Entry, colour: str) -> str:
    code = style(entry.code, fg=colour)
    return f"{_place(entry)}:{entry.column}: {code} {printable(entry.message)}"


def _place(entry: Entry) -> str:
    line = f"cell {entry.cell.number}:{entry.cell.line}" if entry.cell else entry.line
    return f"{printable(shown_path(entry.path))}:{line}"


def printable(text: str) -> str:
    """One entry is one line, and nothing from the user's files can steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number} {noun if number == 1 else plural or f'{noun}s'}"
