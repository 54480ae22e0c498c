"""Gives a script the ``--local_rank`` option that it declares.

torchrun passes no option, so a script would keep its default, and each process would train alone.
``torch.distributed.launch`` has passed ``--local-rank`` since PyTorch 2.0. Both set ``LOCAL_RANK``.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from types import ModuleType

TYPE_CHECKING = False  # Importing typing would slow the start of every interpreter.
if TYPE_CHECKING:
    from typing import Any

_SPELLINGS = ("--local_rank", "--local-rank")


def with_rank(arguments: Iterable[str], declared: Container[str], rank: str) -> list[str]:
    """A command line that has the rank, spelled as the parser declares it."""
    arguments = list(arguments)
    known = [spelling for spelling in _SPELLINGS if spelling in declared]
    if not known:
        return arguments
    given = False
    for index, argument in enumerate(arguments):
        if argument == "--":
            break
        name, equals, value = str(argument).partition("=")
        if name in _SPELLINGS:
            given = True
            arguments[index] = f"{name if name in known else known[0]}{equals}{value}"
    return arguments if given else [f"{known[0]}={rank}", *arguments]


def _argparse(rank: str, argparse: ModuleType) -> None:
    # Every public way to parse ends in this method, with `sys.argv` filled in.
    parse = argparse.ArgumentParser._parse_known_args

    def _parse_known_args(self: Any, arguments: list[str], *args: Any, **kwargs: Any) -> Any:
        return parse(self, with_rank(arguments, self._option_string_actions, rank), *args, **kwargs)

    argparse.ArgumentParser._parse_known_args = _parse_known_args


def _click(rank: str, core: ModuleType) -> None:
    parse = core.Command.parse_args

    def parse_args(self: Any, ctx: Any, args: list[str]) -> Any:
        declared = [name for param in self.params for name in param.opts]
        return parse(self, ctx, with_rank(args, declared, rank))

    core.Command.parse_args = parse_args


def _absl(rank: str, flags: ModuleType) -> None:
    parse = flags.FlagValues.__call__

    def __call__(self: Any, argv: list[str], *args: Any, **kwargs: Any) -> Any:
        arguments = with_rank(argv[1:], [f"--{name}" for name in self], rank)
        return parse(self, [*argv[:1], *arguments], *args, **kwargs)

    flags.FlagValues.__call__ = __call__


#: For the module of each command-line parser, what to do to it once it has been imported.
PARSERS = {"argparse": _argparse, "click.core": _click, "absl.flags": _absl}
