"""The native calls, in the spelling of the target torch and with the quotes of the file."""

from __future__ import annotations

import ast
from functools import lru_cache

from codemods.findings import Options
from codemods.migration.patch import Patch

LINE_LENGTH = 100


class Spelling:
    def __init__(self, options: Options, patch: Patch) -> None:
        self.device, self.patch = options.device_type, patch
        self.is_old = not options.supports(2, 3)

    def quote(self, at: ast.AST) -> str:
        return _usual_quote(self.patch.program.module(at).source.text)

    def quoted(self, code: str, at: ast.AST) -> str:
        """Code written with double quotes, in the file's quotes. Docstrings keep theirs."""
        return '"""'.join(part.replace('"', self.quote(at)) for part in code.split('"""'))

    def autocast(self, at: ast.AST, *options: str, is_off: bool = False) -> str:
        torch = self.patch.library("torch", at)
        if self.is_old:
            return f"{torch}.cuda.amp.autocast({', '.join(options)})"
        dtype = [] if is_off else [f"dtype={torch}.float16"]
        return f"{torch}.autocast({', '.join([self._device(at), *dtype, *options])})"

    def new_scaler(self, target: str, enabled: str | None, at: ast.stmt) -> str:
        torch = self.patch.library("torch", at)
        values = [] if self.is_old else [self._device(at)]
        values += [f"enabled={enabled}"] if enabled else []
        head = f"{target} = {torch}.{'cuda.' * self.is_old}amp.GradScaler("
        line = f"{head}{', '.join(values)})"
        if at.col_offset + len(line) <= LINE_LENGTH:
            return line
        return f"{head}\n    {', '.join(values)}\n)"

    def _device(self, at: ast.AST) -> str:
        return self.quoted(f'"{self.device}"', at)


@lru_cache(maxsize=8)
def _usual_quote(text: str) -> str:
    text = text.replace('"""', "")
    return "'" if text.count("'") > text.count('"') else '"'
