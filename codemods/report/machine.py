"""The reports for other programs: JSON, GitHub's annotations and SARIF."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from codemods.engine.outcome import FIXES, Entry, Kind, Outcome
from codemods.files.walk import repository_of
from codemods.report.text import printable, shown_path
from codemods.rules import all_rules

_NOTES = (Kind.REASON, Kind.NOTE, Kind.MENTION)


def as_json(outcome: Outcome) -> str:
    entries = outcome.of_kind(*FIXES, *_NOTES, Kind.OPEN)
    return json.dumps([_json_object(entry) for entry in entries], indent=2)


def _json_object(entry: Entry) -> dict[str, Any]:
    return {
        "path": shown_path(entry.path),
        "cell": entry.cell.number if entry.cell else None,
        "line": entry.cell.line if entry.cell else entry.line,
        "column": entry.column,
        "code": entry.code,
        "message": entry.message,
        "status": "fixed" if entry.kind in FIXES else "note" if entry.kind in _NOTES else "open",
    }


def as_github(outcome: Outcome) -> str:
    lines = []
    for entry in outcome.of_kind(*_NOTES, Kind.OPEN, Kind.ERROR):
        line, column, message = _in_file(entry)
        path = _github_text(_from_repository(entry.path).as_posix())
        path = path.replace(":", "%3A").replace(",", "%2C")
        level = "notice" if entry.kind in _NOTES else "error"
        title = entry.code or "amp-migrate"
        place = f"file={path},line={line},col={column}"
        lines.append(f"::{level} {place},title={title}::{_github_text(message)}")
    return "\n".join(lines)


def _github_text(text: str) -> str:
    return printable(text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A"))


def as_sarif(outcome: Outcome) -> str:
    from importlib.metadata import version

    rules = [
        {
            "id": rule.code,
            "name": rule.name,
            "shortDescription": _sarif_text(rule.summary),
            "help": {"text": rule.doc, "markdown": rule.doc},
        }
        for rule in all_rules().values()
    ]
    failures = [_sarif_entry(entry) for entry in outcome.of_kind(Kind.ERROR)]
    results = outcome.of_kind(*_NOTES, Kind.OPEN)
    run = {
        "tool": {"driver": {"name": "amp-migrate", "version": version("amp-shim"), "rules": rules}},
        "invocations": [
            {"executionSuccessful": not failures, "toolExecutionNotifications": failures}
        ],
        "columnKind": "unicodeCodePoints",
        "results": [{"ruleId": entry.code, **_sarif_entry(entry)} for entry in results],
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2)


def _sarif_entry(entry: Entry) -> dict[str, Any]:
    line, column, message = _in_file(entry)
    path = _from_repository(entry.path)
    uri = path.as_uri() if path.is_absolute() else quote(os.fsencode(path.as_posix()))
    place = {"artifactLocation": {"uri": uri}, "region": {"startLine": line, "startColumn": column}}
    return {
        "level": "note" if entry.kind in _NOTES else "error",
        "message": _sarif_text(message),
        "locations": [{"physicalLocation": place}],
    }


def _sarif_text(text: str) -> dict[str, str]:
    """Braces would be placeholders, and ``[a](1)`` a link."""
    text = re.sub(r"\[([^][]*)\](?=\()", r"\\[\1\\]", text)
    return {"text": text.replace("{", "{{").replace("}", "}}")}


def _from_repository(path: Path) -> Path:
    """GitHub looks for a file from the top of the repository, wherever the command ran."""
    tops = filter(None, (repository_of(Path.cwd()), repository_of(path.parent), Path.cwd()))
    return next((path.relative_to(top) for top in tops if path.is_relative_to(top)), path)


def _in_file(entry: Entry) -> tuple[int, int, str]:
    """Line, column and message for a viewer that shows a notebook as its JSON."""
    if entry.cell is None:
        return entry.line, entry.column, entry.message
    message = f"cell {entry.cell.number}, line {entry.cell.line}: {entry.message}"
    return entry.line, 1, message


FORMATS: dict[str, Callable[[Outcome], str]] = {
    "json": as_json,
    "github": as_github,
    "sarif": as_sarif,
}
