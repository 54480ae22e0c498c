"""apex's gradient all-reduce: its arithmetic, and its two choices of when to run."""

import weakref
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from amp_shim.optimizers._batch import chunks


@dataclass
class AllReduce:
    """How gradients are combined across ranks, and whether they are at the moment."""

    always_fp32: bool
    average: bool
    predivide_factor: float
    enabled: bool = True

    def start(self, flat: Tensor) -> torch.futures.Future[Tensor]:
        """Reduce ``flat`` in place, in the background."""
        sent = flat
        if self.always_fp32:
            sent = flat.to(torch.promote_types(flat.dtype, torch.float32))
        if self.predivide_factor != 1:
            sent.mul_(1 / self.predivide_factor)
        multiplier = self.predivide_factor / dist.get_world_size() if self.average else 1

        def finish(summed: torch.futures.Future[list[Tensor]]) -> Tensor:
            return flat.copy_(summed.value()[0].mul_(multiplier))

        work = dist.all_reduce(sent, async_op=True)
        assert work is not None
        future: torch.futures.Future[Tensor] = work.get_future().then(finish)
        return future


def reduce_bucket(
    allreduce: AllReduce,
    bucket: dist.GradBucket,  # type: ignore[name-defined]
) -> torch.futures.Future[Tensor]:
    """A communication hook for torch's DDP, which calls it while backward is still running."""
    if allreduce.enabled:
        return allreduce.start(bucket.buffer())
    untouched = torch.futures.Future[Tensor]()
    untouched.set_result(bucket.buffer())
    return untouched


class DelayedReducer:
    """Reduces whatever gradients there are when a backward pass ends.

    It assumes nothing about the graph, which is why scripts chose ``delay_allreduce=True``.
    torch's reducer cannot stand in: it rejects a parameter that is used outside ``forward``, and
    reentrant checkpointing in a model that also has unused parameters.
    """

    def __init__(self, module: nn.Module, allreduce: AllReduce, message_size: int) -> None:
        self._module = module
        self._allreduce = allreduce
        self._message_size = message_size
        self._queued = False
        # Reentrant checkpointing nests backward passes, and each of them ends in a reduction.
        self._reduced: set[Tensor] = set()
        # Held weakly, so that a wrapper which has been dropped stops reducing.
        this = weakref.proxy(self)
        for param in module.parameters():
            if param.requires_grad:
                hook = param.register_post_accumulate_grad_hook(lambda p: this._on_gradient(p))
                weakref.finalize(self, hook.remove)

    def begin_iteration(self) -> None:
        self._queued = False
        self._reduced.clear()

    def _on_gradient(self, param: Tensor) -> None:
        self._reduced.discard(param)
        if self._allreduce.enabled and not self._queued:
            self._queued = True
            # torch has no public way to run code at the end of backward. Its own DDP does this.
            torch.autograd.Variable._execution_engine.queue_callback(self._reduce)

    @torch.no_grad()
    def _reduce(self) -> None:
        self._queued = False
        params = self._pending_on_any_rank()
        for grads in chunks(map(_dense_gradient, params), self._message_size):
            flat = torch.cat([grad.reshape(-1) for grad in grads])
            pieces = self._allreduce.start(flat).wait().split([grad.numel() for grad in grads])
            for grad, piece in zip(grads, pieces, strict=True):
                grad.copy_(piece.view_as(grad))
        self._reduced.update(params)

    def _pending_on_any_rank(self) -> list[nn.Parameter]:
        """Ranks may have used different parameters, yet must send the same messages."""
        params = list(self._module.parameters())
        here = [param.grad is not None and param not in self._reduced for param in params]
        counts = torch.tensor(here, dtype=torch.int32, device=params[0].device)
        dist.all_reduce(counts)
        return [param for param, count in zip(params, counts.tolist(), strict=True) if count]


def _dense_gradient(param: Tensor) -> Tensor:
    if param.grad is None:
        param.grad = torch.zeros_like(param)
    if param.grad.is_sparse:
        raise RuntimeError(
            "delay_allreduce=True cannot reduce sparse gradients. "
            "Use torch.nn.parallel.DistributedDataParallel, or sparse=False."
        )
    return param.grad
