"""``apex.parallel.SyncBatchNorm`` and the two functions that go with it."""

import warnings
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

__all__ = ["SyncBatchNorm", "convert_syncbn_model", "create_syncbn_process_group"]


class SyncBatchNorm(_BatchNorm):
    """Batch normalisation over the batches of all ranks in ``process_group``.

    ``channel_last`` means that the channels are the input's last dimension; it is not a memory
    format. ``forward`` adds ``z`` to the result, if given, and ``fuse_relu`` then applies ReLU.

    As in apex, this is not a subclass of ``nn.SyncBatchNorm``, so ``isinstance`` checks that
    choose initialisation or weight decay come out the same.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: "dist.ProcessGroup | None" = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.process_group = process_group
        self.channel_last = channel_last
        self.fuse_relu = fuse_relu

    def forward(self, input: Tensor, z: Tensor | None = None) -> Tensor:
        if self.channel_last:
            output = self._normalise(input.movedim(-1, 1)).movedim(1, -1)
        else:
            output = self._normalise(input)
        if z is not None:
            output = output + z
        return output.relu() if self.fuse_relu else output

    def _normalise(self, input: Tensor) -> Tensor:
        if input.device.type == "cpu" and self.training and dist.is_initialized():
            return synchronise_on_cpu(self, input)
        return nn.SyncBatchNorm.forward(cast(nn.SyncBatchNorm, self), input)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.size(1) == 0:
            raise ValueError(
                f"Expected dimensions for batch and channels, got {tuple(input.shape)}."
            )

    # ``nn.SyncBatchNorm.forward`` calls both names on us.
    _check_non_zero_input_channels = _check_input_dim


def synchronise_on_cpu(layer: SyncBatchNorm | nn.SyncBatchNorm, input: Tensor) -> Tensor:
    """A training pass from plain operators, as torch's kernels need an accelerator."""
    layer._check_input_dim(input)
    values = input.movedim(1, -1).to(torch.promote_types(input.dtype, torch.float32))
    rows = values.flatten(0, -2)
    count = int(_sum_over_ranks(torch.tensor(len(rows)), layer.process_group))
    if count < 2:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got {count} on all ranks."
        )
    mean = _sum_over_ranks(rows.sum(0), layer.process_group) / count
    variance = _sum_over_ranks((rows - mean).square().sum(0), layer.process_group) / count
    if layer.track_running_stats:
        _track(layer, mean.detach(), variance.detach() * count / (count - 1))

    output = (values - mean) * torch.rsqrt(variance + layer.eps)
    if layer.weight is not None:
        output = output * layer.weight
    if layer.bias is not None:
        output = output + layer.bias
    return output.movedim(-1, 1).to(input.dtype)


def _track(layer: _BatchNorm, mean: Tensor, variance: Tensor) -> None:
    assert layer.running_mean is not None
    assert layer.running_var is not None
    assert layer.num_batches_tracked is not None
    layer.num_batches_tracked.add_(1)
    weight = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
    layer.running_mean.lerp_(mean.to(layer.running_mean.dtype), weight)
    layer.running_var.lerp_(variance.to(layer.running_var.dtype), weight)


class _SumOverRanks(torch.autograd.Function):
    """Every rank's loss depends on the sum, so its gradient is a sum over ranks too."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
        ctx.group = group
        total = local.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _sum_over_ranks(grad, ctx.group), None


_sum_over_ranks: Callable[[Tensor, "dist.ProcessGroup | None"], Tensor] = _SumOverRanks.apply


def convert_syncbn_model(
    module: nn.Module, process_group: "dist.ProcessGroup | None" = None, channel_last: bool = False
) -> nn.Module:
    """Replace each batch norm layer in ``module`` with a ``SyncBatchNorm``, and return the result.

    As in apex, and unlike ``nn.SyncBatchNorm.convert_sync_batchnorm``, the new layers have new,
    trainable parameters and are in training mode. Convert first, then freeze layers and build
    the optimizer.
    """
    result = module
    if isinstance(module, _BatchNorm):
        result = _convert_layer(module, process_group, channel_last)
    for name, child in module.named_children():
        result.add_module(name, convert_syncbn_model(child, process_group, channel_last))
    return result


def _convert_layer(
    old: _BatchNorm, process_group: "dist.ProcessGroup | None", channel_last: bool
) -> SyncBatchNorm:
    if not old.training or not all(param.requires_grad for param in old.parameters()):
        warnings.warn(
            "As in apex, convert_syncbn_model makes frozen batch norm layers trainable and puts "
            "them in training mode. To keep them frozen, freeze them after converting.",
            stacklevel=1,  # One place, so that a model's many layers warn once.
        )
    new = SyncBatchNorm(
        old.num_features,
        old.eps,
        old.momentum,
        old.affine,
        old.track_running_stats,
        process_group,
        channel_last,
    )
    for name in ("running_mean", "running_var", "num_batches_tracked"):
        setattr(new, name, getattr(old, name))
    for name in ("weight", "bias"):
        param = getattr(old, name)
        setattr(new, name, None if param is None else nn.Parameter(param.detach().clone()))
    return new


def create_syncbn_process_group(group_size: int) -> "dist.ProcessGroup | None":
    """Split the ranks into groups of ``group_size`` neighbours, and return this rank's.

    Every rank must call it. A size of 0 gives None, which stands for all ranks.
    """
    if group_size == 0:
        return None
    world_size = dist.get_world_size()
    if group_size < 0 or world_size % group_size:
        raise ValueError(f"group_size={group_size} does not divide the {world_size} ranks.")
    groups = [
        dist.new_group(list(range(first, first + group_size)))
        for first in range(0, world_size, group_size)
    ]
    return cast(dist.ProcessGroup, groups[dist.get_rank() // group_size])
