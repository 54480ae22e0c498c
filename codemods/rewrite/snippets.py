"""Turn the code that an edit carries into libcst nodes, in the style of the file."""

from __future__ import annotations

import ast
import re
import warnings

import libcst as cst

from codemods.edits import Snippet
from codemods.program.module import Module


class Snippets:
    def __init__(self, module: Module, newline: str, indent: str) -> None:
        self.module = module
        self.newline = newline
        self.indent = indent
        #: The code of each part that has been visited, with the edits inside it made.
        self.edited: dict[ast.expr, str] = {}

    def statements(self, code: Snippet) -> list[cst.BaseStatement]:
        text = f"pass{self.newline}{self.text(code).rstrip()}{self.newline}"
        parsed = cst.parse_module(text).visit(_FixIndent(self.indent))
        return list(parsed.body[1:])

    def expression(self, code: Snippet) -> cst.BaseExpression:
        config = cst.PartialParserConfig(default_newline=self.newline)
        return cst.parse_expression(self.text(code), config)

    def text(self, code: Snippet) -> str:
        template = code if isinstance(code, str) else code.template
        template = re.sub(r"\r?\n", self.newline, template)
        if isinstance(code, str):
            return template
        texts = [self.edited.get(part) or self.module.text(part) for part in code.parts]
        chosen = [f"({text})" for text in texts]
        meaning = shape(template.format(*chosen))
        for index, text in enumerate(texts):
            trial = [*chosen[:index], text, *chosen[index + 1 :]]
            if shape(template.format(*trial)) == meaning:
                chosen = trial
        return template.format(*chosen)


def shape(code: str) -> str | None:
    """Equal for two texts that differ only in layout and needless parentheses."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.dump(ast.parse(code))
    except SyntaxError:
        return None


class _FixIndent(cst.CSTTransformer):
    def __init__(self, indent: str) -> None:
        self.indent = indent

    def leave_IndentedBlock(
        self, original_node: cst.IndentedBlock, updated_node: cst.IndentedBlock
    ) -> cst.IndentedBlock:
        return updated_node.with_changes(indent=self.indent)
