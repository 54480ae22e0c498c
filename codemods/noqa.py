"""Comments that silence a finding."""

from __future__ import annotations

import re
import tokenize
from functools import lru_cache

from codemods.model import MIGRATION, Finding
from codemods.source import Source, split_lines

_NOQA = r"#\s*(?i:noqa)\b(?:\s*:\s*(?P<codes>(?:[A-Za-z]+[0-9]*\b[,\s]*)*))?"


def silences(source: Source, finding: Finding) -> bool:
    # Telling comments from strings is slow, and most of these stand above, among the imports.
    if finding.line > _last_mention(source.text):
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
def _last_mention(text: str) -> int:
    """The last line that holds the word, or 0."""
    before, word, _ = text.lower().rpartition("noqa")
    return len(split_lines(before + word))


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
