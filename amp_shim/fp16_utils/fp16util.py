"""Helpers that halve a model and keep float32 master weights beside it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import clip_grad_norm_ as clip_grad_norm

__all__ = [
    "BN_convert_float",
    "FP16Model",
    "clip_grad_norm",
    "convert_module",
    "convert_network",
    "master_params_to_model_params",
    "model_grads_to_master_grads",
    "network_to_half",
    "prep_param_lists",
    "to_python_float",
    "tofp16",
]


class tofp16(nn.Module):
    """A layer that casts its input to float16."""

    def forward(self, input: Tensor) -> Tensor:
        return input.half()


class FP16Model(nn.Module):
    """``network`` in float16, apart from affine batch norm, with every input cast to match."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = convert_network(network, torch.float16)

    def forward(self, *inputs: Tensor) -> Any:
        return self.network(*(tensor.half() for tensor in inputs))


def BN_convert_float(module: nn.Module) -> nn.Module:
    """Cast the affine batch norm layers in ``module`` to float32, in place."""
    for layer in filter(_is_affine_batch_norm, module.modules()):
        layer.float()
    return module


def network_to_half(network: nn.Module) -> nn.Sequential:
    """Like ``FP16Model``, for one input. State keys gain the prefix ``1.``."""
    return nn.Sequential(tofp16(), BN_convert_float(network.half()))


def convert_module(module: nn.Module, dtype: torch.dtype) -> None:
    """Cast a module's own floating parameters, gradients and buffers, and not its children's."""
    params = list(module.parameters(recurse=False))
    grads = [param.grad for param in params if param.grad is not None]
    for tensor in (*params, *grads, *module.buffers(recurse=False)):
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype)


def convert_network(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Cast ``network`` in place, apart from its affine batch norm layers."""
    for module in network.modules():
        if not _is_affine_batch_norm(module):
            convert_module(module, dtype)
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
    return network


def _is_affine_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, _BatchNorm) and module.affine


def prep_param_lists(
    model: nn.Module, flat_master: bool = False
) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """The trainable parameters, and float32 copies of them: one each, or one vector for all."""
    params = [param for param in model.parameters() if param.requires_grad]
    if not flat_master:
        return params, [nn.Parameter(p.detach().to(torch.float32, copy=True)) for p in params]
    flat = nn.Parameter(torch.cat([param.detach().float().reshape(-1) for param in params]))
    flat.grad = torch.zeros_like(flat)
    return params, [flat]


@torch.no_grad()
def model_grads_to_master_grads(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    """Overwrite the masters' gradients with the model's."""
    if flat_master:
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in model_params]
        master_params[0].grad = torch.cat([grad.float().reshape(-1) for grad in grads])
        return
    for param, master in zip(model_params, master_params, strict=True):
        master.grad = None  # Freed first, so that two copies never coexist.
        if param.grad is not None:
            master.grad = param.grad.to(master.dtype, copy=True)


@torch.no_grad()
def master_params_to_model_params(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    """Overwrite the model's weights with the masters."""
    if flat_master:
        master_params = master_params[0].split([param.numel() for param in model_params])
    for param, master in zip(model_params, master_params, strict=True):
        param.data.copy_(master.view_as(param))


def to_python_float(t: Any) -> Any:
    """The number in a tensor of one element, or the first item of a sequence."""
    return t.item() if hasattr(t, "item") else t[0]
