"""Reads from a loss's graph its scale, and the dtype and line of the operations that lead to it."""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.fx.traceback
from torch import Tensor

from amp_shim._graph import graph_nodes
from amp_shim.recording.lines import innermost_line

_SCALE, _LOSS, _STACK = "amp_shim.scale", "amp_shim.loss", "traceback_"
# How many operations may lie between scaling a loss and its backward pass.
_SEARCH_DEPTH = 4
_MOST_OF_A_KIND = 200
_CAST = "ToCopyBackward0"
_PRODUCTS = re.compile(r"(Add)?(b?mm|mv)Back|Baddbmm|Conv|Rnn|Attention|Linear|Matmul", re.I)
_SUMS = re.compile(r"(Nansum|Sum|Cumsum|Prod|Cumprod|Norm|LinalgVectorNorm)Backward")


class Scale(NamedTuple):
    value: float
    is_dynamic: bool


def keep_lines() -> None:
    """Anomaly mode gives each node a stack. One line is enough, and much quicker."""
    torch.fx.traceback.format_stack = lambda: [innermost_line()]
    if not torch.is_anomaly_enabled():
        torch.autograd.set_detect_anomaly(True, check_nan=False)


def mark(loss: Tensor, scaled: Tensor, scale: Scale) -> None:
    """Note, in the graph, that a backward pass through ``scaled`` is one of ``loss``."""
    if loss.grad_fn is not None:
        node: Any = scaled.grad_fn
        node.metadata[_SCALE] = scale
        _before_casts(loss.grad_fn).metadata[_LOSS] = True


def scale_of(loss: Tensor) -> Scale | None:
    nodes: list[Any] = [loss.grad_fn]
    for _ in range(_SEARCH_DEPTH):
        present = [node for node in nodes if node is not None]
        for node in present:
            if _SCALE in node.metadata:
                return Scale(*node.metadata[_SCALE])
        nodes = [earlier for node in present for earlier, _ in node.next_functions]
    return None


@contextlib.contextmanager
def watching(losses: Sequence[Tensor]) -> Iterator[dict[str, list[tuple[str, str]]]]:
    """Collect, in a backward pass: the loss, each sum, and all from the last matrix product."""
    seen: dict[str, list[tuple[str, str]]] = defaultdict(list)

    def note(name: str, line: str, gradients: Sequence[Tensor | None]) -> None:
        if gradients and (first := gradients[0]) is not None:
            name = "whole_mean" if name == "mean" and first.numel() == 1 else name
            if len(seen[name]) < _MOST_OF_A_KIND:
                seen[name].append((str(first.dtype).removeprefix("torch."), line))

    roots = [loss.grad_fn for loss in losses if loss.grad_fn is not None]
    tail, products = _until_products(roots)
    sums = {node for node in graph_nodes(losses) if _SUMS.match(node.name())}
    named = [(_name(node), node) for node in tail | sums if node.name() != _CAST]
    named += [("product", node) for node in products]
    marked = [node for node in tail if _LOSS in node.metadata]
    named += [("loss", node) for node in marked or map(_before_casts, roots)]
    handles = [
        node.register_prehook(functools.partial(note, name, node.metadata.get(_STACK, [""])[-1]))
        for name, node in named
    ]
    try:
        yield seen
    finally:
        for handle in handles:
            handle.remove()


def _until_products(roots: list[Any]) -> tuple[set[Any], set[Any]]:
    """The nodes since the last matrix products, and those products."""
    found, products, pending = set(), set(), list(roots)
    while pending:
        node = pending.pop()
        if node is None or node in found or not node.next_functions:
            continue
        if _PRODUCTS.search(node.name()):
            products.add(node)
        else:
            found.add(node)
            pending.extend(earlier for earlier, _ in node.next_functions)
    return found, products


def _before_casts(node: Any) -> Any:
    while node.name() == _CAST:
        node = node.next_functions[0][0]
    return node


def _name(node: Any) -> str:
    """``NllLossBackward0`` is ``nll_loss``."""
    words = re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", words).lower()
