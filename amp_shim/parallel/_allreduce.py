"""apex's gradient all-reduce, run when a backward pass ends."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from amp_shim import _torch
from amp_shim._containers import map_items
from amp_shim.optimizers._batch import chunks

_SPARSE, _DENSE = 1, 2


@dataclass
class AllReduce:
    """How gradients are combined across ranks, and whether they are at the moment.

    A pickled wrapper refers to this class and its fields by name.
    """

    always_fp32: bool
    average: bool
    predivide_factor: float
    enabled: bool = True

    def __call__(self, flat: Tensor) -> Tensor:
        if self.always_fp32:
            flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
        if self.predivide_factor != 1:
            flat.mul_(1 / self.predivide_factor)
        dist.all_reduce(flat)
        return flat.mul_(self.predivide_factor / dist.get_world_size()) if self.average else flat

    def gain(self) -> float:
        """Without averaging, by how much a value that every rank has is multiplied."""
        return dist.get_world_size() / self.predivide_factor


# A wrapper pickled by release 0.1 names a hook of this name, which nothing calls after loading.
reduce_bucket = None


class Reducer:
    """Reduces whatever gradients there are when a backward pass ends.

    It assumes nothing about the graph. torch's reducer, which overlaps communication with the
    pass, needs exactly one backward pass for each forward pass, and each parameter once in it.
    """

    def __init__(self, module: nn.Module, allreduce: AllReduce, message_size: int) -> None:
        self._module = module
        self._allreduce = allreduce
        self._message_size = message_size
        self._queued = self._has_news = False
        self._params: dict[int, Tensor] = {}  # Those that have been hooked, by id.
        # The autograd node that accumulates each one's gradient. It lasts only while it is held.
        self._accumulators: dict[int, object] = {}
        # The parameters whose gradient is a sum over the ranks already.
        self._summed: set[int] = set()
        self.before_forward()

    @_torch.never_compiled
    def before_forward(self) -> None:
        """Hook the parameters, those included that have been unfrozen or added since."""
        self._queued = False
        for param in self._module.parameters():
            if not param.requires_grad:
                continue
            if (key := id(param)) not in self._params:
                self._params[key] = param
                self._hook(param.register_post_accumulate_grad_hook, self._on_gradient)
            if not self._allreduce.average and torch.is_grad_enabled():
                node = torch.autograd.graph.get_gradient_edge(param).node
                if self._accumulators.get(key) is not node:
                    self._accumulators[key] = node
                    self._hook(node.register_prehook, self._take_share, key)

    @_torch.never_compiled
    def after_forward(self, output: Any) -> Any:
        """Have the outermost backward pass reduce, not each one that checkpointing nests in it."""
        if not isinstance(output, Tensor):
            return map_items(self.after_forward, output)
        if output.grad_fn is not None:
            output.register_hook(_weakly(self._queue))
        return output

    def _hook(self, register: Callable[..., Any], method: Callable[..., None], *args: Any) -> None:
        weakref.finalize(self, register(_weakly(method, *args)).remove)

    def _on_gradient(self) -> None:
        self._has_news = True
        if not self._queued:
            self._queue()

    def _queue(self) -> None:
        if self._allreduce.enabled:
            self._queued = True
            _torch.after_backward(self._reduce)

    def _take_share(self, key: int) -> None:
        """Keep only this rank's share of a sum, which the next reduction then counts once."""
        if key in self._summed:
            self._summed.remove(key)
            if (grad := self._params[key].grad) is not None:
                grad.detach().div_(self._allreduce.gain())

    @torch.no_grad()
    def _reduce(self) -> None:
        self._queued = False
        if not self._has_news:  # As after torch.autograd.grad, which accumulates nothing.
            return
        self._has_news = False
        for key in list(self._summed):
            self._take_share(key)
        dense, sparse = self._with_gradients_on_any_rank()
        for grads in chunks(map(_dense_gradient, dense), self._message_size):
            flat = self._allreduce(torch.cat([grad.reshape(-1) for grad in grads]))
            for grad, piece in zip(grads, flat.split([g.numel() for g in grads]), strict=True):
                grad.copy_(piece.view_as(grad))
        for param in sparse:  # Sent dense, because NCCL takes nothing else.
            param.grad = self._allreduce(_dense_gradient(param)).to(param.dtype).to_sparse(1)
        if not self._allreduce.average:
            self._summed = self._params.keys() & map(id, dense + sparse)

    def _with_gradients_on_any_rank(self) -> tuple[list[Tensor], list[Tensor]]:
        """Ranks may have used different parameters, yet must send the same messages."""
        params: list[Tensor] = list(self._module.parameters())
        here = [0 if p.grad is None else _SPARSE if p.grad.is_sparse else _DENSE for p in params]
        anywhere = torch.tensor(here, dtype=torch.int32, device=params[0].device)
        dist.all_reduce(anywhere, dist.ReduceOp.MAX)
        kinds = list(zip(params, anywhere.tolist(), strict=True))
        return [p for p, k in kinds if k == _DENSE], [p for p, k in kinds if k == _SPARSE]


def _weakly(method: Callable[..., None], *args: Any) -> Callable[..., None]:
    """A hook that calls ``method(*args)``. A wrapper that has been dropped stops reducing."""
    reference = weakref.WeakMethod(method)

    def hook(*_: object) -> None:
        if (alive := reference()) is not None:
            alive(*args)

    return torch.utils.hooks.unserializable_hook(hook)  # type: ignore[no-any-return]


def _dense_gradient(param: Tensor) -> Tensor:
    param.grad = torch.zeros_like(param) if param.grad is None else param.grad.to_dense()
    return param.grad
