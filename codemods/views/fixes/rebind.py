"""Make a write out of place, where nothing else can see it."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from codemods.edits import Code, Edit, Insert, Replace
from codemods.program.module import Module
from codemods.program.syntax import is_pure, last_name
from codemods.torch_api import inplace, saved
from codemods.views.data import Step, Write
from codemods.views.fixes import placement


class Rebind:
    """The fix for all executions of one write. ``owned`` if an earlier fix copies the piece."""

    def __init__(self, module: Module, writes: Sequence[Write], *, owned: bool) -> None:
        self.module, self.writes, self.owned = module, writes, owned
        self.place = writes[0].node
        self.statement = self.module.statement(self.place)
        self.has_variable = all(write.variable for write in writes)
        self.reread = any(write.reread for write in writes)
        # The same argument may go to different callees, which leaves only a copy.
        chains = {tuple(step.node for step in write.steps) for write in writes}
        self.steps = writes[0].steps if len(chains) == 1 else []

    def edits(self) -> list[Edit] | None:
        """None if the code has no safe place for them; empty if the earlier fix is enough."""
        last = self.steps[-1].node if self.steps else None
        if isinstance(last, ast.AugAssign) and last.target is self.place:
            return self._operator(last, self.steps[-1]) if self.has_variable else None
        if isinstance(last, ast.AugAssign | ast.Subscript):
            return self._copy_before()
        calls = self._out_of_place()
        if isinstance(self.statement, ast.Expr) and self.statement.value is last:
            if not (calls and self.has_variable and self.steps[0].target is self.place):
                return self._copy_before()
            assignment = Code(f"{placement.literal(self.place)} = {{0}}", (self.statement.value,))
            return [*calls, Replace(self.statement, assignment)]
        if self.reread:
            return self._copy_before()
        if calls:
            return calls
        if self._saved_since("time"):
            return None
        return [] if self.owned else [Replace(self.place, Code("{0}.clone()", (self.place,)))]

    def _operator(self, node: ast.AugAssign, step: Step) -> list[Edit]:
        place, symbol = placement.literal(self.place), inplace.OPERATORS[type(node.op)][1]
        result = f"{place} {symbol} {{0}}"
        if self._needs_cast(step):
            result = f"({result}).to({place}.dtype)"
        return [Replace(node, Code(f"{place} = {result}", (node.value,)))]

    def _out_of_place(self) -> list[Edit]:
        """Edits that call each step's out-of-place form; empty unless all steps have one."""
        edits: list[Edit] = []
        for step in self.steps:
            call = step.node
            assert isinstance(call, ast.Call)
            edit = self._step(call, step)
            if edit is None or (edits and self._mentions_place(call)):
                return []
            edits.append(edit)
            if self._needs_cast(step):
                if not is_pure(self.place):
                    return []
                cast = f"{{0}}.to({placement.literal(self.place)}.dtype)"
                edits.append(Replace(call, Code(cast, (call,))))
        if edits and edits[-1].node is not self.steps[-1].node:
            last = self.steps[-1].node
            assert isinstance(last, ast.Call)
            edits.append(Replace(last, Code("{0}", (last,))))  # So that a preview shows the call.
        return edits

    def _step(self, call: ast.Call, step: Step) -> Replace | None:
        func, name = call.func, step.operation
        if last_name(call) == name and name in inplace.INPLACE_POSITION:
            return self._without_flag(call, name)
        if not isinstance(func, ast.Attribute) or func.attr != f"{name}_":
            return None
        is_function = step.target is not func.value
        if name in inplace.OUT_OF_PLACE or (is_function and name in saved.ACTIVATIONS):
            return Replace(func, Code(f"{{0}}.{name}", (func.value,)))
        return None

    def _without_flag(self, call: ast.Call, name: str) -> Replace | None:
        """``inplace=False`` for ``inplace=True``. A flag that varies keeps its place."""
        position = inplace.INPLACE_POSITION[name]
        flags = [*call.args[position:], *(k.value for k in call.keywords if k.arg == "inplace")]
        is_constant = len(flags) == 1 and isinstance(flags[0], ast.Constant)
        return Replace(flags[0], "False") if is_constant else None

    def _needs_cast(self, step: Step) -> bool:
        if step.operation in inplace.OWN_DTYPE:
            return True
        is_mixed = any(step.node in write.mixed for write in self.writes)
        return is_mixed and step.operation in inplace.PROMOTES_DTYPE

    def _mentions_place(self, call: ast.Call) -> bool:
        """Whether the arguments of a later step read the variable, as earlier steps left it."""
        names = {node.id for node in ast.walk(self.place) if isinstance(node, ast.Name)}
        nodes = (node for argument in (*call.args, *call.keywords) for node in ast.walk(argument))
        return any(isinstance(node, ast.Name) and node.id in names for node in nodes)

    def _copy_before(self) -> list[Edit] | None:
        if not self.has_variable or not placement.can_precede(self.module, self.place):
            return None
        if self.owned:
            return []
        if placement.is_conditional(self.module, self.place) and any(
            w.may_be_none for w in self.writes
        ):
            return None
        place = ast.unparse(self.place)
        copy = f"{place} = {place}.clone()"
        if self._saved_since("began"):
            return self._value_first(copy)
        return [Insert(self._outside_loops(), copy)]

    def _saved_since(self, moment: str) -> bool:
        """Whether ``backward`` would need the copy as it was before the write."""
        return any(time > getattr(w, moment) for w in self.writes for time in w.own_saves)

    def _value_first(self, copy: str) -> list[Edit] | None:
        """For ``a[i] = f(a)``: compute the value from the piece, and only then copy it."""
        statement, node = self.statement, self.steps[-1].node if self.steps else None
        if isinstance(statement, ast.Assign) and statement.targets == [node]:
            target, symbol = statement.targets[0], ""
        elif isinstance(statement, ast.AugAssign) and statement is node:
            target, symbol = statement.target, inplace.OPERATORS[type(statement.op)][1]
        else:
            return None
        name = placement.unused_name(self.module, statement, "update")
        template = f"{name} = {{0}}\n{copy}\n{{1}} {symbol}= {name}"
        return [Replace(statement, Code(template, (statement.value, target)))]

    def _outside_loops(self) -> ast.stmt:
        """The statement, or the loops around it where one copy does for all their turns."""
        statement = self.statement
        if not isinstance(self.place, ast.Name) or any(write.own_saves for write in self.writes):
            return statement
        bindings = self.module.bindings(self.place.id, self.place)
        while isinstance(loop := self.module.parent(statement), ast.For):
            if any(self.module.contains(loop, node) for node in bindings):
                break
            if any(write.may_be_none for write in self.writes):
                break
            statement = loop
        return statement
