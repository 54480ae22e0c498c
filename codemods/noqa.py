"""Comments that silence a finding."""

from __future__ import annotations

import re
import tokenize
from functools import lru_cache

from codemods.model import MIGRATION, Finding
from codemods.source import Source, split_lines

_NOQA = r"#\s*(?i:noqa)\b(?:\s*:\s*(?P<codes>(?:[A-Za-z]+[0-9]*\b[,\s]*)*))?"


def silences(source: Source, finding: Finding) -> bool:
    if not _may_reach(source.text, finding.line):  # Telling comments from strings is slow.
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


def _may_reach(text: str, line: int) -> bool:
    """Whether a line holds the word, or a later one that may continue it does."""
    return any(n == line or (n > line and continues) for n, continues in _mentions(text))


@lru_cache(maxsize=8)
def _mentions(text: str) -> list[tuple[int, bool]]:
    """Each line with the word, and whether it may end a string or follows a backslash."""
    lines = ["", *split_lines(lower)] if "noqa" in (lower := text.lower()) else []
    return [
        (number, '"' in line or "'" in line or lines[number - 1].rstrip().endswith("\\"))
        for number, line in enumerate(lines)
        if "noqa" in line
    ]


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
