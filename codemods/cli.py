"""The ``amp-migrate`` command: its options, its output streams and its exit status."""

from __future__ import annotations

import importlib
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

import click

from codemods.engine import checking, discovery, runner
from codemods.engine import settings as config
from codemods.engine.outcome import Mode, Outcome
from codemods.files import storage
from codemods.report import machine, patch, reference, streams, text
from codemods.rules import all_rules

CallbackT = TypeVar("CallbackT", bound=Callable[..., None])

_ERROR, _INTERRUPTED = 2, 130
#: The key in the context of a sentence on the files that were changed, once there are any.
_WRITTEN = "written"
_CONTEXT = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


class _DefaultCommand(click.Command):
    """Runs itself, unless its first argument names another command."""

    def make_context(
        self, info_name: str | None, args: list[str], parent: Any = None, **extra: Any
    ) -> click.Context:
        commands = [check, explain]
        if args[:1] == ["verify"]:  # Loaded only now, to keep the start of `check` quick.
            commands.append(importlib.import_module("codemods.verify.command").verify)
        for command in commands:
            if args[:1] == [command.name]:
                name = f"{info_name} {args[0]}"
                return command.make_context(name, args[1:], parent, obj=self, **extra)
        return super().make_context(info_name, args, parent, **extra)

    def main(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().main(*arguments, **options)
        except OSError as error:  # click could not print its help, or a usage error.
            streams.give_up()
            _last_words(f"Error: cannot write the output: {error.strerror}")
            sys.exit(_ERROR)

    def invoke(self, ctx: click.Context) -> None:
        # Left to click and Python, these would all exit with 1, which means findings.
        try:
            click.Command.invoke(ctx.command, ctx)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except KeyboardInterrupt:
            _last_words(f"Interrupted. {ctx.meta.get(_WRITTEN, 'No file was changed.')}")
            ctx.exit(_INTERRUPTED)
        except (config.SettingError, streams.OutputError) as error:
            if _WRITTEN in ctx.meta or not isinstance(error.__cause__, BrokenPipeError):
                _last_words(f"Error: {error}", *filter(None, [ctx.meta.get(_WRITTEN)]))
            ctx.exit(_ERROR)
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
            ctx.exit(_ERROR)


def _last_words(*lines: str) -> None:
    with suppress(streams.OutputError):
        streams.echo(map(text.printable, lines), err=True)


def _setting(
    name: str, metavar: str, help: str, *, multiple: bool = False
) -> Callable[[CallbackT], CallbackT]:
    """An option that a settings file can hold too, and that is checked in the same way."""

    def parse(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
        if value is None or value == ():
            return None
        try:
            return config.parse(name, ",".join(value) if multiple else value)
        except config.SettingError as error:
            raise click.BadParameter(str(error)) from error

    return click.option(f"--{name}", metavar=metavar, help=help, multiple=multiple, callback=parse)


def _shared_options(callback: CallbackT) -> CallbackT:
    path = click.Path(exists=True, readable=False, allow_dash=True)
    options = [
        click.argument("paths", metavar="PATH...", nargs=-1, type=path),
        _setting(
            "select",
            "CODES",
            "Run only these codes or prefixes, such as VIEW,APEX001.",
            multiple=True,
        ),
        _setting("ignore", "CODES", "Leave out these codes or prefixes.", multiple=True),
        _setting(
            "exclude", "PATTERNS", "Leave these files alone (as in .gitignore).", multiple=True
        ),
        _setting("to", "[native|shim]", "With shim, only swap the imports.  [default: native]"),
        _setting("opt-level", "O1", "Go native at O1, also where the code may ask for O2 or O3."),
        _setting("device-type", "TYPE", "The device that new code names.  [default: cuda]"),
        _setting("target-torch", "VERSION", "The oldest torch that new code must run on."),
        click.option(
            "--format",
            "style",
            type=click.Choice(["text", "json", "github", "sarif"]),
            default="text",
            help="The form of the report.  [default: text]",
        ),
        click.option(
            "--stdin-filename",
            type=click.Path(dir_okay=False, readable=False, path_type=Path),
            help="The file that the code read from - stands for.",
        ),
        click.option(
            "--jobs",
            metavar="N",
            type=click.IntRange(min=1),
            help="Use at most N processes.  [default: all cores]",
        ),
    ]
    for option in reversed(options):
        callback = option(callback)
    return callback


@click.command("amp-migrate", cls=_DefaultCommand, context_settings=_CONTEXT)
@click.option("--diff", is_flag=True, help="Print the change as a patch and write nothing.")
@click.option("--add-amp", is_flag=True, help="Give mixed precision to plain fp32 training loops.")
@click.option(
    "--dtype",
    type=click.Choice(["float16", "bfloat16"]),
    help="The type that --add-amp computes in.  [default: float16]",
)
@_shared_options
@click.version_option(package_name="amp-shim", message="amp-migrate %(version)s")
def main(paths: tuple[str, ...], diff: bool, **options: Any) -> None:
    """Replace NVIDIA apex's amp with torch.amp, and fix in-place writes to views.

    Rewrites the Python files and notebooks at each PATH in place, and says what it did. A PATH
    of - reads standard input and writes standard output.

    \b
    Examples:
      amp-migrate --diff .                see the change first
      amp-migrate .                       make it
      amp-migrate --to shim .             only swap the imports
      amp-migrate verify -- COMMAND       show that training stays the same
      amp-migrate check .                 only report
      amp-migrate check --select VIEW .   only report in-place writes to views
      amp-migrate explain APEX001         read about a code

    \b
    Exit status:
      0  clean, or everything was fixed
      1  there are findings to fix by hand, or --diff printed a change
      2  an error
    """
    if not paths:
        raise click.UsageError("Name a file or folder, such as . for the current one.")
    if options["dtype"] and not options["add_amp"]:
        raise click.UsageError("--dtype only applies with --add-amp.")
    _run(paths, "diff" if diff else "write", **options)


@click.command(context_settings=_CONTEXT)
@_shared_options
def check(paths: tuple[str, ...], **options: Any) -> None:
    """Report findings in each PATH, or in the current folder, and change nothing.

    \b
    Examples:
      amp-migrate check train.py
      amp-migrate check --select VIEW --format github .

    Exits with 0 if clean, 1 for findings and 2 for an error.
    """
    _run(paths or (".",), "check", **options)


@click.command(context_settings=_CONTEXT)
@click.argument("code", required=False)
def explain(code: str | None) -> None:
    """Say what CODE finds, why it matters and how it is fixed. With no CODE, list them all."""
    if code is None:
        streams.echo([reference.index()])
        return
    rules = [rule for rule in all_rules().values() if rule.code.startswith(code.upper())]
    if not rules:
        raise config.unknown("code", code.upper(), all_rules())
    streams.echo(["\n\n".join(map(reference.page, rules))])


def _run(
    paths: tuple[str, ...],
    mode: Mode,
    style: str,
    stdin_filename: Path | None,
    jobs: int | None,
    **settings: Any,
) -> None:
    overrides = {key: value for key, value in settings.items() if value is not None}
    if "-" in paths or stdin_filename:
        if paths != ("-",):
            raise click.UsageError("To read standard input, give - as the only PATH.")
        outcome = _run_on_stdin(stdin_filename, overrides, mode)
        _report(outcome, style, stdout_is_taken=mode != "check")
    else:
        found = discovery.discover(map(Path, paths), overrides)
        with _progress(sum(len(p.targets) for p, _ in found.projects)) as advance:
            runs = runner.analyse(found, mode, jobs or checking.available_cores(), advance)
        # Once the writing has begun, Ctrl-C waits until the user knows what was written.
        with storage.signals_held() if mode == "write" else nullcontext():
            outcome = _write(found, runs) if mode == "write" else runner.outcome(found, runs, mode)
            _report(outcome, style, stdout_is_taken=mode == "diff")
    click.get_current_context().exit(outcome.exit_status)


def _run_on_stdin(name: Path | None, overrides: Mapping[str, Any], mode: Mode) -> Outcome:
    try:
        data = sys.stdin.buffer.read()
    except (AttributeError, OSError) as error:
        raise click.UsageError("Standard input is closed or cannot be read.") from error
    found = runner.discover_stdin(data, name, {**overrides, "may_add_files": False})
    outcome = runner.outcome(found, runner.analyse(found, mode), mode)
    if mode == "write":
        streams.write(outcome.changes[0].after.encode() if outcome.changes else data)
    return outcome


def _write(found: discovery.Discovery, runs: Sequence[runner.Run]) -> Outcome:
    for run in runs:
        runner.write(run)
    outcome = runner.outcome(found, runs, "write")
    if outcome.changes:
        click.get_current_context().meta[_WRITTEN] = text.written(outcome)
    return outcome


def _report(outcome: Outcome, style: str, stdout_is_taken: bool) -> None:
    if outcome.mode == "diff" and outcome.changes and streams.is_terminal():
        streams.echo([text.coloured_patch(patch.as_patch(outcome))])
    elif outcome.mode == "diff":
        streams.write(patch.as_patch(outcome))
    if style == "text":
        streams.echo(text.findings(outcome), err=stdout_is_taken)
    else:
        streams.echo(filter(None, [machine.FORMATS[style](outcome)]), err=stdout_is_taken)
    streams.echo(text.errors(outcome), err=True)
    if style == "text":
        streams.echo(text.totals(outcome), err=stdout_is_taken or outcome.mode == "check")


@contextmanager
def _progress(files: int) -> Iterator[checking.Progress]:
    if files < checking.FILES_PER_WORKER or not streams.is_terminal(err=True):
        yield lambda done: None
        return
    start = time.monotonic()
    with click.progressbar(
        range(files),
        label="Checking",
        file=sys.stderr,
        show_pos=True,
        show_eta=False,  # Following a training script takes a time that no count foretells.
        item_show_func=lambda _: f"{time.monotonic() - start:.0f} s",
        update_min_steps=0,
    ) as bar:
        yield bar.update
