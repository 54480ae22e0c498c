"""Make the same views the ordinary way, so that a write may show through to the base."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Sequence

from codemods.edits import Code, Edit, Insert, Replace
from codemods.program.names import within
from codemods.program.program import Program
from codemods.program.syntax import is_pure, last_name
from codemods.views.data import Cut, Origin
from codemods.views.fixes import placement

#: Callees to which a list is as good as a tuple.
_TAKE_ANY_SEQUENCE = ("zip", "enumerate", "list", "tuple", "map", "len", "reversed", "cat", "stack")
#: Under these, torch's own `split` and `unbind` give lists.
_SCRIPT = ("torch.jit.script", "torch.jit.script_method")


class Reslice:
    """The fix for all executions of one cut.

    ``taken`` collects the names that fixes bring in. With ``lazy``, each view must be made only
    after the one before it has been written.
    """

    def __init__(
        self, program: Program, cuts: Sequence[Cut], taken: list[str], *, lazy: bool
    ) -> None:
        self.cut, self.taken, self.lazy = cuts[0], taken, lazy
        self.program, self.node = program, self.cut.node
        self.module = program.module(self.node)
        self.even = all(cut.even for cut in cuts)
        self.before: list[Edit] = []

    def edits(self) -> list[Edit] | None:
        """None if the code has no safe place for them."""
        base = self.cut.base
        if base is None or (self.lazy and not self._can_be_lazy(base)):
            return None
        code = self._rows(base) if self.cut.origin is Origin.ITERATION else self._call(base)
        return None if code is None else [*self.before, Replace(self.node, code)]

    def _rows(self, base: ast.expr) -> Code | None:
        # Indexing and `len` also suit a list or an array, should another caller pass one.
        name, i = self._repeatable(base), self._name("i", "j", "k", "index", local=True)
        each = f"{name}[{i}] for {i} in range(len({name}))"
        return Code(f"({each})" if self.lazy else f"[{each}]", ()) if name else None

    def _call(self, base: ast.expr) -> Code | None:
        call = self.node
        assert isinstance(call, ast.Call)
        arguments = [a for a in (*call.args, *(k.value for k in call.keywords)) if a is not base]
        if any(isinstance(a, ast.Starred) for a in arguments) or not all(
            k.arg for k in call.keywords
        ):
            return None
        dims = [k.value for k in call.keywords if k.arg in ("dim", "axis")]
        others = [argument for argument in arguments if argument not in dims]
        size = None if self.cut.operation == "unbind" else others.pop(0) if others else base
        dim = next(iter([*dims, *others]), None)
        if size is base or (dim and not is_pure(dim)):
            return None
        if size is None:
            return self._unbind(base, placement.literal(dim) if dim else "0")
        suffix = f", dim={placement.literal(dim)})" if dim else ")"
        if (cuts := self._spelled_out(size)) is not None:
            return Code(f"{{0}}.tensor_split({cuts}{suffix}", (base,))
        name, axis = self._repeatable(base), placement.literal(dim) if dim else "0"
        if name is None:
            return None
        if self.cut.operation == "split" and self.even and is_pure(size):
            step = placement.literal(size)
            cuts = f"list(range({step}, {name}.size({axis}), {step}))"
        else:
            cuts = self._measured(name, size, axis, suffix)
        return None if cuts is None else Code(f"{name}.tensor_split({cuts}{suffix}", ())

    def _spelled_out(self, size: ast.expr) -> str | None:
        """The first argument of ``tensor_split``, where it does not depend on the tensor."""
        if isinstance(size, ast.List | ast.Tuple):
            sizes = size.elts
        elif (count := self._unpacked()) is None:
            return None
        elif self.cut.operation == "chunk":
            # Only for two do the functions agree: 7 in 3 is 3, 3, 1 against 3, 2, 2.
            return "2" if count == 2 and getattr(size, "value", None) == 2 else None
        elif self.even:
            sizes = [size] * count
        else:
            return None
        if not all(map(is_pure, sizes)):
            return None
        return f"[{', '.join(_total(sizes[:end]) for end in range(1, len(sizes)))}]"

    def _measured(self, name: str, size: ast.expr, axis: str, suffix: str) -> str | None:
        """Let the old call work out the sizes, whether it was given a number or a list."""
        if not placement.can_hoist(self.module, self.node):
            return None
        sizes, piece = self._name("sizes", "piece_sizes"), self._name("piece", "part", local=True)
        i = self._name("i", "j", "k", "index", local=True)
        pieces = f"{name}.{self.cut.operation}({{0}}{suffix}"
        code = Code(f"{sizes} = [{piece}.size({axis}) for {piece} in {pieces}]", (size,))
        self.before.append(Insert(self.module.statement(self.node), code))
        return f"[sum({sizes}[:{i}]) for {i} in range(1, len({sizes}))]"

    def _unbind(self, base: ast.expr, axis: str) -> Code | None:
        name, i = self._repeatable(base), self._name("i", "j", "k", "index", local=True)
        if name is None:
            return None
        each = f"{name}.select({axis}, {i}) for {i} in range({name}.size({axis}))"
        if self.lazy:
            return Code(f"({each})", ())
        if self._list_will_do():
            return Code(f"[{each}]", ())
        # TorchScript has no tuple of unknown length.
        imported = map(self.program.qualified, self.module.nodes(ast.alias))
        uses_jit = self.module.named("jit") or any(within(name, "torch.jit") for name in imported)
        return None if uses_jit else Code(f"tuple({each})", ())

    def _repeatable(self, base: ast.expr) -> str | None:
        """Code for the base that can be repeated: its own, or a new variable's."""
        if placement.is_inert(base):
            return placement.literal(base)
        if not placement.can_hoist(self.module, self.node):
            return None
        name = self._name("whole", "base")
        # For an iteration, `base` is the very node that is replaced, and so cannot be a part.
        code = (
            f"{name} = {ast.unparse(base)}"
            if base is self.node
            else Code(f"{name} = {{0}}", (base,))
        )
        self.before.append(Insert(self.module.statement(self.node), code))
        return name

    def _name(self, *choices: str, local: bool = False) -> str:
        name = placement.unused_name(self.module, self.node, *choices, taken=self.taken)
        if not local:
            self.taken.append(name)
        return name

    def _unpacked(self) -> int | None:
        """How many pieces there must be for the statement to work."""
        match self.module.parent(self.node):
            case ast.Assign([ast.Tuple(targets) | ast.List(targets)]):
                return None if any(isinstance(t, ast.Starred) for t in targets) else len(targets)
        return None

    def _can_be_lazy(self, base: ast.expr) -> bool:
        """Whether a loop takes the rows one by one, and leaves the base's variables alone."""
        loop = self.module.statement(self.node)
        if self.cut.operation not in ("iteration", "unbind") or not isinstance(loop, ast.For):
            return False
        for outer in itertools.takewhile(lambda n: n is not loop, self.module.ancestors(self.node)):
            if not isinstance(outer, ast.Call) or last_name(outer.func) not in ("zip", "enumerate"):
                return False
        read = {ast.unparse(node) for node in ast.walk(base) if isinstance(node, ast.expr)}
        stored = (n for n in ast.walk(loop) if isinstance(getattr(n, "ctx", None), ast.Store))
        return read.isdisjoint(map(ast.unparse, stored))

    def _list_will_do(self) -> bool:
        """Whether nothing could tell a list of the pieces from a tuple."""
        function = self.module.function(self.node)
        if function and any(self.program.qualified(d) in _SCRIPT for d in function.decorator_list):
            return True
        match self.module.parent(self.node):
            case ast.Assign([ast.Name(name)]) if function:
                reads = (n for n in ast.walk(function) if isinstance(n, ast.Name) and n.id == name)
                return all(self._only_reads(n) for n in reads if isinstance(n.ctx, ast.Load))
        return self._only_reads(self.node)

    def _only_reads(self, node: ast.expr) -> bool:
        match parent := self.module.parent(node):
            case ast.Assign([ast.Tuple() | ast.List()]) | ast.For() | ast.comprehension():
                return True
            case ast.Subscript(_, ast.Slice()):
                return self._only_reads(parent)
            case ast.Subscript() | ast.Starred():
                return True
        return isinstance(parent, ast.Call) and last_name(parent.func) in _TAKE_ANY_SEQUENCE


def _total(terms: Sequence[ast.expr]) -> str:
    numbers = [term.value for term in terms if isinstance(term, ast.Constant)]
    if len(numbers) == len(terms) and all(isinstance(number, int) for number in numbers):
        return str(sum(number for number in numbers if isinstance(number, int)))
    total = terms[0]
    if len(terms) > 1 and len({ast.dump(term) for term in terms}) == 1:
        return placement.literal(ast.BinOp(ast.Constant(len(terms)), ast.Mult(), total))
    for term in terms[1:]:
        total = ast.BinOp(total, ast.Add(), term)
    return placement.literal(total)
