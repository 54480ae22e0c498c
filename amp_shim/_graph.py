"""Walks over autograd graphs."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor


def graph_nodes(roots: Iterable[Tensor]) -> set[Any]:
    """Every node that these tensors depend on."""
    nodes: set[Any] = set()
    pending = [tensor.grad_fn for tensor in roots]
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
    return nodes


def leaves(nodes: Iterable[Any]) -> list[Tensor]:
    """The parameters that a graph has used."""
    return [node.variable for node in nodes if node.name() == "torch::autograd::AccumulateGrad"]
