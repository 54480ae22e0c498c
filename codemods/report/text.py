"""The report for people. It is coloured here, and click strips that for all but terminals."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from click import style

from codemods.engine.outcome import FIXES, Change, Entry, Kind, Outcome
from codemods.report.patch import folder_of_patch

_SECTIONS = (
    ("Went native", "green", (Kind.NATIVE,)),
    ("On the shim, and why", "cyan", (Kind.SHIM, Kind.REASON)),
    ("Other fixes", "green", (Kind.FIXED,)),
    ("Changes in behaviour, to review", "yellow", (Kind.NOTE,)),
    ("To fix by hand", "red", (Kind.OPEN,)),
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
        yield from _section(title, list(_merged(outcome.of_kind(*kinds), colour)))
    title = "Changed files" if outcome.mode == "write" else "Files that would change"
    yield from _section(title, list(map(_changed, outcome.changes)))
    yield from _mentions(outcome.of_kind(Kind.MENTION))
    yield from _dependencies(outcome)
    if outcome.mode == "diff" and (folder := folder_of_patch(outcome)) != Path.cwd():
        yield f"Apply the patch in {_path(folder)}."
    codes = {entry.code for entry in outcome.of_kind(*FIXES)}
    if any(code.startswith(("ADD", "APEX")) for code in codes):
        unwritten = " --add-amp" if "ADD001" in codes else ""
        before = " --before HEAD" if outcome.mode == "write" else unwritten
        yield f"To see that training stays the same: amp-migrate verify{before} -- YOUR COMMAND"


def _section(title: str, lines: Sequence[str]) -> Iterator[str]:
    if lines:
        yield from (style(f"{title}:", bold=True), *(f"  {line}" for line in lines), "")


def _merged(entries: Sequence[Entry], colour: str) -> Iterator[str]:
    """Each distinct message once, with its other places below it."""
    alike = defaultdict(list)
    for entry in entries:
        alike[entry.code, entry.message].append(entry)
    for first, *others in alike.values():
        yield _line(first, colour)
        yield from (f"  also {_place(entry)}:{entry.column}" for entry in others)


def _changed(change: Change) -> str:
    remarks = [] if change.before.exists else ["new"]
    remarks += map(printable, change.purposes)
    return _path(change.before.path) + (f" ({'; '.join(remarks)})" if remarks else "")


def _mentions(entries: Sequence[Entry]) -> Iterator[str]:
    if entries:
        places = _first_of(list(map(_place, entries)))
        yield f"Comments or messages still speak of apex (APEX003): {places}."


def _dependencies(outcome: Outcome) -> Iterator[str]:
    if not outcome.importers:
        return
    shim, apex = outcome.importers["amp_shim"], outcome.importers["apex"]
    subject = "With this change, the project" if outcome.mode == "diff" else "The project"
    if shim:
        yield f"{subject} still needs amp-shim: amp_shim is imported in {_some(shim)}."
    if apex:
        yield f"{subject} still needs apex or `python -m amp_shim`: see {_some(apex)}."
    if not (shim or apex):
        yield f"{subject} needs neither apex nor amp-shim."


def _some(paths: Sequence[Path]) -> str:
    return _first_of(list(map(_path, paths)))


def _first_of(names: Sequence[str], limit: int = 3) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if names[limit:] else "")


def errors(outcome: Outcome) -> Iterator[str]:
    label = style("error:", fg="red", bold=True)
    for entry in outcome.of_kind(Kind.ERROR):
        yield f"{_place(entry)}: {label} {printable(entry.message)}"


def totals(outcome: Outcome) -> Iterator[str]:
    if outcome.copies_of_apex:
        yield f"Left alone as a copy of apex: {_some(outcome.copies_of_apex)}"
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
    yield style(", ".join(parts) + ".", bold=True)


def written(outcome: Outcome) -> str:
    """For a run that ends early."""
    paths = [change.before.path for change in outcome.changes]
    return f"The run changed {_count(len(paths), 'file')}: {_some(paths)}."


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
    return f"{_path(entry.path)}:{line}"


def _path(path: Path) -> str:
    """GitHub Actions would take a line that begins with two colons for a command."""
    text = printable(shown_path(path))
    return f"./{text}" if text.lstrip().startswith("::") else text


def printable(text: str) -> str:
    """One entry is one line, and nothing from the user's files can steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number} {noun if number == 1 else plural or f'{noun}s'}"
