"""The native calls, in the spelling of the target torch and with the quotes of the file."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Callable
from functools import cache
from string import Template

from codemods.findings import Options
from codemods.migration.native.helpers import TEMPLATES
from codemods.migration.patch import Patch
from codemods.program.module import Module


class Spelling:
    def __init__(self, options: Options, patch: Patch, dtype: str = "float16") -> None:
        self.device, self.dtype, self.patch = options.device_type, dtype, patch
        self.options = options
        self.is_old = not options.supports(2, 3)
        self._usual_quote = cache(_usual_quote)

    def quote(self, at: ast.AST) -> str:
        return self._usual_quote(self.patch.program.module(at))

    def quoted(self, code: str, at: ast.AST) -> str:
        """Code written with double quotes, in the file's quotes. Docstrings keep theirs."""
        parts = code.split('"""')
        parts[::2] = (part.replace('"', self.quote(at)) for part in parts[::2])
        return '"""'.join(parts)

    def autocast(self, at: ast.AST, *options: str) -> str:
        is_default = self.device == "cuda" and self.dtype == "float16"
        dtype = [] if is_default else [f"dtype={self.patch.library('torch', at)}.{self.dtype}"]
        return self._autocast(at, *dtype, *options)

    def autocast_off(self, at: ast.AST) -> str:
        return self._autocast(at, "enabled=False")

    def _autocast(self, at: ast.AST, *options: str) -> str:
        torch = self.patch.library("torch", at)
        function = f"{torch}.cuda.amp.autocast" if self.is_old else f"{torch}.autocast"
        return f"{function}({', '.join([*self.device_argument(at), *options])})"

    def scaler_class(self, at: ast.AST) -> str:
        return f"{self.patch.library('torch', at)}.{'cuda.' * self.is_old}amp.GradScaler"

    def device_argument(self, at: ast.AST) -> list[str]:
        return [] if self.is_old else [self.quoted(f'"{self.device}"', at)]

    def helper(self, wish: str, at: ast.AST) -> str:
        """The name of one of the ``TEMPLATES``, which is added to the file of ``at``."""
        template, top = Template(TEMPLATES[wish]), self.patch.place_for_helpers(at)
        words: dict[str, Callable[[], str]] = {
            "torch": lambda: self.patch.library("torch", top),
            "functools": lambda: self.patch.library("functools", top),
            "to_float32": lambda: self.helper("to_float32", at),
            "autocast_off": lambda: self.autocast_off(top),
            "other_device": lambda: "" if self.device == "cuda" else f'"{self.device}"',
            "dtype": lambda: self.dtype,
        }
        used = {word: make() for word, make in words.items() if f"${word}" in template.template}
        name = self.patch.helper_name(wish, at)
        self.patch.define(name, self.quoted(template.substitute(used, name=name), at), at)
        return name


def _usual_quote(module: Module) -> str:
    texts = (module.text(n) for n in module.nodes(ast.Constant) if isinstance(n.value, str))
    count = Counter(text[-1:] for text in texts if not text.endswith(('"""', "'''")))
    return "'" if count["'"] > count['"'] else '"'
