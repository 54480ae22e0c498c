"""Sorts the memory in use into weights, master weights, gradients, optimizer state and the rest."""

import gc
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import checkpoint

from amp_shim import memory
from amp_shim._graph import graph_nodes
from amp_shim._scaling import pairs
from amp_shim.oom._tensors import saved_for_backward, storages, tensors_in

T = TypeVar("T")

HALF = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Program:
    """The models and optimizers that are alive."""

    optimizers: list[Optimizer]
    weights: list[Tensor]
    masters: list[Tensor]
    # The weights that the optimizers train, directly or through a master.
    trained: list[Tensor]
    sparse: set[Tensor]


@dataclass(frozen=True)
class Usage:
    """Bytes on one device."""

    weights: int
    masters: int
    gradients: int
    gradients_to_come: int
    state: int
    # The rest, split into what grows with the batch and what does not seem to.
    activations: int
    other: int

    @property
    def rest(self) -> int:
        return self.activations + self.other

    @property
    def total(self) -> int:
        return self.weights + self.masters + self.gradients + self.state + self.rest


@dataclass(frozen=True)
class Snapshot:
    """``Usage``, with what the live tensors tell of the pass that made them."""

    usage: Usage
    in_graphs: int
    saved_dtypes: set[torch.dtype]
    tensors_by_dtype: Counter[torch.dtype]
    checkpointing: bool


def alive(kind: type[T]) -> list[T]:
    # isinstance would ask lazy proxies for their __class__, and so run their code.
    objects = gc.get_objects()
    return list(compress(objects, map(partial(type.__subclasscheck__, kind), map(type, objects))))


def find_program(watched: list[object]) -> Program:
    models = [each for each in watched if isinstance(each, nn.Module)]
    modules = {*alive(nn.Module), *(module for model in models for module in model.modules())}
    # A module that failed in its __init__ may have no registries yet.
    weights = {
        tensor
        for module in modules
        if "_buffers" in vars(module)
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))
    }
    optimizers = [
        each
        for each in {*alive(Optimizer), *watched}
        if isinstance(each, Optimizer) and hasattr(each, "param_groups")
    ]
    groups = [group for each in optimizers for group in each.param_groups]
    updated = {param for group in groups for param in pairs.updated(group["params"])}
    masters, mastered = _pair_masters(updated - weights, weights - updated)
    return Program(
        optimizers=optimizers,
        weights=list((weights | updated) - set(masters)),
        masters=masters,
        trained=[p for p in (updated - set(masters)) | set(mastered) if p.requires_grad],
        sparse={
            module.weight
            for module in modules
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
            if hasattr(module, "weight")
        },
    )


def _pair_masters(loose: set[Tensor], idle: set[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """A master is in an optimizer but in no model, and its half weight the other way round."""
    halves = [weight for weight in idle if weight.dtype in HALF and weight.requires_grad]
    # An averaged copy of the model has such weights too, but they never get gradients.
    halves.sort(key=lambda weight: weight.grad is None)
    return _matching_shapes(loose, halves), _matching_shapes(halves, loose)


def _matching_shapes(tensors: Iterable[Tensor], partners: Iterable[Tensor]) -> list[Tensor]:
    unmatched, matches = Counter(partner.shape for partner in partners), []
    for tensor in tensors:
        if unmatched[tensor.shape]:
            unmatched[tensor.shape] -= 1
            matches.append(tensor)
    return matches


def measure(program: Program, device: torch.device, rows: int | None = None) -> Snapshot:
    """Count every storage once. Tensors with ``rows`` rows are taken to belong to the batch."""
    counted: set[int] = set()

    def claim(tensors: Iterable[Tensor]) -> int:
        new = {at: size for at, size in storages(tensors, device).items() if at not in counted}
        counted.update(new)
        return sum(new.values())

    params = [param for param in program.weights + program.masters if param.is_leaf]
    weights, masters = claim(program.weights), claim(program.masters)
    gradients = claim(param.grad for param in params if param.grad is not None)
    state = claim(tensors_in([list(each.state.values()) for each in program.optimizers]))

    tensors = [t for t in alive(Tensor) if t.device == device and t.layout == torch.strided]
    nodes = graph_nodes(tensors)
    # The only trace that a non-reentrant checkpoint leaves, as it adds no node to the graph.
    recomputes = bool(alive(checkpoint._CheckpointFrame))
    saved = list(saved_for_backward(nodes, may_unpack=not (recomputes or memory.is_installed())))
    in_graphs = claim(filter(_fills_its_storage, saved))
    in_graphs += claim(tensor for tensor in tensors if tensor.grad_fn is not None)
    batch = claim(t for t in tensors if t.shape[:1] == (rows,) and _fills_its_storage(t))
    other = claim(tensors + saved)
    if device.type == "cuda" and torch.cuda.is_initialized():
        # Workspaces and DDP's buckets have no Python object, but the allocator knows of them.
        known = weights + masters + gradients + state + in_graphs + batch
        other = max(other, torch.cuda.memory_allocated(device) - known)

    to_come = sum(
        param.nbytes
        for param in program.trained + program.masters
        if param.grad is None and param.device == device and param not in program.sparse
    )
    return Snapshot(
        Usage(weights, masters, gradients, to_come, state, in_graphs + batch, other),
        in_graphs=in_graphs,
        saved_dtypes={tensor.dtype for tensor in saved},
        tensors_by_dtype=Counter(tensor.dtype for tensor in tensors),
        checkpointing=recomputes or any("Checkpoint" in node.name() for node in nodes),
    )


def _fills_its_storage(tensor: Tensor) -> bool:
    """False for a batch that is a view into the data set, which no smaller batch would shrink."""
    if tensor.layout != torch.strided or tensor.requires_grad:
        return True
    return 2 * tensor.nbytes > sum(storages([tensor], tensor.device).values())
