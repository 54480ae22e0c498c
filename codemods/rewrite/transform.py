"""Find the libcst node for each edit, and make the edits that stay within one node."""

from __future__ import annotations

import ast
import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeAlias

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from codemods.edits import Append, Code, Edit, Insert, Remove, Rename, Replace, Wrap
from codemods.findings import FileError
from codemods.program.module import Module
from codemods.rewrite.blocks import Blocks
from codemods.rewrite.lists import add_argument, add_parameter, drop_names, edit_keyword
from codemods.rewrite.snippets import Snippets, shape

_Point: TypeAlias = tuple[int, int]
#: A statement is known by its start alone: the two parsers disagree on where a block ends.
_Key: TypeAlias = tuple[_Point, _Point | None]


class Transform(cst.CSTTransformer):
    def __init__(
        self,
        module: Module,
        edits: Sequence[Edit],
        snippets: Snippets,
        tree: cst.Module,
        line_offset: int,
    ) -> None:
        self.module, self.snippets, self.tree, self.line_offset = (
            module,
            snippets,
            tree,
            line_offset,
        )
        self.edits: dict[ast.AST, list[Edit]] = defaultdict(list)
        self.parts: set[ast.expr] = set()
        for edit in edits:
            is_item = isinstance(edit.node, ast.alias | ast.keyword)
            self.edits[module.index.parents[edit.node] if is_item else edit.node].append(edit)
            if isinstance(edit, Wrap):
                self.edits.setdefault(edit.last, [])
            elif isinstance(edit, Insert | Replace) and isinstance(edit.code, Code):
                self.parts.update(edit.code.parts)
        self.ast_nodes = self._match()
        self.blocks = Blocks(self.ast_nodes, self.edits, snippets, tree.default_indent)

    def run(self) -> cst.Module:
        return self.tree.visit(self)

    def _match(self) -> dict[cst.CSTNode, ast.AST]:
        wanted: dict[_Key, ast.AST] = {}
        for node in {*self.edits, *self.parts}:
            assert isinstance(node, ast.expr | ast.stmt)
            start, end = self.module.span(node)
            wanted[start, end if isinstance(node, ast.expr) else None] = node
        places = MetadataWrapper(self.tree, unsafe_skip_copy=True).resolve(PositionProvider)
        ast_nodes: dict[cst.CSTNode, ast.AST] = {}
        for cst_node, place in places.items():
            first = last = place
            if isinstance(cst_node, cst.Tuple | cst.GeneratorExp) and cst_node.lpar:
                first, last = (
                    places[cst_node.lpar[-1]],
                    places[cst_node.rpar[0]],
                )  # As ast counts them.
            start = first.start.line + self.line_offset, first.start.column
            end = last.end.line + self.line_offset, last.end.column
            if isinstance(cst_node, cst.BaseSmallStatement | cst.BaseCompoundStatement):
                key: _Key = start, None
            elif isinstance(cst_node, cst.BaseExpression):
                key = start, end
            else:
                continue
            if key in wanted:
                ast_nodes[cst_node] = wanted.pop(key)
        for node in wanted.values():
            if node in self.edits:
                line = getattr(node, "lineno", None)
                raise FileError(self.module.path, "libcst reads this code differently", line)
        return ast_nodes

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        node = self.ast_nodes.get(original_node)
        if node is not None:
            updated_node = self._edit(node, updated_node)
        return self.blocks.leave(original_node, updated_node)

    def _edit(self, node: ast.AST, updated: Any) -> Any:
        edits = self.edits.get(node, [])
        for edit in edits:
            if isinstance(edit, Append):
                add = add_argument if isinstance(updated, cst.Call) else add_parameter
                updated = add(updated, edit.code)
            elif isinstance(edit.node, ast.keyword):
                name = edit.name if isinstance(edit, Rename) else None
                updated = edit_keyword(updated, edit.node.arg, name)
        if isinstance(node, ast.Import | ast.ImportFrom):
            gone = {e.node for e in edits if isinstance(e, Remove)}
            indexes = {i for i, alias in enumerate(node.names) if alias in gone}
            if len(indexes) == len(node.names):
                edits.append(Remove(node))
            elif indexes:
                updated = drop_names(updated, indexes)
        if isinstance(node, ast.expr):
            for edit in edits:
                if isinstance(edit, Replace):
                    updated = self._replace(node, updated, edit)
            if node in self.parts:
                self.snippets.edited[node] = self._as_part(updated)
        return updated

    def _as_part(self, expression: cst.BaseExpression) -> str:
        """Its code, without the old parentheses unless they hold line breaks or comments."""
        code = self.tree.code_for_node(expression)
        if "\n" in code or "\r" in code or isinstance(expression, cst.Tuple | cst.GeneratorExp):
            return code
        return self.tree.code_for_node(expression.with_changes(lpar=(), rpar=()))

    def _replace(self, node: ast.expr, old: cst.BaseExpression, edit: Replace) -> Any:
        own_parentheses = isinstance(old, cst.Tuple | cst.GeneratorExp)
        bare = old if own_parentheses else old.with_changes(lpar=(), rpar=())
        self.snippets.edited[node] = self.tree.code_for_node(bare)
        text = self.snippets.text(edit.code)
        new = self.snippets.expression(f"({text})")
        if old.lpar and not own_parentheses:
            return new.with_changes(
                lpar=[*old.lpar, *new.lpar[1:]], rpar=[*new.rpar[:-1], *old.rpar]
            )
        if self._fits_bare(node, text):
            return new.with_changes(lpar=new.lpar[1:], rpar=new.rpar[:-1])
        return new

    def _fits_bare(self, node: ast.expr, text: str) -> bool:
        """Whether ``text`` means the same in the place of ``node`` without parentheses."""
        parent = self.module.parent(node)
        if isinstance(parent, ast.expr) and not isinstance(parent, ast.FormattedValue):
            hole = ast.Name("__hole__", ast.Load())
            context = ast.unparse(copy.deepcopy(parent, {id(node): hole}))
        else:
            context = (
                "[_ for _ in __hole__]" if isinstance(parent, ast.comprehension) else "__hole__"
            )
        bare, wrapped = (shape(context.replace("__hole__", t)) for t in (text, f"({text})"))
        return bare == wrapped and shape(text) is not None
