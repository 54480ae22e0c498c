"""Edit single operations, so that each keeps the precision that it had."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence

from codemods.edits import Code, Replace
from codemods.migration.native.enabled import unparse
from codemods.migration.native.spelling import Spelling
from codemods.program.syntax import is_pure, last_name, receiver
from codemods.torch_api import precision
from codemods.training import special_operations as special
from codemods.training.casts import Casts
from codemods.training.obstacle import Obstacle


class Operands:
    """``nodes`` are all the expressions that will run under autocast."""

    def __init__(self, casts: Casts, nodes: Sequence[ast.expr], spelling: Spelling) -> None:
        self.casts, self.ops, self.nodes = casts, casts.ops, nodes
        self.spelling, self.patch, self.program = spelling, spelling.patch, casts.program
        self._widened: set[ast.expr] = set()

    def exempt_refused(self) -> None:
        found = list(special.refused_calls(self.nodes, self.ops))
        for made in special.unfound_losses(found, self.casts):
            raise Obstacle(
                made,
                "CUDA autocast refuses this loss, and the place that calls it cannot be found",
                "use BCEWithLogitsLoss",
            )
        self._decorate(found, "in_float32")

    def exempt_unlisted(self, registered: frozenset[str]) -> None:
        found = special.lowered_by_autocast(self.nodes, self.ops, registered)
        self._decorate(found, "without_autocast")

    def exempt_widened(self, nodes: Sequence[ast.expr]) -> None:
        for node in special.products_of_widened(nodes, self.ops):
            if isinstance(node, ast.BinOp):
                helper, torch = self.spelling.helper("in_float32", node), self._torch(node)
                code = Code(f"{helper}({torch}.matmul)({{0}}, {{1}})", (node.left, node.right))
                self.patch.add(Replace(node, code))
            elif isinstance(node, ast.Call):
                self._decorate([node], "in_float32")
                if not self.casts.calls.library(node):
                    self.widen(filter(None, [receiver(node)]))

    def _decorate(self, found: Iterable[ast.Call], wish: str) -> None:
        for call in found:
            helper = self.spelling.helper(wish, call)
            self.patch.add(Replace(call.func, Code(f"{helper}({{0}})", (call.func,))))

    def widen_for_consumers(self) -> None:
        self._match_in_place_products()
        self.widen(special.widened_operands(self.casts, self.nodes, self.spelling.device))

    def _match_in_place_products(self) -> None:
        uses = (use for _, use in self.casts.half.uses() if self.casts.is_alive(use))
        for call in dict.fromkeys(use for use in uses if isinstance(use, ast.Call)):
            if self.ops.name(call) not in precision.PRODUCTS_IN_PLACE:
                continue
            target = self.ops.operands(call)[0]
            if not isinstance(target, ast.Name):
                raise Obstacle(call, "this product in place may mix float16 and float32")
            for node in call.args[-2:]:
                self.patch.add(Replace(node, Code(f"{{0}}.to({target.id}.dtype)", (node,))))

    def widen(self, nodes: Iterable[ast.expr]) -> None:
        for node in nodes:
            if node in self._widened or self.ops.name(node) == "float":
                continue
            self._widened.add(node)
            if self._is_float(node):
                self.patch.add(Replace(node, Code("{0}.float()", (node,))))
            else:
                is_used_as_one = self.ops.name(self._use(node)) in ("cpu", "numpy")
                is_tensor = is_used_as_one or self.ops.name(node) in precision.GIVE_ONE_TENSOR
                helper = self.spelling.helper("upcast" if is_tensor else "to_float32", node)
                self.patch.add(Replace(node, Code(f"{helper}({{0}})", (node,))))

    def _use(self, node: ast.expr) -> ast.Call | None:
        return self.program.call_around(node) or self.program.call_of(
            self.program.parent(node) or node
        )

    def _is_float(self, node: ast.expr) -> bool:
        use = self._use(node)
        floats = precision.NEED_FLOATS | precision.FLOAT_UNDER_APEX
        if (
            isinstance(use, ast.Call)
            and self.ops.name(use) in floats
            and self.ops.operands(use)[0] is node
        ):
            return True
        while self.ops.name(node) in precision.RESHAPES - {"to"}:
            node = self.ops.operands(node)[0]
        return self.ops.name(node) in floats or special.is_surely_half(node, self.ops)

    def limit_fills(self) -> None:
        """A mask value that float16 cannot hold becomes the nearest that the tensor can."""
        done: set[ast.expr] = set()
        for tensor, value, size in special.oversized_fills(self.casts.half):
            if not self.casts.is_alive(value) or value in done:
                continue
            done.add(value)
            while not is_pure(tensor) and (inner := self._viewed(tensor)):
                tensor = inner
            if is_pure(tensor):
                function, end = ("max", "min") if size < 0 else ("min", "max")
                name = (
                    unparse(tensor, self.spelling.quote(value))
                    .replace("{", "{{")
                    .replace("}", "}}")
                )
                dtype = f"({name}).dtype" if isinstance(tensor, ast.BinOp) else f"{name}.dtype"
                limit = f"{self._torch(value)}.finfo({dtype}).{end}"
                self.patch.add(Replace(value, Code(f"{function}({{0}}, {limit})", (value,))))
            else:
                self.widen([tensor])

    def _viewed(self, tensor: ast.expr) -> ast.expr | None:
        """A tensor of the same dtype that this one is taken from."""
        if isinstance(tensor, ast.Subscript):
            return tensor.value
        is_reshape = self.ops.name(tensor) and last_name(tensor) in precision.RESHAPES - {"to"}
        return self.ops.operands(tensor)[0] if is_reshape else None

    def _torch(self, at: ast.AST) -> str:
        return self.patch.library("torch", at)
