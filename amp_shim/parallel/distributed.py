"""``apex.parallel.DistributedDataParallel``."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from amp_shim._scaling import distributed
from amp_shim.optimizers._batch import chunks
from amp_shim.parallel._allreduce import AllReduce, Reducer

__all__ = ["DistributedDataParallel"]


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """Averages gradients across ranks at the end of every backward pass.

    Parameters are broadcast from rank 0 once, and buffers never. Inputs are not moved. Unused
    parameters are allowed. It derives from torch's class only so that libraries recognise it.

    ``delay_allreduce``, ``allreduce_trigger_params``, ``num_allreduce_streams`` and ``prof`` tuned
    or traced apex's scheduling, and apex itself ignored ``gradient_average_split_factor``. They
    have no effect.
    """

    def __init__(
        self,
        module: nn.Module,
        message_size: int = 10_000_000,
        delay_allreduce: bool = False,
        shared_param: None = None,
        allreduce_trigger_params: Iterable[Tensor] | None = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: None = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: float | None = None,
        prof: bool = False,
    ) -> None:
        _refuse_unsupported(
            message_size, shared_param, retain_allreduce_buffers, allreduce_communicators
        )
        nn.Module.__init__(self)  # torch's would allocate a second set of gradients.
        self.module = module
        self.device_ids = self.output_device = None
        self.message_size = message_size
        self.delay_allreduce = delay_allreduce
        self._allreduce = AllReduce(
            allreduce_always_fp32, gradient_average, gradient_predivide_factor
        )
        self._attach()
        _broadcast(module.parameters(), message_size)
        distributed.share_masters(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reducer": None, "process_group": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        self._attach()

    def _attach(self) -> None:
        self.process_group: Any = dist.group.WORLD
        self._reducer = Reducer(self.module, self._allreduce, self.message_size)
        distributed.track(self)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self._reducer.before_forward()
        return self._reducer.after_forward(self.module(*inputs, **kwargs))

    @property
    def require_backward_grad_sync(self) -> bool:
        """torch's name for the switch. Here it is read during backward, as apex's was."""
        return self._allreduce.enabled

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, enabled: bool) -> None:
        self._allreduce.enabled = enabled

    def join(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _only_in_torch("join")

    def register_comm_hook(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _only_in_torch("register_comm_hook")

    def disable_allreduce(self) -> None:
        """Let gradients accumulate on each rank until ``enable_allreduce()``."""
        self._allreduce.enabled = False

    def enable_allreduce(self) -> None:
        """Reduce at the end of each backward pass again, what has accumulated included."""
        self._allreduce.enabled = True

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """torch's spelling of ``disable_allreduce()`` followed by ``enable_allreduce()``."""
        was_enabled = self._allreduce.enabled
        self.disable_allreduce()
        try:
            yield
        finally:
            if was_enabled:
                self.enable_allreduce()


@torch.no_grad()
def _broadcast(params: Iterable[Tensor], message_size: int) -> None:
    for chunk in chunks(params, message_size):
        flat = torch.cat([param.reshape(-1) for param in chunk])
        dist.broadcast(flat, 0)
        for param, piece in zip(chunk, flat.split([p.numel() for p in chunk]), strict=True):
            param.copy_(piece.view_as(param))


def _only_in_torch(method: str) -> NotImplementedError:
    return NotImplementedError(
        f"apex's DistributedDataParallel has no {method}(). "
        "Use torch.nn.parallel.DistributedDataParallel."
    )


def _refuse_unsupported(
    message_size: object, shared_param: object, retain_buffers: bool, communicators: object
) -> None:
    if not isinstance(message_size, int | float):
        raise TypeError(
            f"message_size must be a number of elements, got {message_size!r}. Unlike torch's "
            "DistributedDataParallel, apex's takes no device_ids."
        )
    if shared_param is not None:
        raise ValueError("shared_param is not needed for shared parameters. Leave it out.")
    if retain_buffers:
        raise NotImplementedError(
            "retain_allreduce_buffers=True is not supported. torch.nn.parallel."
            "DistributedDataParallel(gradient_as_bucket_view=True) also keeps gradients in its "
            "buckets."
        )
    if communicators:
        raise NotImplementedError(
            "allreduce_communicators is not supported. To reduce over a group of your own, use "
            "torch.nn.parallel.DistributedDataParallel(process_group=...)."
        )
