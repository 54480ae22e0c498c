"""Comments that silence a finding."""

from __future__ import annotations

import re
import tokenize
from functools import lru_cache

from codemods.files.source import Source, split_lines
from codemods.findings import MIGRATION, Finding

_NOQA = r"#\s*(?i:noqa)\b(?:\s*:\s*(?P<codes>(?:[A-Za-z]+[0-9]*\b[,\s]*)*))?"


def silences(source: Source, finding: Finding) -> bool:
    # Telling comments from strings is slow, and most of these are about other lines.
    lines, last_continuation = _mentions(source.text)
    if finding.line not in lines and finding.line > last_continuation:
        return False
    for match in re.finditer(_NOQA, _comments(source.text).get(finding.line, "")):
        if match["codes"] is None:
            # Imports often carry a bare one for other linters. It must not stop a migration.
            if finding.code != MIGRATION:
                return True
        elif finding.code.startswith(_codes(match["codes"])):
            return True
    return False


def _codes(words: str) -> tuple[str, ...]:
    """Whole codes and families. Shorter prefixes, such as ``A``, are other linters' names."""
    return tuple(re.findall(r"\b[A-Z]{3,}[0-9]*\b", words.upper()))


@lru_cache(maxsize=8)
def _mentions(text: str) -> tuple[set[int], int]:
    """The lines that hold the word, and the last of them that may continue an earlier line."""
    lower = text.lower()
    lines = ["", *split_lines(lower)] if "noqa" in lower else []
    found = {number for number, line in enumerate(lines) if "noqa" in line}
    continuing = (
        number
        for number in found
        if '"' in lines[number] or "'" in lines[number] or lines[number - 1].rstrip()[-1:] == "\\"
    )
    return found, max(continuing, default=0)


@lru_cache(maxsize=8)
def _comments(text: str) -> dict[int, str]:
    """The comment for each line. One that cannot hold a comment takes the next that can."""
    lines = re.split(r"\r\n|\r|\n", text)
    comments: dict[int, str] = {}
    first = 1
    try:
        for token in tokenize.generate_tokens((f"{line}\n" for line in lines).__next__):
            if token.type == tokenize.COMMENT:
                comments.update(dict.fromkeys(range(first, token.start[0] + 1), token.string))
            elif token.type in (tokenize.NL, tokenize.NEWLINE):
                first = token.start[0] + 1
    except (SyntaxError, tokenize.TokenError):  # Not Python: a list of requirements, say.
        return dict(enumerate(lines, 1))
    return comments
