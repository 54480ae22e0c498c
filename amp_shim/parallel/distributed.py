"""``apex.parallel.DistributedDataParallel``."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from amp_shim.parallel._allreduce import AllReduce, DelayedReducer, reduce_bucket

__all__ = ["DistributedDataParallel"]


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """torch's DDP with apex's arguments and behaviour.

    Parameters are broadcast from rank 0 once, and buffers never. Inputs are not moved. Unused
    parameters are allowed.

    ``allreduce_trigger_params``, ``num_allreduce_streams`` and ``prof`` tuned or traced apex's
    scheduling, and apex itself ignored ``gradient_average_split_factor``. They have no effect.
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
        element_size = min((param.element_size() for param in module.parameters()), default=4)
        with warnings.catch_warnings(), _seeming_trainable(module) as frozen:
            # The successor, forward_sync_buffers=False, would still broadcast buffers once.
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            super().__init__(
                module,
                broadcast_buffers=False,
                bucket_cap_mb=max(1, round(message_size * element_size / 2**20)),
                # Without delay, too, apex let a parameter go unused if it did so at every step.
                find_unused_parameters=True,
            )
        self.message_size = message_size
        self.delay_allreduce = delay_allreduce or frozen
        self._allreduce = AllReduce(
            allreduce_always_fp32, gradient_average, gradient_predivide_factor
        )
        self._attach()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_delayed": None}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._attach()

    def _attach(self) -> None:
        self._delayed = None
        if self.delay_allreduce:
            self._delayed = DelayedReducer(self.module, self._allreduce, self.message_size)
        else:
            self.register_comm_hook(self._allreduce, reduce_bucket)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self._delayed is None:
            return super().forward(*inputs, **kwargs)  # type: ignore[no-untyped-call]
        self._delayed.begin_iteration()
        return self.module(*inputs, **kwargs)

    def disable_allreduce(self) -> None:
        """Let gradients accumulate on each rank until ``enable_allreduce()``."""
        self._allreduce.enabled = self.require_backward_grad_sync = False
        # apex reads the switch during backward and torch during forward, so with torch's reducer
        # a script that flips it between the two would leave gradients unreduced.
        if not self.delay_allreduce:
            self.delay_allreduce = True
            self._attach()

    def enable_allreduce(self) -> None:
        """Reduce at the end of each backward pass again, what has accumulated included."""
        self._allreduce.enabled = self.require_backward_grad_sync = True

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


@contextmanager
def _seeming_trainable(module: nn.Module) -> Iterator[bool]:
    """torch refuses a frozen model, such as a teacher, that apex wrapped to broadcast it."""
    params = [param for param in module.parameters() if param.is_floating_point()]
    if not params or any(param.requires_grad for param in params):
        yield False
        return
    params[0].requires_grad_(True)
    try:
        yield True
    finally:
        params[0].requires_grad_(False)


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
