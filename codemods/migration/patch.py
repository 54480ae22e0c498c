"""Collect the edits and notes of one group."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, count
from pathlib import Path

from codemods.edits import Edit, Insert, Remove, Replace, Unwrap
from codemods.findings import Finding, Fix
from codemods.program.imports import library_name
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.program.scopes import Function, Try, bound_name
from codemods.program.syntax import is_pure, last_name, position


class Patch:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.edits: list[Edit] = []
        self.notes: list[Finding] = []
        #: What still needs a person once the edits are made.
        self.leftovers: list[Finding] = []
        self.new_files: dict[Path, str] = {}
        #: What the edits to each file are for.
        self._purposes: dict[Path, dict[str, None]] = defaultdict(dict)
        self._gone: set[ast.AST] = set()
        #: The new imports and helpers of each file.
        self._preamble: dict[tuple[Path, object], Edit] = {}

    def add(self, *edits: Edit) -> None:
        self.edits += edits

    def explain(self, at: ast.AST | Path, purpose: str) -> None:
        """Say why a file changes, for the summary."""
        self._purposes[at if isinstance(at, Path) else self.program.module(at).path][purpose] = None

    def remove(self, node: ast.stmt | ast.alias) -> None:
        self._gone.add(node)
        self.add(Remove(node))
        statement = self.program.statement(node)
        if self._gone.issuperset(getattr(statement, "names", [node])):
            self._gone.add(statement)

    def is_gone(self, node: ast.AST) -> bool:
        return any(n in self._gone for n in (node, *self.program.ancestors(node)))

    def is_settled(self, node: ast.AST) -> bool:
        """Whether an edit already says what becomes of ``node``."""
        return any(e.node is node and isinstance(e, Remove | Replace | Unwrap) for e in self.edits)

    def note(self, node: ast.AST, message: str) -> None:
        self.notes.append(self.program.module(node).finding(node, "APEX003", message))

    def unsolved(self, node: ast.AST, message: str) -> None:
        self.leftovers.append(self.program.module(node).finding(node, "APEX001", message))

    def library(self, library: str, at: ast.AST) -> str:
        """The name of a library at a place, imported if it has to be."""
        module = self.program.module(at)
        name, edits = library_name(self.program.project, module, library, at)
        for edit in edits:
            self._add_earliest((module.path, getattr(edit, "code", None)), edit)
        return name

    def fresh_name(self, wishes: Sequence[str], at: ast.AST) -> str:
        """A name for a short-lived variable that hides nothing in its routine."""
        routine = self.program.routine(at)
        taken = {bound_name(node) or last_name(node) for node in ast.walk(routine)}
        return _first_free(wishes, taken)

    def shared_name(
        self, wishes: Sequence[str], nodes: Sequence[ast.AST], taken: Iterable[str] = ()
    ) -> str:
        """A name that is new in the files of some nodes, and in those of their classes' kin."""
        program = self.program
        routines = [node if isinstance(node, Function) else program.routine(node) for node in nodes]
        kin = [
            c for cls in filter(None, map(program.class_of, routines)) for c in program.family(cls)
        ]
        modules = set(map(program.module, [*nodes, *kin]))
        # A constructor may turn its keywords into attributes.
        made = (program.call_of(node) for cls in kin for node in program.references(cls))
        keywords = (keyword.arg or "" for call in made if call for keyword in call.keywords)
        return _first_free(wishes, {*taken, *keywords}.union(*map(names_in, modules)))

    def helper_name(self, wish: str, at: ast.AST) -> str:
        return _first_free([wish], names_in(self.program.module(at), attributes=False))

    def place_for_helpers(self, at: ast.AST) -> ast.stmt:
        """The first top-level statement that defines something or holds ``at``."""
        module = self.program.module(at)
        return next(
            statement
            for statement in module.tree.body
            if isinstance(statement, Function | ast.ClassDef) or module.contains(statement, at)
        )

    def define(self, name: str, code: str, at: ast.AST) -> None:
        """Add a function or a class below the imports of a file, once."""
        module = self.program.module(at)
        body = module.tree.body
        stop = body.index(self.place_for_helpers(at))
        imports = [i for i in range(stop) if isinstance(body[i], ast.Import | ast.ImportFrom)]
        is_tidy = isinstance(body[stop], Function | ast.ClassDef) or not imports
        anchor = body[max(stop - 1, 0) if is_tidy else imports[-1]]
        edit = Insert(anchor, "\n\n" + code, after=stop > 0)
        self._add_earliest((module.path, name), edit)

    def _add_earliest(self, key: tuple[Path, object], edit: Edit) -> None:
        earlier = self._preamble.setdefault(key, edit)
        self._preamble[key] = min(earlier, edit, key=lambda edit: position(edit.node))

    def finish(self, summary: str) -> Fix:
        self._drop_empty_blocks()
        by_path: dict[Path, list[Edit]] = defaultdict(list)
        for edit in dict.fromkeys([*self._preamble.values(), *self.edits]):
            by_path[self.program.module(edit.node).path].append(edit)
        purposes = {path: "; ".join(found) for path, found in self._purposes.items()}
        fix = Fix(summary, dict(by_path), sorted(set(self.notes)))
        return fix._replace(new_files=self.new_files, purposes=purposes)

    def _drop_empty_blocks(self) -> None:
        """An ``if`` or ``try`` goes too when nothing is left inside it."""
        anchors = {edit.node for edit in self.edits if isinstance(edit, Insert)}
        pending = [node for node in self._gone if isinstance(node, ast.stmt)]
        while pending:
            parent = self.program.parent(pending.pop())
            if not isinstance(parent, ast.If | Try) or parent in self._gone:
                continue
            inside = {*parent.body, *parent.orelse, *getattr(parent, "finalbody", ())}
            if not inside <= self._gone - anchors:
                continue
            if isinstance(parent, ast.If) and not is_pure(parent.test):
                continue
            if not self.is_settled(parent):
                is_elif = self.program.module(parent).text(parent).startswith("elif")
                self.add(Remove(parent) if is_elif else Unwrap(parent))
            self._gone.add(parent)
            pending.append(parent)


def _first_free(wishes: Sequence[str], taken: set[str]) -> str:
    names = chain(wishes, (wishes[-1] + "_" * length for length in count(1)))
    return next(name for name in names if name not in taken)


def names_in(module: Module, attributes: bool = True) -> set[str]:
    """Every variable, and every attribute, that is named anywhere in a file."""
    used = module.spellings if attributes else (node.id for node in module.nodes(ast.Name))
    bound = (name for scope in module.index.opened.values() for name in scope.bindings)
    return {*used, *bound}
