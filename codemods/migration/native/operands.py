"""Edit single operations, so that each keeps the precision that it had."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Sequence

from codemods.edits import Code, Insert, Replace, Wrap
from codemods.migration.native.enabled import unparse
from codemods.migration.native.spelling import Spelling
from codemods.migration.obstacle import Obstacle
from codemods.program.binding import has_splat
from codemods.program.syntax import (
    argument,
    blocks,
    expressions,
    is_literal,
    is_pure,
    is_store,
    items,
    last_name,
    parts,
    same,
)
from codemods.torch_api import precision
from codemods.training.precision import special_operations as special
from codemods.training.precision.casts import Casts
from codemods.training.precision.dtypes import Dtypes, Kind

_FLOATS = (Kind.FLOAT, Kind.HALF, Kind.LOWERED)


class Operands:
    def __init__(self, casts: Casts, spelling: Spelling) -> None:
        self.casts, self.ops = casts, casts.ops
        self.spelling, self.patch, self.program = spelling, spelling.patch, casts.program
        self._widened: set[ast.expr] = set()

    def exempt(self, refused: Iterable[ast.Call], lowered: Iterable[ast.Call] = ()) -> None:
        """Take calls out of autocast: those that it refuses, and those that it alone lowers."""
        for call in refused:
            self._exempt(call, call.args[:2], "autocast refuses binary cross entropy")
        for call in lowered:
            operands = [n for value in call.args for n in items(value) if not is_literal(n)]
            purpose = f"apex did not lower `{last_name(call)}` to float16, and autocast would"
            is_simple = last_name(call) == "einsum" and not self.program.attributes("half")
            self._exempt(call, operands if is_simple else [], purpose)

    def _exempt(self, call: ast.Call, operands: Sequence[ast.expr], purpose: str) -> None:
        """With a block if nothing else in its statement needs autocast, or else with a helper."""
        patch, statement = self.patch, self.program.statement(call)
        patch.explain(call, purpose)
        outer = set(self.program.ancestors(call))
        others = (node for node in expressions(statement) if node is not call)
        is_alone = not blocks(statement) and not any(
            self.ops.may_lower(node)
            if node in outer
            else self.casts.calls.find(node, self.ops.is_cast)
            for node in others
        )
        is_deferred = any(isinstance(node, ast.Lambda | ast.GeneratorExp) for node in outer)
        if is_alone and operands and not (has_splat(call) or is_deferred):
            patch.add(Wrap(statement, statement, self.spelling.autocast_off(call)))
            tensors = [node for node in operands if not isinstance(node, ast.JoinedStr)]
            is_einsum = last_name(call) == "einsum"
            if not is_einsum or any(node in self.casts.half for node in tensors):
                self.widen(tensors[is_einsum and call.args[0] in tensors :], are_floats=True)
        else:
            helper = self.spelling.helper("without_autocast", call)
            patch.add(Replace(call.func, Code(f"{helper}({{0}})", (call.func,))))

    def widen_for_consumers(self) -> None:
        self._match_writes()
        self._widen_totals()
        nodes = special.widened_operands(self.casts)
        arms: dict[tuple[ast.If, str], dict[bool, ast.expr]] = defaultdict(dict)
        for node in nodes:
            statement, name = self.program.statement(node), self._base(node)
            if isinstance(branch := self.program.parent(statement), ast.If) and isinstance(
                name, ast.Name
            ):
                arms[branch, name.id][statement in branch.body] = node
        for (branch, variable), uses in arms.items():
            is_set = any(is_store(n) and last_name(n) == variable for n in parts(branch))
            is_elif = self.program.module(branch).text(branch).startswith("elif")
            is_tested = variable in map(last_name, parts(branch.test))
            if len(uses) == 2 and not (is_set or is_elif or is_tested):  # Once serves both arms.
                widened = self._widening(uses[True]).format(variable)
                self.patch.add(Insert(branch, f"{variable} = {widened}"))
                self._widened.update(uses.values())
        self.widen(nodes)

    def _widen_totals(self) -> None:
        program = self.program
        totals = dict(special.narrow_totals(self.casts))
        for statement, total in totals.items():
            block = program.block(statement)
            before = block[: block.index(statement)][-1:]
            if any(same(totals[other], total) for other in before if other in totals):
                continue
            values = filter(None, map(program.assigned, program.definitions(total)))
            template = self._widening(total) if any(map(is_literal, values)) else "{0}.float()"
            self.patch.add(Insert(statement, f"{total.id} = {template.format(total.id)}"))

    def _match_writes(self) -> None:
        """Autocast leaves a write in place alone, and torch refuses its operands in two dtypes."""
        program, casts = self.program, self.casts
        for name, count in precision.WRITES.items():
            for call in filter(None, map(program.call_of, program.attributes(name))):
                sources = [node for node in call.args[-count:] if not is_literal(node)]
                is_product = name in precision.PRODUCTS_IN_PLACE
                is_half = casts.is_alive(call) and any(node in casts.half for node in sources)
                if not (is_half or (is_product and casts.may_be_cast(call))):
                    continue
                if not (dtype := self._dtype(self.ops.operands(call)[0])):
                    if is_product:
                        reason = "this product in place may mix float16 and float32"
                        raise Obstacle(call, reason, "put its target in a variable")
                    continue
                self.patch.explain(call, f"`{name}` takes only one dtype")
                self.patch.add(*(Replace(n, Code(f"{{0}}.to({dtype})", (n,))) for n in sources))

    def _dtype(self, tensor: ast.expr) -> str | None:
        """Code for the dtype of a tensor that does not compute it again, as part of a template."""
        while not is_pure(tensor) and (inner := self._viewed(tensor)):
            tensor = inner
        if not is_pure(tensor):
            return None
        text = unparse(tensor, self.spelling.quote(tensor)).replace("{", "{{").replace("}", "}}")
        return f"({text}).dtype" if isinstance(tensor, ast.BinOp) else f"{text}.dtype"

    def widen(self, nodes: Iterable[ast.expr], are_floats: bool = False) -> None:
        for node in nodes:
            if node in self._widened or self.ops.name(node) == "float":
                continue
            self._widened.add(node)
            template = "{0}.float()" if are_floats else self._widening(node)
            self.patch.add(Replace(node, Code(template, (node,))))

    def _widening(self, node: ast.expr) -> str:
        """The template for a value in float32. Integers must stay as they are."""
        self.patch.explain(node, "widens a float16 result where it leaves autocast")
        if self._is_float(node):
            return "{0}.float()"
        is_used_as_one = self.ops.name(self._use(node)) in ("cpu", "numpy", "std", "var")
        is_tensor = is_used_as_one or self.ops.name(node) in precision.GIVE_ONE_TENSOR
        return self.spelling.helper("upcast" if is_tensor else "to_float32", node) + "({0})"

    def _base(self, node: ast.expr) -> ast.expr:
        """``x`` for ``x.detach().view(-1)``."""
        while self.ops.name(node) in precision.RESHAPES - {"to"}:
            node = self.ops.operands(node)[0]
        return node

    def _use(self, node: ast.expr) -> ast.Call | None:
        return self.program.call_around(node) or self.program.call_of(
            self.program.parent(node) or node
        )

    def _is_float(self, node: ast.expr) -> bool:
        """Whether it is surely a floating-point tensor. numpy has a ``var`` and a ``std`` too."""
        if any(self._is_first_of(n, precision.NEED_FLOATS) for n in self._same_value(node)):
            return True
        use, base = self._use(node), self._base(node)
        if use and self._is_first_of(node, precision.FLOAT_UNDER_APEX):
            is_cast = self.program.statement(use) in self.casts.span
            is_torch = self.program.qualified(use.func) or any(
                k.arg in ("dim", "keepdim") for k in use.keywords
            )
            return bool(
                is_torch or (is_cast and isinstance(base, ast.Name) and self._is_local(base))
            )
        is_wide = self.ops.name(base) in precision.NEED_FLOATS
        return is_wide or self.program.cached(Dtypes).kind(base) in _FLOATS

    def _is_local(self, name: ast.Name) -> bool:
        """Whether the span itself computes it, with no way through numpy."""
        made = [self.program.statement(store) for store in self.program.definitions(name)]
        names = (last_name(node) for statement in made for node in expressions(statement))
        return all(statement in self.casts.span for statement in made) and "numpy" not in names

    def _is_first_of(self, node: ast.expr, names: frozenset[str]) -> bool:
        use = self._use(node)
        return use is not None and self.ops.name(use) in names and self.ops.operands(use)[0] is node

    def _same_value(self, node: ast.expr) -> list[ast.expr]:
        """It, and the other uses of its variable, if that is assigned once."""
        inner = self._base(node)
        stores = self.program.definitions(inner) if isinstance(inner, ast.Name) else []
        return [node, *(self.program.references(stores[0]) if len(stores) == 1 else ())]

    def limit_fills(self) -> None:
        """A mask value that float16 cannot hold becomes the nearest that the tensor can."""
        for tensor, value, size in (
            fill for fill in self.casts.fills if fill[0] in self.casts.half
        ):
            self.patch.explain(value, "float16 cannot hold a mask value")
            if dtype := self._dtype(tensor):
                function, end = ("max", "min") if size < 0 else ("min", "max")
                limit = f"{self._torch(value)}.finfo({dtype}).{end}"
                self.patch.add(Replace(value, Code(f"{function}({{0}}, {limit})", (value,))))
            else:
                self.widen([tensor])

    def _viewed(self, tensor: ast.expr) -> ast.expr | None:
        """A tensor of the same dtype that this one is taken from."""
        if isinstance(tensor, ast.Subscript):
            return tensor.value
        name = self.ops.name(tensor)
        is_like = name.endswith("_like") or name.startswith("new_")
        is_cast = isinstance(tensor, ast.Call) and argument(tensor, "dtype")
        is_same = name in precision.RESHAPES - {"to"} or (is_like and not is_cast)
        return self.ops.operands(tensor)[0] if is_same else None

    def _torch(self, at: ast.AST) -> str:
        return self.patch.library("torch", at)
