"""One of apex's functions is called on `torch.cuda.amp` or `torch.amp`, which never had it.

Somebody changed `from apex import amp` to `from torch.cuda import amp` and kept the calls, so the
script stops with `module 'torch.cuda.amp' has no attribute 'initialize'`.

Put apex's import back and run `amp-migrate`, which rewrites the calls too. There is no fix.
"""

from __future__ import annotations

from collections.abc import Iterator

from codemods.findings import Finding, Options
from codemods.program.module import Module
from codemods.program.program import Program, spelled
from codemods.program.versions import is_guarded
from codemods.torch_api import removed

CODE = "TORCH005"
TRIGGERS = ("amp",)


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    for name in sorted(removed.APEX_AMP):
        wrong = {f"torch.cuda.amp.{name}", f"torch.amp.{name}"}
        for node in spelled(module, name):
            meanings = program.resolve(node)
            if meanings and wrong.issuperset(meanings) and not is_guarded(program, node):
                message = (
                    f"{name} is apex's, and {meanings[0]} does not exist; restore "
                    "`from apex import amp` and run amp-migrate"
                )
                yield module.finding(node, CODE, message)
