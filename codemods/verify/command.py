"""The ``verify`` command: its options, its progress and its exit status."""

from __future__ import annotations

import contextlib
import functools
import re
import shlex
import signal
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click

from codemods.engine.settings import Settings
from codemods.verify import coverage, plot, report, sources, verdict
from codemods.verify.records import CannotRun
from codemods.verify.runs import Runner
from codemods.verify.sandbox.view import Sandbox
from codemods.verify.verdict import Result, Versions

_STATUS = {"same": 0, "different": 1, "cannot tell": 2}
_INTERRUPTED = 130
_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_CONTEXT = {"ignore_unknown_options": True, "show_default": True, "max_content_width": 100}
_FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
_FILE = click.Path(dir_okay=False, path_type=Path)
_COUNT, _SEED = click.IntRange(min=1), click.IntRange(0, 2**31)
_SECONDS, _FORMAT = click.FloatRange(min=0, min_open=True), click.Choice(["text", "json"])
_REFUSED = re.compile(
    "cannot discard a write|Permission denied|Read-only file system|Value too large for defined"
)
_WRITE_ELSEWHERE = (
    "The command may have failed on a write that verify cannot discard on this system. Send that "
    "output to a new folder in the project, by a relative path."
)
_ALLOW_OVERLAYS = (
    " Or allow overlay mounts: in Docker, with --cap-add SYS_ADMIN --security-opt "
    "apparmor=unconfined."
)


class _EndsWithCommand(click.Command):
    """Keeps what follows ``--`` apart from the migration's options, which click would merge."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ctx.params["command"] = args[split + 1 :]
        return super().parse_args(ctx, args[:split])


@click.command(cls=_EndsWithCommand, context_settings=_CONTEXT)
@click.option("--before", metavar="REVISION", help="Compare this git revision with your files.")
@click.option("--steps", metavar="N", type=_COUNT, default=20, help="Stop after N optimizer steps.")
@click.option("--seed", metavar="N", type=_SEED, default=0, help="Seed torch, numpy and random.")
@click.option("--timeout", metavar="SECONDS", type=_SECONDS, help="Give up on a longer run.")
@click.option("--project", type=_FOLDER, help="The project's top.  [default: git's, or .]")
@click.option("--format", "style", type=_FORMAT, default="text", help="The form of the report.")
@click.option("--plot", "picture", type=_FILE, help="Draw the runs in a .png, .svg or .pdf file.")
@click.option(
    "--unprotected", is_flag=True, help="Run even if only Python's writes can be held back."
)
@click.help_option("-h", "--help")
@click.argument("migration", metavar="-- COMMAND...", nargs=-1, type=click.UNPROCESSED)
def verify(style: str, picture: Path | None, **options: Any) -> None:
    """Run COMMAND before and after the migration, and say whether training stayed the same.

    COMMAND runs a few times, for a few steps each. No file is changed. Any other option, such as
    --add-amp, goes to the migration.

    \b
    Examples:
      amp-migrate verify -- bash run_training.sh
      amp-migrate verify --before HEAD -- python train.py --fp16

    Exits with 0 for the same, 1 for different, and 2 if it cannot tell or cannot run.
    """
    if not options["command"]:
        raise click.UsageError("Give the training command after --, as in: -- python train.py")
    options["settings"] = settings = _settings(options.pop("migration"))
    if options["before"] and (unused := sorted(settings.keys() - {"opt_level"})):
        raise click.UsageError(
            f"With --before nothing is migrated, so --{unused[0].replace('_', '-')} has no use."
        )
    if sys.platform != "linux":
        raise click.UsageError("verify runs only on Linux.")
    context, progress = click.get_current_context(), _Progress(options["steps"])
    for number in _SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As nohup does.
            previous = signal.signal(number, _interrupt)
            context.call_on_close(functools.partial(signal.signal, number, previous))
    try:
        with contextlib.closing(progress):
            figure = picture and plot.new_figure(picture)
            result = _compare(progress, **options)
    except CannotRun as error:
        result = Result(reason=str(error))
    except KeyboardInterrupt:
        _echo(["Interrupted. The command was stopped, and the project is unchanged."], err=True)
        context.exit(_INTERRUPTED)
    _echo(report.as_text(result) if style == "text" else report.as_json(result).splitlines())
    if picture and "after" in result.runs:
        plot.draw(figure, result, picture)
    context.exit(_STATUS[result.verdict])


def _settings(arguments: Sequence[str]) -> dict[str, Any]:
    """The migration's options, as ``amp-migrate`` itself reads them."""
    migrate: click.Command = click.get_current_context().obj
    given = migrate.make_context("amp-migrate", [".", *arguments]).params
    if strays := given["paths"][1:]:
        raise click.UsageError(f"{strays[0]} is no option. The command goes after --.")
    if given["dtype"] and not given["add_amp"]:
        raise click.UsageError("--dtype only applies with --add-amp.")
    return {name: value for name, value in given.items() if name in Settings._fields and value}


