"""The rules' pages. ``python -m codemods.report.reference > docs/rules.md`` writes the manual's."""

from __future__ import annotations

import sys

from codemods.rules import Rule, all_rules

_INTRODUCTION = """\
<!-- Made from the docstrings in codemods/rules/ by:
     python -m codemods.report.reference > docs/rules.md -->

# Rules

`amp-migrate explain CODE` prints the same text. [Command line and settings](cli.md) says how to
select rules and how to silence a line.

A rule reports only what the code shows. The AMP and TORCH rules follow values through about 150 KB
of the files nearest to the one that they check, so in a large library they can miss a fault. What
Python and numpy have removed is left to pyupgrade and ruff (`ruff check --select UP,NPY --fix`).

| Code | Finds |
| --- | --- |"""


def page(rule: Rule) -> str:
    return f"## {rule.code}: {rule.name}\n\n{rule.doc}"


def index() -> str:
    return "\n".join(f"{rule.code:8} {rule.summary}" for rule in all_rules().values())


def manual() -> str:
    rules = all_rules().values()
    table = "\n".join([_INTRODUCTION, *map(_row, rules)])
    return "\n\n".join([table, *map(page, rules)]) + "\n"


def _row(rule: Rule) -> str:
    summary = rule.summary.replace("|", r"\|")
    return f"| [{rule.code}](#{rule.code.lower()}-{rule.name}) | {summary} |"


if __name__ == "__main__":
    sys.stdout.buffer.write(manual().encode())
