"""The ``amp-migrate`` command."""

from __future__ import annotations

import difflib
import json
import os
from pathlib import Path

import click

from codemods import discovery, engine
from codemods.model import Finding, Options
from codemods.rules import all_rules


@click.command()
@click.argument("paths", nargs=-1)
@click.option("--diff", is_flag=True)
@click.option("--device-type", default="cuda")
@click.option("--to", type=click.Choice(["native", "shim"]), default="native")
@click.option("--format", "style", type=click.Choice(["text", "json"]), default="text")
@click.option("--select", default="")
def main(
    paths: tuple[str, ...], diff: bool, device_type: str, to: str, style: str, select: str
) -> None:
    checking = paths[:1] == ("check",)
    options = Options(device_type, "shim" if to == "shim" else "native")
    rules = [
        rule for code, rule in all_rules().items() if code.startswith(tuple(select.split(",")))
    ]
    run = engine.check if checking else engine.migrate
    results = [run(p, rules, options) for p in discovery.projects(map(Path, paths[checking:]))]
    remaining = [finding for result in results for finding in result.remaining]
    for result in results:
        for before, after in result.changes.values():
            if diff:
                name = os.path.relpath(before.path)
                lines = difflib.unified_diff(before.lines, after.lines, name, name)
                click.echo("".join(lines), nl=False)
            else:
                after.write()
        for finding in result.fixed:
            assert finding.fix is not None
            click.echo(f"{_place(finding)}: {finding.fix.summary}", err=True)
        for note in result.notes:
            click.echo(f"{_place(note)}: {note.code} {note.message}", err=True)
        for error in result.errors.values():
            click.echo(f"{error.path}:{error.line or 1}: {error.cause}", err=True)
    if style == "json":
        fields = ("path", "line", "column", "code", "message")
        click.echo(json.dumps([{k: getattr(f, k) for k in fields} for f in remaining], default=str))
    else:
        for finding in remaining:
            click.echo(f"{_place(finding)}: {finding.code} {finding.message}")
    raise SystemExit(2 if any(result.errors for result in results) else int(bool(remaining)))


def _place(finding: Finding) -> str:
    return f"{os.path.relpath(finding.path)}:{finding.line}:{finding.column}"