def _interrupt(*_: object) -> None:
    """A second Ctrl-C must not cut the cleanup short."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _compare(
    progress: _Progress,
    command: Sequence[str],
    settings: dict[str, Any],
    before: str | None,
    project: Path | None,
    unprotected: bool,
    **limits: Any,
) -> Result:
    top = project or sources.find_project(Path.cwd())
    sandbox = _sandbox(top, command, unprotected)
    old = sources.at_revision(top, before) if before else {}
    new = {} if before else sources.migrated(top, {}, settings)
    if old == new:
        raise CannotRun(
            f"No tracked file differs from {before}, so there is nothing to compare."
            if before
            else f"amp-migrate would change nothing in {top}. To check a migration "
            "that is already made, name the revision from before it, as in --before HEAD."
        )
    versions = Versions(
        old,
        new,
        repaired=lambda: sources.migrated(top, old, {"ignore": ("APEX", "AMP")}),
        may_add_amp=lambda run: "apex" not in run.facts if before else "add_amp" in settings,
        coverage=lambda ran, *runs: coverage.measure(sources.texts(top, ran, new), command, *runs),
        accepts_o1="opt_level" in settings,
        is_for_cuda=sources.is_for_cuda(top, sources.texts(top, old, new), settings),
    )
    _echo(_banner(sandbox, limits["steps"]), err=True)
    runner = Runner(sandbox, changed=[*old, *new], progress=progress, **limits)
    result = verdict.verify(runner, versions)
    if _REFUSED.search(result.output or ""):
        result.notes.append(_WRITE_ELSEWHERE + _ALLOW_OVERLAYS * ("overlay" not in sandbox.method))
    return result


def _sandbox(project: Path, command: Sequence[str], unprotected: bool) -> Sandbox:
    if not Path.cwd().is_relative_to(project):
        raise CannotRun(f"Run verify from a folder inside the project, {project}.")
    if Path(tempfile.gettempdir()).resolve().is_relative_to(project):
        raise CannotRun(
            f"The project, {project}, holds the folder for temporary files. "
            "Name a smaller one with --project, or set TMPDIR."
        )
    sandbox = Sandbox(project, command)
    if sandbox.method == "none" and not unprotected:
        raise CannotRun(
            "This system has neither overlay mounts nor Landlock, so a shell command or native "
            "code could change your files. If they are safe to lose, as in a fresh container, add "
            f"--unprotected.{_ALLOW_OVERLAYS}"
        )
    return sandbox


def _banner(sandbox: Sandbox, steps: int) -> Iterable[str]:
    yield f"Running `{shlex.join(sandbox.command)}` several times, for up to {steps} steps each."
    held = "What Python writes" if sandbox.method == "none" else "What it writes"
    yield f"{held} is discarded. Effects over a network, such as a tracker's runs, still happen."


class _Progress:
    """One line for each run, which counts the steps where there is a terminal."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._shown: tuple[str, int] | None = None

    def __call__(self, label: str, done: int) -> None:
        shown, self._shown = self._shown, (label, done)
        is_new = shown is None or label != shown[0] or done < shown[1]
        if not sys.stderr.isatty():
            if is_new:
                click.echo(f"  {label} ...", err=True)
        elif self._shown != shown:
            start = "\n" if is_new and shown else "\r"
            click.echo(f"{start}  {label:18} step {done}/{self._steps}", nl=False, err=True)

    def close(self) -> None:
        if self._shown:
            click.echo("\n" if sys.stderr.isatty() else "", err=True)


def _echo(lines: Iterable[str], err: bool = False) -> None:
    """The command's output and the user's names must not steer the terminal."""
    encoding = (sys.stderr if err else sys.stdout).encoding or "utf-8"
    for line in lines:
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line.expandtabs())
        click.echo(text.encode(encoding, "backslashreplace").decode(encoding), err=err)
