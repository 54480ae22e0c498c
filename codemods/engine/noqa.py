"""Comments that silence a finding."""

from __future__ import annotations

import re
import tokenize
from collections.abc import Iterable
from functools import lru_cache

from codemods.findings import Finding, Place
from codemods.program.project import Project
from codemods.rules import all_rules

_NOQA = r"#\s*(?i:noqa)\b(?:\s*:\s*(?P<codes>(?:[A-Za-z]+[0-9]*\b[,\s]*)*))?"


def unsilenced(project: Project, findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if not _is_silenced(project, finding)]


def _is_silenced(project: Project, finding: Finding) -> bool:
    return any(
        _silences(_comments(source.text).get(place.line, ""), finding.code)
        for place in (Place(finding.path, finding.line), *finding.related)
        for source in project.readable([place.path])
        if "noqa" in source.text.lower()
    )


def _silences(comment: str, code: str) -> bool:
    for match in re.finditer(_NOQA, comment):
        if match["codes"] is None:
            if code not in all_rules() or all_rules()[code].obeys_bare_noqa:
                return True
        elif code.startswith(_codes(match["codes"])):
            return True
    return False


def _codes(words: str) -> tuple[str, ...]:
    """Whole codes and families. Shorter prefixes, such as ``A``, are other linters' names."""
    return tuple(re.findall(r"\b[A-Z]{3,}[0-9]*\b", words.upper()))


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
