"""Merge the two arms of ``if args.fp16:`` where a disabled scaler makes them the same."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from codemods.migration.imports.uses import member_of_amp
from codemods.program.syntax import arguments, is_constant, is_pure, parts
from codemods.training.precision.analysis import Training
from codemods.training.precision.parameters import holds_exactly


@dataclass
class Merge:
    branch: ast.If | ast.IfExp
    #: Whether amp is in the first arm.
    keeps_body: bool
    #: Each ``master_params`` call, with the other arm's words for the same parameters.
    parameters: dict[ast.Call, ast.expr]


class Arms:
    """``is_plain`` if the arms will use a GradScaler, which alone decides whether to scale."""

    def __init__(self, masters: Sequence[ast.Call], training: Training, is_plain: bool) -> None:
        self.backwards = {backward.statement: backward for backward in training.backwards}
        self.masters = {call: (arguments(call) or [call])[0] for call in masters}
        self.training, self.program, self.is_plain = training, training.program, is_plain

    def merges(self) -> Iterator[Merge]:
        sites: list[ast.AST] = [*self.backwards, *self.masters]
        around = (outer for site in sites for outer in self.program.ancestors(site))
        for branch in dict.fromkeys(n for n in around if isinstance(n, ast.If | ast.IfExp)):
            arms = [branch.body, branch.orelse]
            for amp_arm, plain_arm in (arms, arms[::-1]) if is_pure(branch.test) else ():
                found: dict[ast.Call, ast.expr] = {}
                if self._alike(amp_arm, plain_arm, found):
                    yield Merge(branch, amp_arm is branch.body, found)
                    break

    def _alike(self, amp: object, plain: object, found: dict[ast.Call, ast.expr]) -> bool:
        if isinstance(amp, ast.With) and amp in self.backwards:
            backward = self.backwards[amp]
            unscaled = backward.plain
            if unscaled is None or plain is not self.program.statement(unscaled):
                return False
            is_same = self._alike(arguments(backward.call), arguments(unscaled), found)
            return is_same and (self.training.runs.is_off(unscaled) or self._is_option(amp))
        if isinstance(amp, ast.Call) and amp in self.masters and isinstance(plain, ast.expr):
            found[amp] = plain
            return holds_exactly(self.masters[amp], plain, self.training.models)
        if isinstance(amp, list) and isinstance(plain, list):
            kept = [item for item in amp if not self._imports_amp(item)]
            return len(kept) == len(plain) and all(
                self._alike(*pair, found) for pair in zip(kept, plain, strict=True)
            )
        if isinstance(amp, ast.AST):
            return type(amp) is type(plain) and all(
                self._alike(value, getattr(plain, name), found)
                for name, value in ast.iter_fields(amp)
            )
        return amp == plain

    def switches(self) -> Iterator[tuple[ast.If, ast.stmt]]:
        """Each choice between a scaled pass and a plain one that the scaler can now make."""
        for statement, backward in self.backwards.items():
            branch = self.program.parent(statement)
            is_open = backward.plain and not self.training.runs.is_off(backward.plain)
            if is_open and isinstance(branch, ast.If) and self._is_option(statement):
                yield branch, statement

    def _is_option(self, statement: ast.stmt) -> bool:
        """Whether the test around it is a flag that no loop sets.

        apex raised if that was on without a setup, and gave up small gradients if it was off.
        """
        branch, conditions = self.program.parent(statement), self.training.runs.conditions
        if not (self.is_plain and isinstance(branch, ast.If)):
            return False
        is_flag = all(
            isinstance(node, ast.Name | ast.Attribute | ast.UnaryOp)
            or is_constant(getattr(node, "comparators", [node])[0], None, "O0")
            for node in parts(branch.test)
        )
        stores = (
            s for s in conditions.stores(branch.test) if isinstance(s, ast.Name | ast.Attribute)
        )
        return is_flag and not any(map(self.program.loops, stores))

    def _imports_amp(self, node: object) -> bool:
        names = node.names if isinstance(node, ast.Import | ast.ImportFrom) else []
        return bool(names) and all(
            member_of_amp(self.program.qualified(a)) is not None for a in names
        )
